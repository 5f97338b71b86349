"""Joins a program that is being lowered to the pure functions of `selection`.

It finds the plain data that they need, and sets up the communicators of what they select.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.core.topology import DeviceGroup, Topology
from jaxreduce._src.planning import selection
from jaxreduce._src.planning.selection import Fallback, Native, Selection
from jaxreduce._src.runtime import backends, communicators, discovery, tuning
from jaxreduce._src.runtime.bootstrap import SetupError

ONE_RANK = Fallback("a group of one rank sends nothing", is_noop=True)
EMPTY = Fallback("the input is empty", is_noop=True)


def check_operand(x: Any, spec: CollectiveSpec | None = None) -> Fallback | None:
    """Why no kernel takes a value of this type, wherever the call runs."""
    return selection.check_dtype(x.dtype, spec) or check_shape(x)


def check_shape(x: Any) -> Fallback | None:
    is_static = all(isinstance(length, int) for length in x.shape)
    return None if is_static else Fallback(f"the shape {x.shape} is symbolic")


def not_manual(context: LoweringContext) -> Fallback:
    return Fallback(f"the shard_map is not manual over the axes {context.automatic_axes}")


def for_one_device(context: LoweringContext, options: Options) -> Selection:
    """For a call that involves no other rank."""
    selected = _for_program(context, options)
    if isinstance(selected, Fallback):
        return selected
    reason = discovery.why_no_kernels(selected.platform, context.devices or None)
    return Fallback(reason, should_warn=True) if reason else selected


def _for_program(context: LoweringContext, options: Options) -> Selection:
    if options.requirements.must_be_xla:
        return selection.XLA_REQUESTED
    if obstacle := options.obstacle or context.obstacle:
        return Fallback(obstacle)
    platform, *others = context.platforms
    if others:
        return Fallback("the program is lowered for several platforms")
    return for_platform(platform)


def for_platform(platform: str) -> Selection:
    """This asks no GPU. A collective does that in its set-up, where all processes hear of it."""
    if platform not in PLATFORMS:
        return Fallback(f"there are no kernels for the platform {platform}")
    try:
        backends.load(platform)
    except backends.UnavailableError as error:
        return Fallback(str(error), should_warn=True)
    return Native(platform)


def for_collective(
    context: LoweringContext,
    spec: CollectiveSpec,
    groups: ReplicaGroups,
    options: Options,
    dtype: Any,
    nbytes: int,
) -> Selection:
    """For one launch of a collective."""
    is_tuned = isinstance(context.mesh, Mesh) and selection.is_tunable(spec, options)
    tuned = tuning_for(context.devices[0]) if is_tuned else None

    def select(devices: Sequence[DeviceGroup], topology: Topology) -> Selection:
        return selection.select(spec, devices, dtype, nbytes, topology, options, tuned)

    return _select_and_set_up(context, groups, options, select)


def set_up_for_every_size(
    context: LoweringContext, spec: CollectiveSpec, groups: ReplicaGroups, options: Options
) -> None:
    """For a call whose shards are selected for while XLA compiles, which a cache can skip."""
    if isinstance(context.mesh, Mesh) and context.mesh.is_multi_process:
        tuned = tuning_for(context.devices[0])
        for nbytes in sorted({1, *(entry.bytes for entry in (tuned.entries if tuned else ()))}):
            for_collective(context, spec, groups, options, np.dtype(np.float32), nbytes)


def for_fused_kernel(
    context: LoweringContext, groups: ReplicaGroups, options: Options
) -> Selection:
    """For a kernel that needs whole operands, and groups that each lie on one host."""
    if context.automatic_axes:
        return not_manual(context)

    def select(devices: Sequence[DeviceGroup], topology: Topology) -> Selection:
        selected = selection.select_groups(devices, topology, options.requirements)
        if isinstance(selected, Fallback):
            return selected
        return selection.with_algorithm(selected, options.algorithm, topology)

    return _select_and_set_up(context, groups, options, select)


def algorithm(
    devices: Sequence[Any],
    spec: CollectiveSpec,
    selected: Native,
    nbytes: int,
    *,
    norm_rows: int = 0,
    in_place: bool = False,
) -> str:
    """Asks the kernels' own planner what an uncompressed call on an operand of `nbytes` runs."""
    if selected.algorithm:
        return selected.algorithm
    if not selected.transport:
        return "two_shot"  # in one address space, the second shot costs no round trip
    group = selected.groups[0]
    topology = discovery.topology_of(devices)
    ranks_per_gpu, sms = topology.gpu_share(group)
    return backends.load_gpu(selected.platform).default_algorithm(
        target=PREFIX + spec.name,
        bytes=nbytes * spec.growth(len(group)),
        norm_rows=norm_rows,
        in_place=in_place,
        transport=selected.transport,
        ranks=len(group),
        ranks_per_gpu=ranks_per_gpu,
        sms=sms,
        one_context=topology.is_one_context(group),
        prefers_direct=_prefers_direct(selected, topology),
    )


def bulk_algorithm(devices: Sequence[Any], selected: Native) -> str:
    """The same for a kernel that has no form for small calls, nor a one-shot one."""
    if selected.algorithm and selected.algorithm != "one_shot":
        return selected.algorithm
    is_direct = selected.transport and _prefers_direct(selected, discovery.topology_of(devices))
    return "direct" if is_direct else "two_shot"


def _prefers_direct(selected: Native, topology: Topology) -> bool:
    return selected.transport == "peer" and topology.prefers_direct(selected.groups[0])


def _select_and_set_up(
    context: LoweringContext,
    groups: ReplicaGroups,
    options: Options,
    select: Callable[[Sequence[DeviceGroup], Topology], Selection],
) -> Selection:
    alone = _for_program(context, options)
    if isinstance(alone, Fallback):
        return alone
    if not isinstance(mesh := context.mesh, Mesh):
        return Fallback(
            "the mesh is abstract or the shard_map is nested, and no jax.set_mesh gives its devices"
        )
    if backends.platform_of(mesh.devices.flat[0].client) != alone.platform:
        return Fallback(f"the mesh's devices are not {alone.platform} devices")
    topology = discovery.topology_of(context.devices)
    return set_up(topology, select(groups.devices(mesh), topology), dry_run=context.dry_run)


def set_up(topology: Topology, selected: Selection, *, dry_run: bool = False) -> Selection:
    """Returns `selected` once its communicators are ready, or else what can run in its place."""
    if not (isinstance(selected, Native) and selected.transport):
        return selected
    try:
        communicators.ensure(topology, selected.transport, selected.groups, dry_run=dry_run)
        return selected
    except SetupError as error:
        reason = str(error)
    if selected.transport == "peer" and topology.transport == "auto":
        on_host = selection.without_peer_access(selected, reason, topology)
        if isinstance(second := set_up(topology, on_host, dry_run=dry_run), Native):
            return second
        reason = "; ".join(dict.fromkeys([reason, second.reason]))
    return Fallback(reason, should_warn=True)


def tuning_for(device: Any) -> tuning.Tuning | None:
    if not (found := tuning.current()):
        return None
    if reason := found.why_not_for(device):
        advice = "Run `python -m jaxreduce bench --save` on them"
        warn_once(f"jaxreduce ignores JAXREDUCE_TUNING: {reason}. {advice}.")
        return None
    return found
