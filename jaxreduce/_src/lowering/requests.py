"""Asks the planner about a call in a program that is being lowered."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.planning import dtypes, planner
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.plans import XLA_REQUESTED, Fallback, Launch, Selection
from jaxreduce._src.planning.request import Form, Request
from jaxreduce._src.runtime import backends, discovery


def check_operand(x: Any, spec: CollectiveSpec | None = None) -> Fallback | None:
    """Why no kernel takes a value of this type, wherever the call runs."""
    return dtypes.check(x.dtype, spec) or check_shape(x)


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


def for_collective(
    context: LoweringContext,
    spec: CollectiveSpec,
    groups: ReplicaGroups,
    options: Options,
    operands: Sequence[Any],
    form: Form = "arrays",
) -> Launch:
    """For one launch. Its communicators are ready afterwards."""
    needs_whole_operands = form in ("norm", "bulk")
    if needs_whole_operands and context.automatic_axes:
        return Launch(not_manual(context), options)
    if obstacle := next(filter(None, map(check_shape, operands)), _check_mesh(context, options)):
        return Launch(obstacle, options)
    assert isinstance(context.mesh, Mesh)
    request = Request(spec, tuple(groups.devices(context.mesh)), operands, form)
    chooser = Planner(context.devices, context.dry_run)
    # Shards are planned while XLA compiles, and a cache may skip that in some processes.
    measured = {} if context.automatic_axes else chooser.recall(request, options)
    return chooser.plan(request, options, measured)


def set_up_for_every_size(
    context: LoweringContext, spec: CollectiveSpec, groups: ReplicaGroups, options: Options
) -> None:
    """For a call whose shards are planned while XLA compiles, which a cache can skip."""
    if isinstance(context.mesh, Mesh) and context.mesh.is_multi_process:
        tuned = planner.tuning_for(context.devices[0])
        for nbytes in sorted({4, *(entry.bytes for entry in (tuned.entries if tuned else ()))}):
            x = jax.ShapeDtypeStruct((nbytes // 4 or 1,), np.float32)
            for_collective(context, spec, groups, options, [x])


def _for_program(context: LoweringContext, options: Options) -> Selection:
    if options.requirements.must_be_xla:
        return XLA_REQUESTED
    if obstacle := options.obstacle or context.obstacle:
        return Fallback(obstacle)
    platform, *others = context.platforms
    if others:
        return Fallback("the program is lowered for several platforms")
    return planner.for_platform(platform)


def _check_mesh(context: LoweringContext, options: Options) -> Fallback | None:
    if isinstance(alone := _for_program(context, options), Fallback):
        return alone
    if not context.devices:
        return Fallback(
            "the mesh is abstract or the shard_map is nested, and no jax.set_mesh gives its devices"
        )
    if backends.platform_of(context.devices[0].client) != alone.platform:
        return Fallback(f"the mesh's devices are not {alone.platform} devices")
    return None
