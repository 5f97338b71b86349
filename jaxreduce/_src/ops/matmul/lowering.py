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
from jaxreduce._src.lowering import custom_calls, requests
from jaxreduce._src.ops.collectives.gather_scatter import (
    gather,
    gather_dispatcher,
    scatter_dispatcher,
)
from jaxreduce._src.ops.matmul import support
from jaxreduce._src.ops.matmul.fp8 import Fp8Dot, Rows
from jaxreduce._src.planning.plans import Plan
from jaxreduce._src.planning.selection import Fallback, Native, Selection

_COUNTS = jax.ShapeDtypeStruct((MAX_PROGRESS_COUNTS,), np.uint32)  # see cpp/gpu/protocol/progress.h


def as_one_pair(pairs: Arrays) -> tuple[jax.Array, jax.Array]:
    """The sum of several matmuls is one matmul with a longer contraction."""
    return jnp.concatenate(pairs[::2], -1), jnp.concatenate(pairs[1::2], 0)


def plan_gather(context: LoweringContext, xs: Sequence[Any], **params: Any) -> Plan:
    lhs, rhs = xs
    selected = _select(context, lhs, rhs, math.prod(lhs.shape[:-1]), **params)
    if isinstance(params["dot"], Fp8Dot):
        lhs = jax.ShapeDtypeStruct(lhs.shape, jnp.float8_e4m3fn)
    if isinstance(selected, Fallback):
        return gather_dispatcher.plan_unfused(selected.reason, context, lhs, operands=2, **params)
    algorithm = requests.bulk_algorithm(context.devices, selected)
    return gather_dispatcher.plan_fused(selected, lhs, operands=2, algorithm=algorithm, **params)


def lower_gather(
    context: LoweringContext, plan: Plan, xs: Arrays, *, dot: DotConfig, **params: Any
) -> Arrays:
    lhs, rhs = xs
    rows = (params["groups"].size, *lhs.shape[:-1])

    def fused(operands: Arrays) -> Arrays:
        product = jax.ShapeDtypeStruct((*rows, rhs.shape[1]), dot.dtype)
        gathered = jax.ShapeDtypeStruct((*rows, len(rhs)), operands[0].dtype)
        return _emit("all_gather_matmul", context, plan, dot, operands, [product, gathered])

    if not isinstance(dot, Fp8Dot):
        if plan.fused_kernel:
            return fused(xs)
        (gathered,) = gather_dispatcher.lower(context, plan, [lhs], **params)
        return [dot(gathered, rhs), gathered]

    tokens, columns = dot.quantize(lhs, rhs)
    (scales,) = gather([tokens.scales], params["groups"], params["options"].exact(), "varying")
    if plan.fused_kernel:
        product, codes = fused([tokens.codes, columns.codes, scales, columns.scales])
    else:
        (codes,) = gather_dispatcher.lower(context, plan, [tokens.codes], **params)
        product = dot.multiply(Rows(codes, scales), columns)
    return [product, Rows(codes, scales).values(lhs.dtype)]


def plan_scatter(context: LoweringContext, pairs: Sequence[Any], **params: Any) -> Plan:
    lhs, depth, width = pairs[0], sum(y.shape[0] for y in pairs[1::2]), pairs[1].shape[1]
    rhs = jax.ShapeDtypeStruct((depth, width), pairs[1].dtype)
    partial = jax.ShapeDtypeStruct((*lhs.shape[:-1], width), params["dot"].dtype)
    selected = _select(context, lhs, rhs, math.prod(lhs.shape[1:-1]), **params)
    if isinstance(selected, Fallback):
        return scatter_dispatcher.plan_unfused(
            selected.reason, context, partial, operands=len(pairs), **params
        )
    algorithm = requests.bulk_algorithm(context.devices, selected)
    return scatter_dispatcher.plan_fused(
        selected, partial, operands=len(pairs), algorithm=algorithm, **params
    )


def lower_scatter(
    context: LoweringContext, plan: Plan, pairs: Arrays, *, dot: DotConfig, **params: Any
) -> Arrays:
    lhs, rhs = as_one_pair(pairs)
    if not plan.fused_kernel:
        return scatter_dispatcher.lower(context, plan, [dot(lhs, rhs)], **params)
    shape = (*lhs.shape[:-1], rhs.shape[1])
    results = [jax.ShapeDtypeStruct(s, lhs.dtype) for s in (shape[1:], shape)]
    operands = [lhs, rhs]
    if isinstance(dot, Fp8Dot):
        tokens, columns = dot.quantize(lhs, rhs)
        operands = [tokens.codes, columns.codes, tokens.scales, columns.scales]
    codec = plan.launches[0].codec or "none"
    name = "matmul_reduce_scatter"
    return _emit(name, context, plan, dot, operands, results, compression=codec)[:1]


def _emit(
    name: str,
    context: LoweringContext,
    plan: Plan,
    dot: DotConfig,
    operands: Arrays,
    results: Sequence[Any],
    **attributes: Any,
) -> Arrays:
    """An FP8 matmul's second operand is transposed already, and the scales of both follow it."""
    (launch,), is_fp8 = plan.launches, isinstance(dot, Fp8Dot)
    assert isinstance(launch.selection, Native)
    call = custom_calls.describe(
        name,
        launch.selection,
        operands,
        [*results, _COUNTS],
        context.origin,
        column_major_b=is_fp8 or dot.column_major,
        algorithm=launch.algorithm,
        **attributes,
    )
    return call.emit(*operands, input_layouts=None if is_fp8 else support.input_layouts(dot))[:-1]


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
    selected = requests.for_fused_kernel(context, groups, options)
    if isinstance(selected, Fallback):
        return selected
    assert isinstance(context.mesh, Mesh)
    reason = support.why_no_kernel(context.mesh.devices.flat, lhs, rhs, dot, chunk_rows)
    return Fallback(reason) if reason else selected
