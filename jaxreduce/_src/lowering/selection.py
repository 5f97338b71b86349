"""Decides between the native kernels and XLA.

The decision depends only on the program, the mesh, and what all its processes know of each other.
So all ranks come to the same one.
"""

import dataclasses
from typing import Any

from jax.sharding import Mesh

from jaxreduce._src import compat
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import NATIVE_DTYPES, Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.runtime import backends, communicators, peer_info
from jaxreduce._src.runtime.bootstrap import SetupError

MAX_RANKS = 8


@dataclasses.dataclass(frozen=True)
class Native:
    """Where a native call runs."""

    platform: str
    groups: list[list[int]]  # device ids, in rank order
    hierarchy: Hierarchy | None = (
        None  # if the call spans hosts; `groups` are then the parts on each
    )
    origin: str = ""  # what tells the call from others like it, for peers in other processes

    def of(self, *facts: Any) -> "Native":
        return dataclasses.replace(self, origin=f"{self.origin}{facts}")


@dataclasses.dataclass(frozen=True)
class Fallback:
    """Why XLA runs a call."""

    reason: str
    should_warn: bool = False  # the call is in range, but something is wrong with the machine
    is_noop: bool = False  # there is nothing for a kernel to do


Selection = Native | Fallback


def on_one_device(context: LoweringContext, options: Options) -> Selection:
    """The choice for a call that involves no other rank."""
    if options.implementation == "xla":
        return Fallback("implementation='xla' was given")
    platform, *others = context.platforms
    if others:
        return Fallback("the program is lowered for several platforms")
    if not backends.has_kernels(platform):
        return Fallback(f"there are no kernels for the platform {platform}")
    try:
        backends.load(platform)
    except backends.UnavailableError as error:
        return Fallback(str(error), should_warn=True)
    return Native(platform, [])


def choose(
    context: LoweringContext, groups: ReplicaGroups, options: Options, *, is_reduction: bool = True
) -> Selection:
    """The choice for a collective, as far as it doesn't depend on the operands."""
    alone = on_one_device(context, options)
    if isinstance(alone, Fallback):
        return alone
    if not isinstance(mesh := context.mesh, Mesh):
        return Fallback(
            "the mesh is abstract or the shard_map is nested, and no jax.set_mesh gives its devices"
        )
    if backends.platform_of(mesh.devices.flat[0].client) != alone.platform:
        return Fallback(f"the mesh's devices are not {alone.platform} devices")
    if not mesh.is_multi_process:
        return _on_hosts(alone.platform, groups.devices(mesh), options)
    selected = _between_processes(alone.platform, mesh, groups, options, is_reduction)
    return selected.of(context.program) if isinstance(selected, Native) else selected


def for_fusion(context: LoweringContext, groups: ReplicaGroups, options: Options) -> Selection:
    """The same for a kernel that needs whole operands and whole groups."""
    if context.automatic_axes:
        return Fallback(f"the shard_map is not manual over the axes {context.automatic_axes}")
    selected = choose(context, groups, options)
    if isinstance(selected, Native) and selected.hierarchy:
        return Fallback("the group spans hosts")
    return selected


def _between_processes(
    platform: str, mesh: Mesh, groups: ReplicaGroups, options: Options, is_reduction: bool
) -> Selection:
    if not compat.distributed_store():
        return Fallback("the mesh has several processes, and jax.distributed is not running")
    timeout = backends.load(platform).timeout()
    indices = frozenset(device.process_index for device in mesh.devices.flat)
    identities = peer_info.identities(platform, indices, timeout)
    if reason := peer_info.disagreement(identities):
        return Fallback(reason, should_warn=True)
    if platform == "cuda" and identities[min(indices)].settings[peer_info.CONCURRENT] == "on":
        return Fallback(f"processes can't tell calls apart under {peer_info.CONCURRENT}", True)

    hosts = [[identities[d.process_index].host for d in group] for group in groups.devices(mesh)]
    if all(len(set(group)) == 1 for group in hosts):
        return _on_hosts(platform, groups.devices(mesh), options)
    if is_reduction and (options.deterministic or options.algorithm):
        return Fallback("the group spans hosts, and only XLA keeps the rank order between them")
    if not (hierarchy := Hierarchy.split(groups, hosts)):
        return Fallback("the groups span hosts, and don't all have 2 or more ranks on each alike")
    selected = _on_hosts(platform, hierarchy.inside.devices(mesh), options)
    return (
        dataclasses.replace(selected, hierarchy=hierarchy)
        if isinstance(selected, Native)
        else selected
    )


def _on_hosts(platform: str, groups: list[list[Any]], options: Options) -> Selection:
    """For groups that each lie on one host."""
    for group in groups:
        if not 2 <= len(group) <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {len(group)}")
        if platform == "cpu" and len({device.process_index for device in group}) > 1:
            return Fallback("a group spans several processes, and the CPU kernels serve one")
    try:
        links = communicators.links(backends.load(platform), groups) if platform == "cuda" else ()
    except SetupError as error:
        return Fallback(str(error), should_warn=True)
    if "hidden" in links and options.implementation != "native":
        return Fallback(
            "a process can't see its peers' GPUs, and so not whether NVLink joins them. Leave all "
            "of a host's GPUs in CUDA_VISIBLE_DEVICES, and choose one with local_device_ids",
            should_warn=True,
        )
    if "pcie" in links and options.implementation != "native":
        return Fallback("more than two GPUs are joined only by PCIe")
    return Native(platform, [[device.id for device in group] for group in groups])


def against_operand(x: Any, *, is_reduction: bool) -> Fallback | None:
    """Why no kernel takes `x`, wherever the call runs."""
    if is_reduction and x.dtype not in NATIVE_DTYPES:
        return Fallback(f"the kernels add float32, float16 and bfloat16, not {x.dtype}")
    if not all(isinstance(length, int) for length in x.shape):
        return Fallback(f"the shape {x.shape} is symbolic")
    return None


def accept(choice: Selection, options: Options) -> Native | None:
    """None is XLA. Raises or warns about a fallback where it must."""
    if isinstance(choice, Native):
        return choice
    if options.implementation == "native" and not choice.is_noop:
        raise ValueError(
            f"jaxreduce: implementation='native' can't be used here, because {choice.reason}. "
            "Change that, or pass implementation=None to fall back to XLA."
        )
    if choice.should_warn:
        warn_once(f"jaxreduce falls back to XLA: {choice.reason}.")
    return None
