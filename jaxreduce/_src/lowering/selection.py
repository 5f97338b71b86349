"""Decides between the native kernels and XLA.

The decision depends only on the program, the mesh, and what all its processes know of each other.
So all ranks come to the same one.
"""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from jaxreduce._src import compat
from jaxreduce._src.core.hierarchy import Levels
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.lowering_context import Target
from jaxreduce._src.core.options import NATIVE_DTYPES, Options
from jaxreduce._src.core.replica_groups import Groups
from jaxreduce._src.runtime import backends
from jaxreduce._src.runtime import communicators as sharing
from jaxreduce._src.runtime import peer_info as processes
from jaxreduce._src.runtime.bootstrap import RefusalError

MAX_RANKS = 8


@dataclasses.dataclass(frozen=True)
class Native:
    """Where a native call runs."""

    platform: str
    groups: list[list[int]]  # device ids, in rank order
    levels: Levels | None = None  # if the call spans hosts; `groups` are then the parts on each
    origin: str = ""  # what tells the call from others like it, for peers in other processes

    def of(self, *facts: Any) -> "Native":
        return dataclasses.replace(self, origin=f"{self.origin}{facts}")


@dataclasses.dataclass(frozen=True)
class Fallback:
    """Why XLA runs a call."""

    reason: str
    surprising: bool = False  # the call is in range, but something is wrong with the machine
    harmless: bool = False  # there is nothing for a kernel to do


Choice = Native | Fallback


def on_one_device(target: Target, options: Options) -> Choice:
    """The choice for a call that involves no other rank."""
    if options.implementation == "xla":
        return Fallback("implementation='xla' was given")
    platform, *others = target.platforms
    if others:
        return Fallback("the program is lowered for several platforms")
    if not backends.has_kernels(platform):
        return Fallback(f"there are no kernels for the platform {platform}")
    try:
        backends.load(platform)
    except backends.UnavailableError as error:
        return Fallback(str(error), surprising=True)
    return Native(platform, [])


def choose(target: Target, groups: Groups, options: Options, *, adds: bool = True) -> Choice:
    """The choice for a collective, as far as it doesn't depend on the operands."""
    alone = on_one_device(target, options)
    if isinstance(alone, Fallback):
        return alone
    if not isinstance(mesh := target.mesh, Mesh):
        return Fallback(
            "the mesh is abstract or the shard_map is nested, and no jax.set_mesh gives its devices"
        )
    if backends.platform_of(mesh.devices.flat[0].client) != alone.platform:
        return Fallback(f"the mesh's devices are not {alone.platform} devices")
    if not mesh.is_multi_process:
        return _on_hosts(alone.platform, groups.devices(mesh), options)
    place = _between_processes(alone.platform, mesh, groups, options, adds)
    return place.of(target.program) if isinstance(place, Native) else place


def for_fusion(target: Target, groups: Groups, options: Options) -> Choice:
    """The same for a kernel that needs whole operands and whole groups."""
    if target.automatic_axes:
        return Fallback(f"the shard_map is not manual over the axes {target.automatic_axes}")
    place = choose(target, groups, options)
    if isinstance(place, Native) and place.levels:
        return Fallback("the group spans hosts")
    return place


def _between_processes(
    platform: str, mesh: Mesh, groups: Groups, options: Options, adds: bool
) -> Choice:
    if not compat.distributed_store():
        return Fallback("the mesh has several processes, and jax.distributed is not running")
    timeout = backends.load(platform).timeout()
    indices = frozenset(device.process_index for device in mesh.devices.flat)
    identities = processes.identities(platform, indices, timeout)
    if reason := processes.disagreement(identities):
        return Fallback(reason, surprising=True)
    if platform == "cuda" and identities[min(indices)].settings[processes.CONCURRENT] == "on":
        return Fallback(f"processes can't tell calls apart under {processes.CONCURRENT}", True)

    hosts = [[identities[d.process_index].host for d in group] for group in groups.devices(mesh)]
    if all(len(set(group)) == 1 for group in hosts):
        return _on_hosts(platform, groups.devices(mesh), options)
    if adds and (options.deterministic or options.algorithm):
        return Fallback("the group spans hosts, and only XLA keeps the rank order between them")
    if not (levels := Levels.split(groups, hosts)):
        return Fallback("the groups span hosts, and don't all have 2 or more ranks on each alike")
    place = _on_hosts(platform, levels.inside.devices(mesh), options)
    return dataclasses.replace(place, levels=levels) if isinstance(place, Native) else place


def _on_hosts(platform: str, groups: list[list[Any]], options: Options) -> Choice:
    """For groups that each lie on one host."""
    for group in groups:
        if not 2 <= len(group) <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {len(group)}")
        if platform == "cpu" and len({device.process_index for device in group}) > 1:
            return Fallback("a group spans several processes, and the CPU kernels serve one")
    try:
        links = sharing.links(backends.load(platform), groups) if platform == "cuda" else ()
    except RefusalError as error:
        return Fallback(str(error), surprising=True)
    if "hidden" in links and options.implementation != "native":
        return Fallback(
            "a process can't see its peers' GPUs, and so not whether NVLink joins them. Leave all "
            "of a host's GPUs in CUDA_VISIBLE_DEVICES, and choose one with local_device_ids",
            surprising=True,
        )
    if "pcie" in links and options.implementation != "native":
        return Fallback("more than two GPUs are joined only by PCIe")
    return Native(platform, [[device.id for device in group] for group in groups])


def against_operand(x: Any, *, adds: bool) -> Fallback | None:
    """Why no kernel takes `x`, wherever the call runs."""
    if adds and x.dtype not in NATIVE_DTYPES:
        return Fallback(f"the kernels add float32, float16 and bfloat16, not {x.dtype}")
    if not all(isinstance(length, int) for length in x.shape):
        return Fallback(f"the shape {x.shape} is symbolic")
    return None


def accept(choice: Choice, options: Options) -> Native | None:
    """None is XLA. Raises or warns about a fallback where it must."""
    if isinstance(choice, Native):
        return choice
    if options.implementation == "native" and not choice.harmless:
        raise ValueError(
            f"jaxreduce: implementation='native' can't be used here, because {choice.reason}. "
            "Change that, or pass implementation=None to fall back to XLA."
        )
    if choice.surprising:
        warn_once(f"jaxreduce falls back to XLA: {choice.reason}.")
    return None
