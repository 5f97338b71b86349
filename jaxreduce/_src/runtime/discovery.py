"""Finds the topology of some devices. It only reads: nothing is allocated, connected or run."""

from collections.abc import Sequence
from typing import Any

from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import Device, Topology
from jaxreduce._src.runtime import backends, peer_info


def topology_of(devices: Sequence[Any]) -> Topology:
    """For JAX devices of a platform whose kernels have loaded."""
    client = devices[0].client
    backends.ensure_started(client)
    platform = backends.platform_of(client)
    processes = frozenset(device.process_index for device in devices)
    if processes == {client.process_index()}:
        return _of_this_process(platform, [device.id for device in devices], *processes)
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
    return Topology(
        platform,
        {
            d.id: Device(d.process_index, peers[d.process_index].host, gpus.get(d.id))
            for d in devices
        },
    )


def _of_this_process(platform: str, ids: list[int], process: int) -> Topology:
    try:
        gpus = backends.local_gpus(platform, ids)
    except RuntimeError as error:  # an old driver, for example
        return Topology(platform, {}, str(error).removeprefix("jaxreduce: "))
    return Topology(platform, {device: Device(process, gpu=gpus.get(device)) for device in ids})
