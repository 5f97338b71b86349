"""Finds what some devices are, and how they are joined. Nothing is connected or run."""

import collections
import contextlib
import contextvars
import dataclasses
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax

from jaxreduce._src.core.constants import MAX_RANKS
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import Device, Topology
from jaxreduce._src.runtime import backends, measurements, peer_access, peer_info

_forced_transport = contextvars.ContextVar[str | None]("transport", default=None)


def topology_of(devices: Sequence[Any]) -> Topology:
    """For JAX devices of a platform whose kernels have loaded."""
    return with_settings(_hardware(devices))


def with_settings(topology: Topology) -> Topology:
    """Adds what this process's settings and its measurements say about that hardware."""
    if topology.obstacle:
        return topology
    topology = dataclasses.replace(topology, peer_limit=peer_access.limit(), transport=_transport())
    if not PLATFORMS[topology.platform].has_communicators:
        return topology
    module, colocation = backends.load_gpu(topology.platform), topology.colocation(topology.devices)
    return dataclasses.replace(
        topology,
        allows_direct=module.allows_direct(),
        workspace_bytes=module.workspace_bytes(),
        low_latency_grids={
            n: module.low_latency_grid(n, colocation) for n in range(2, MAX_RANKS + 1)
        },
        faults=measurements.faults(topology),
    )


def _hardware(devices: Sequence[Any]) -> Topology:
    client = devices[0].client
    backends.ensure_started(client)
    platform = backends.platform_of(client)
    processes = frozenset(device.process_index for device in devices)
    if processes == {client.process_index()}:
        return _of_this_process(platform, [device.id for device in devices], *processes)
    if has_mock_hosts():
        return _of_mock_hosts(platform, devices)
    if not peer_info.has_peers():
        return Topology(platform, {}, "the mesh has other processes, and jax.distributed is off")

    peers = peer_info.read(platform, processes, backends.load(platform).timeout())
    if obstacle := peer_info.disagreement(peers):
        return Topology(platform, {}, obstacle)
    concurrent = peers[min(processes)].settings[peer_info.CONCURRENT] == "on"
    if concurrent and PLATFORMS[platform].has_communicators:
        obstacle = f"processes can't tell calls apart under {peer_info.CONCURRENT}"
        return Topology(platform, {}, obstacle)

    gpus = peer_info.read_gpus(platform, processes)
    found = {
        d.id: Device(d.process_index, peers[d.process_index].host, gpus.get(d.id)) for d in devices
    }
    return Topology(platform, found)


def has_mock_hosts() -> bool:
    """Whether JAX makes up the other processes, so that one host can compile for a cluster."""
    return any(map(jax.config.values.get, ("mock_num_gpu_processes", "jax_mock_gpu_topology")))


def _of_mock_hosts(platform: str, devices: Sequence[Any]) -> Topology:
    """Each is like this one. Each GPU may come to have a process of its own, and none is this."""
    ids = [device.id for device in devices[0].client.local_devices()]
    if (own := _of_this_process(platform, ids, 0)).obstacle:
        return own
    found = {
        d.id: Device(-1 - d.id, str(d.process_index), own.devices[ids[d.id % len(ids)]].gpu)
        for d in devices
    }
    return Topology(platform, found)


def most_on_one_gpu(devices: Sequence[Any]) -> int:
    """The most of these devices that are one physical GPU of this process."""
    client = devices[0].client
    own = [device for device in devices if device.process_index == client.process_index()]
    if not own or backends.platform_of(client) not in backends.loaded():
        return 1
    buses = collections.Counter(d.gpu.bus for d in topology_of(own).devices.values() if d.gpu)
    return max(buses.values(), default=1)


@contextlib.contextmanager
def forcing(transport: str | None) -> Iterator[None]:
    """Takes the place of JAXREDUCE_TRANSPORT for what is lowered within it, unless it is None."""
    token = _forced_transport.set(transport)
    try:
        yield
    finally:
        _forced_transport.reset(token)


def why_no_kernels(platform: str, devices: Sequence[Any] | None = None) -> str | None:
    """Why a GPU of this process, or its driver, cannot run the kernels. It loads them to find out.

    Without `devices`, it asks all of them. A program can also be lowered where there is none.
    """
    if not PLATFORMS[platform].has_communicators:
        return None
    for device in local_devices(platform) if devices is None else devices:
        client = device.client
        if backends.platform_of(client) == platform and device in client.local_devices():
            backends.ensure_started(client)
            try:
                backends.load_gpu(platform).load_kernels(device.id)
            except RuntimeError as error:
                return str(error).removeprefix("jaxreduce: ")
    return None


def why_no_gemm(devices: Iterable[Any]) -> str | None:
    for device in devices:
        if getattr(device, "compute_capability", None) != "9.0":
            return f"the kernel is for sm_90, not for {device.device_kind}"
    if not backends.load("cuda").has_sm90_gemm:
        return "jaxreduce was built without sm_90 among its CUDA architectures"
    return None


def local_devices(platform: str) -> Sequence[Any]:
    try:
        return jax.local_devices(backend=platform)
    except RuntimeError:
        return jax.local_devices()


def _of_this_process(platform: str, ids: list[int], process: int) -> Topology:
    try:
        gpus = backends.local_gpus(platform, ids)
    except RuntimeError as error:  # an old driver, for example
        return Topology(platform, {}, str(error).removeprefix("jaxreduce: "))
    return Topology(platform, {device: Device(process, gpu=gpus.get(device)) for device in ids})


def _transport() -> str:
    value = os.environ.get("JAXREDUCE_TRANSPORT") or "auto"
    if value not in ("auto", "peer", "host"):
        raise ValueError(f"jaxreduce: JAXREDUCE_TRANSPORT is {value!r}. Use auto, peer or host.")
    return _forced_transport.get() or value
