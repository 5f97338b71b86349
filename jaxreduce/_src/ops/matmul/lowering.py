"""Plans and emits the collective matmuls. rules.py gives the shapes of their operands."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core.constants import MAX_PROGRESS_COUNTS
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.ops.collectives.gather_scatter import (
    gather,
    gather_dispatcher,
    scatter_dispatcher,
)
from jaxreduce._src.ops.matmul import support
from jaxreduce._src.ops.matmul.fp8 import Fp8Dot, Rows
from jaxreduce._src.planning.plans import Plan

_COUNTS = jax.ShapeDtypeStruct((MAX_PROGRESS_COUNTS,), np.uint32)  # see cpp/gpu/protocol/progress.h


def as_one_pair(pairs: Arrays) -> tuple[jax.Array, jax.Array]:
    """The sum of several matmuls is one matmul with a longer contraction."""
    return jnp.concatenate(pairs[::2], -1), jnp.concatenate(pairs[1::2], 0)


def plan_gather(context: LoweringContext, xs: Sequence[Any], **params: Any) -> Plan:
    lhs, rhs = xs
    dot, rows = params["dot"], math.prod(lhs.shape[:-1])
    why_not = functools.partial(support.why_no_kernel, context.devices, lhs, rhs, dot, rows)
    sent = jax.ShapeDtypeStruct(
        lhs.shape, jnp.float8_e4m3fn if isinstance(dot, Fp8Dot) else lhs.dtype
    )
    return gather_dispatcher.plan_fused(context, sent, "bulk", why_not, operands=2, **params)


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
    dot, rows = params["dot"], math.prod(lhs.shape[1:-1])
    why_not = functools.partial(support.why_no_kernel, context.devices, lhs, rhs, dot, rows)
    return scatter_dispatcher.plan_fused(
        context, partial, "bulk", why_not, operands=len(pairs), **params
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
    return _emit("matmul_reduce_scatter", context, plan, dot, operands, results)[:1]


def _emit(
    name: str,
    context: LoweringContext,
    plan: Plan,
    dot: DotConfig,
    operands: Arrays,
    results: Sequence[Any],
) -> Arrays:
    """An FP8 matmul's second operand is transposed already, and the scales of both follow it."""
    (launch,), is_fp8 = plan.launches, isinstance(dot, Fp8Dot)
    call = custom_calls.describe_launch(
        *(name, launch, operands, [*results, _COUNTS], context.origin),
        column_major_b=is_fp8 or dot.column_major,
    )
    return call.emit(*operands, input_layouts=None if is_fp8 else support.input_layouts(dot))[:-1]
