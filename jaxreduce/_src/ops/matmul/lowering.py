"""Plans and emits the collective matmuls. rules.py gives the shapes of their operands."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxreduce._src.core.constants import MAX_PROGRESS_COUNTS
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import custom_calls, planning
from jaxreduce._src.lowering.plans import Plan
from jaxreduce._src.lowering.selection import Fallback, Selection
from jaxreduce._src.ops.collectives.gather_scatter import gather_dispatcher, scatter_dispatcher
from jaxreduce._src.ops.matmul import support

_COUNTS = jax.ShapeDtypeStruct((MAX_PROGRESS_COUNTS,), np.uint32)  # see cpp/gpu/protocol/progress.h


def as_one_pair(pairs: Arrays) -> tuple[jax.Array, jax.Array]:
    """The sum of several matmuls is one matmul with a longer contraction."""
    return jnp.concatenate(pairs[::2], -1), jnp.concatenate(pairs[1::2], 0)


def plan_gather(context: LoweringContext, xs: Sequence[Any], **params: Any) -> Plan:
    lhs, rhs = xs
    selected = _select(context, lhs, rhs, math.prod(lhs.shape[:-1]), **params)
    if isinstance(selected, Fallback):
        return gather_dispatcher.plan_unfused(selected.reason, context, lhs, operands=2, **params)
    algorithm = planning.bulk_algorithm(context.devices, selected)
    return gather_dispatcher.plan_fused(selected, lhs, operands=2, algorithm=algorithm, **params)


def lower_gather(
    context: LoweringContext, plan: Plan, xs: Arrays, *, dot: DotConfig, **params: Any
) -> Arrays:
    lhs, rhs = xs
    if not (selected := plan.fused_kernel):
        (gathered,) = gather_dispatcher.lower(context, plan, [lhs], **params)
        return [dot(gathered, rhs), gathered]
    rows = (len(selected.groups[0]), *lhs.shape[:-1])
    results = [jax.ShapeDtypeStruct((*rows, width), lhs.dtype) for width in rhs.shape[::-1]]
    call = custom_calls.describe(
        "all_gather_matmul",
        selected,
        xs,
        [*results, _COUNTS],
        context.origin,
        column_major_b=dot.column_major,
        algorithm=plan.launches[0].algorithm,
    )
    return call.emit(lhs, rhs, input_layouts=support.input_layouts(dot))[:2]


def plan_scatter(context: LoweringContext, pairs: Sequence[Any], **params: Any) -> Plan:
    lhs, depth, width = pairs[0], sum(y.shape[0] for y in pairs[1::2]), pairs[1].shape[1]
    rhs = jax.ShapeDtypeStruct((depth, width), pairs[1].dtype)
    partial = jax.ShapeDtypeStruct((*lhs.shape[:-1], width), params["dot"].dtype)
    selected = _select(context, lhs, rhs, math.prod(lhs.shape[1:-1]), **params)
    if isinstance(selected, Fallback):
        return scatter_dispatcher.plan_unfused(
            selected.reason, context, partial, operands=len(pairs), **params
        )
    algorithm = planning.bulk_algorithm(context.devices, selected)
    return scatter_dispatcher.plan_fused(
        selected, partial, operands=len(pairs), algorithm=algorithm, **params
    )


def lower_scatter(
    context: LoweringContext, plan: Plan, pairs: Arrays, *, dot: DotConfig, **params: Any
) -> Arrays:
    lhs, rhs = as_one_pair(pairs)
    if not (selected := plan.fused_kernel):
        return scatter_dispatcher.lower(context, plan, [dot(lhs, rhs)], **params)
    shape = (*lhs.shape[:-1], rhs.shape[1])
    results = [jax.ShapeDtypeStruct(s, lhs.dtype) for s in (shape[1:], shape)]
    call = custom_calls.describe(
        "matmul_reduce_scatter",
        selected,
        [lhs, rhs],
        [*results, _COUNTS],
        context.origin,
        column_major_b=dot.column_major,
        algorithm=plan.launches[0].algorithm,
        compression=params["options"].compression or "none",
    )
    return call.emit(lhs, rhs, input_layouts=support.input_layouts(dot))[:1]


def _select(
    context: LoweringContext,
    lhs: Any,
    rhs: Any,
    chunk_rows: int,
    groups: ReplicaGroups,
    options: Options,
    dot: DotConfig,
) -> Selection:
    """Whether the overlapping kernel runs."""
    selected = planning.for_fused_kernel(context, groups, options)
    if isinstance(selected, Fallback):
        return selected
    assert isinstance(context.mesh, Mesh)
    reason = support.why_no_kernel(context.mesh.devices.flat, lhs, rhs, dot, chunk_rows)
    return Fallback(reason) if reason else selected
