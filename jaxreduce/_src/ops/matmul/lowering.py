"""Plans and emits the collective matmuls. rules.py gives the shapes of their operands."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core.constants import MAX_PROGRESS_COUNTS
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.lowering.dispatch import Dispatcher
from jaxreduce._src.ops.collectives.gather_scatter import (
    gather,
    gather_dispatcher,
    scatter_dispatcher,
)
from jaxreduce._src.ops.matmul import support
from jaxreduce._src.ops.matmul.division import Division
from jaxreduce._src.ops.matmul.fp8 import Fp8Dot, Rows
from jaxreduce._src.planning import fusions
from jaxreduce._src.planning.plans import Plan

_COUNTS = jax.ShapeDtypeStruct((MAX_PROGRESS_COUNTS,), np.uint32)  # see cpp/gpu/protocol/progress.h


def as_one_pair(pairs: Arrays) -> tuple[jax.Array, jax.Array]:
    """The sum of several matmuls is one matmul with a longer contraction."""
    return jnp.concatenate(pairs[::2], -1), jnp.concatenate(pairs[1::2], 0)


def gathers_codes(dot: DotConfig, division: Division) -> bool:
    """Whether a rank quantizes its shard before the gather. That takes whole tokens."""
    return isinstance(dot, Fp8Dot) and division is Division.ROWS


def plan_gather(context: LoweringContext, xs: Sequence[Any], **params: Any) -> Plan:
    (lhs, rhs), dot, division = xs, params["dot"], params["division"]
    sends_codes = gathers_codes(dot, division)

    def why_not() -> str | None:
        if dot.quantizes and not sends_codes:
            return "a token's FP8 scale depends on the columns of all ranks"
        return support.why_no_kernel(
            context.devices, lhs, rhs, dot, _chunk_rows(lhs.shape, division)
        )

    sent = jax.ShapeDtypeStruct(lhs.shape, jnp.float8_e4m3fn if sends_codes else lhs.dtype)
    return _plan(gather_dispatcher, context, sent, why_not, operands=2, **params)


def lower_gather(
    context: LoweringContext,
    plan: Plan,
    xs: Arrays,
    *,
    dot: DotConfig,
    division: Division,
    **params: Any,
) -> Arrays:
    lhs, rhs = xs
    rows = (*[params["groups"].size] * division.rank_dimensions, *lhs.shape[:-1])

    def fused(operands: Arrays) -> Arrays:
        product = jax.ShapeDtypeStruct((*rows, rhs.shape[1]), dot.dtype)
        gathered = jax.ShapeDtypeStruct((*rows, len(rhs)), operands[0].dtype)
        run = _run(lhs.shape, division)
        return _emit("all_gather_matmul", context, plan, dot, operands, [product, gathered], run)

    if not gathers_codes(dot, division):
        if plan.fused_kernel:
            return fused(xs)
        (chunks,) = gather_dispatcher.lower(context, plan, [lhs], **params)
        gathered = division.from_chunks(chunks, params["groups"])
        return [dot(gathered, rhs), gathered]

    assert isinstance(dot, Fp8Dot)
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
    dot, division, ranks = params["dot"], params["division"], params["groups"].size
    chunk = _chunk_of_product(lhs, rhs, division, ranks)
    rows = _chunk_rows(chunk, division)
    why_not = functools.partial(support.why_no_kernel, context.devices, lhs, rhs, dot, rows)
    partial = jax.ShapeDtypeStruct((ranks, *chunk), dot.dtype)
    return _plan(scatter_dispatcher, context, partial, why_not, operands=len(pairs), **params)


def lower_scatter(
    context: LoweringContext,
    plan: Plan,
    pairs: Arrays,
    *,
    dot: DotConfig,
    division: Division,
    **params: Any,
) -> Arrays:
    (lhs, rhs), ranks = as_one_pair(pairs), params["groups"].size
    if not plan.fused_kernel:
        chunks = division.to_chunks(dot(lhs, rhs), ranks)
        return scatter_dispatcher.lower(context, plan, [chunks], **params)
    chunk, whole = _chunk_of_product(lhs, rhs, division, ranks), (*lhs.shape[:-1], rhs.shape[1])
    results = [jax.ShapeDtypeStruct(shape, lhs.dtype) for shape in (chunk, whole)]
    operands = [lhs, rhs]
    if isinstance(dot, Fp8Dot):
        tokens, columns = dot.quantize(lhs, rhs)
        operands = [tokens.codes, columns.codes, tokens.scales, columns.scales]
    run = _run(chunk, division)
    return _emit("matmul_reduce_scatter", context, plan, dot, operands, results, run)[:1]


def _chunk_of_product(lhs: Any, rhs: Any, division: Division, ranks: int) -> tuple[int, ...]:
    return *lhs.shape[division.rank_dimensions : -1], rhs.shape[1] // division.column_parts(ranks)


def _chunk_rows(chunk: Sequence[int], division: Division) -> int | None:
    """None where the kernel takes any number."""
    return math.prod(chunk[:-1]) if division is Division.ROWS else None


def _run(chunk: Sequence[int], division: Division) -> int:
    """How many of a chunk's values lie together in the matrix that travels. 0 stands for all."""
    return 0 if division is Division.ROWS else chunk[-1]


def _plan(
    dispatcher: Dispatcher,
    context: LoweringContext,
    sent: Any,
    why_not: Callable[[], str | None],
    **params: Any,
) -> Plan:
    """Which runs the kernel takes depends on the codec, which only a plan can tell."""
    plan = dispatcher.plan_fused(context, sent, "bulk", why_not, **params)
    run, ranks = _run(sent.shape, params["division"]), params["groups"].size
    if plan.unfused or not run:
        return plan
    if reason := fusions.why_not_in_runs(run, run * ranks, ranks, plan.launches[0].codec):
        return dispatcher.plan_fused(context, sent, "bulk", lambda: reason, **params)
    return plan


def _emit(
    name: str,
    context: LoweringContext,
    plan: Plan,
    dot: DotConfig,
    operands: Arrays,
    results: Sequence[Any],
    run: int,
) -> Arrays:
    """An FP8 matmul's second operand is transposed already, and the scales of both follow it."""
    (launch,), is_fp8 = plan.launches, isinstance(dot, Fp8Dot)
    call = custom_calls.describe_launch(
        *(name, launch, operands, [*results, _COUNTS], context.origin),
        column_major_b=is_fp8 or dot.column_major,
        run=np.int64(run),
    )
    return call.emit(*operands, input_layouts=None if is_fp8 else support.input_layouts(dot))[:-1]
