"""Plans and emits a ragged matmul."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.ragged_dots import Product, RaggedDot
from jaxreduce._src.lowering import custom_calls, requests
from jaxreduce._src.ops.matmul.fp8 import Fp8Dot
from jaxreduce._src.ops.ragged_dot.tiles import Tiles
from jaxreduce._src.planning import ragged_dots
from jaxreduce._src.planning.plans import EMPTY, Fallback, Launch, Native, Plan
from jaxreduce._src.runtime import discovery

_FLOAT4 = jnp.float4_e2m1fn


def plan(
    context: LoweringContext,
    xs: Sequence[Any],
    *,
    product: Product,
    dot: DotConfig,
    options: Options,
    chosen: Launch | None,
) -> Plan:
    if chosen:
        return Plan([chosen])
    call = RaggedDot.of(xs, product, dot)
    if any(x.size == 0 for x in xs):
        return Plan([Launch(EMPTY, options, operands=(0, 1))])
    selected = requests.for_one_device(context, options)
    if context.partitions and not isinstance(selected, Fallback):
        selected = Fallback(ragged_dots.NOT_LOCAL)
    devices = context.devices or discovery.local_devices(context.platforms[0])[:1]
    return Plan([ragged_dots.plan(call, selected, devices, options)])


def lower(
    context: LoweringContext, plan: Plan, xs: Arrays, *, product: Product, dot: DotConfig, **_: Any
) -> Arrays:
    (lhs, rhs, sizes), (launch,) = xs, plan.launches
    call = RaggedDot.of(xs, product, dot)
    if launch.selection is EMPTY:
        return [jnp.zeros(call.result.shape, dot.dtype)]
    sizes = _as_int32(sizes)
    if launch.accept():
        return [(_in_fp8 if dot.quantizes else _in_halves)(call, launch, lhs, rhs, sizes)]
    # XLA's CPU compiler fails on a gather of float4.
    lhs, rhs = (x.astype(jnp.bfloat16) if x.dtype == _FLOAT4 else x for x in (lhs, rhs))
    call = call.into(np.float32) if dot.dtype == _FLOAT4 else call
    return [_in_tiles(Tiles.of(call, sizes, context.platforms[0]), lhs, rhs).astype(dot.dtype)]


def _in_tiles(tiles: Tiles, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
    if tiles.call.contracts_rows:
        return tiles.sum_by_group(lhs, rhs)
    if isinstance(dot := tiles.call.dot, Fp8Dot):
        return tiles.map_rows(dot.multiply, *dot.quantize(lhs, rhs))
    return tiles.map_rows(tiles.call.of_a_group, lhs, rhs)


def _as_int32(sizes: jax.Array) -> jax.Array:
    if not np.can_cast(sizes.dtype, np.int32):
        sizes = jnp.clip(sizes, 0, np.iinfo(np.int32).max)
    return sizes.astype(np.int32)


def _native(launch: Launch, product: Product, result: Any, *operands: jax.Array) -> jax.Array:
    """The two operands are followed by the sizes, and then by any scales."""
    results, plan = [result, jax.ShapeDtypeStruct((), np.uint32)], launch.to_json()  # with scratch
    call = custom_calls.describe(
        "ragged_dot", launch.native, operands, results, plan=plan, product=product
    )
    return call.emit(*operands)[0]


def _in_fp8(
    call: RaggedDot, launch: Launch, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array
) -> jax.Array:
    assert isinstance(call.dot, Fp8Dot) and call.product == "forward"
    rows = call.dot.quantize_rows(lhs)
    codes, scales = quantize_weights(launch.native, rhs, sizes)
    return _native(launch, "transposed", call.result, rows.codes, codes, sizes, rows.scales, scales)


def quantize_weights(selected: Native, rhs: jax.Array, sizes: jax.Array) -> Arrays:
    """The codes, transposed, and the scales. Those of a group without rows are undefined."""
    groups, k, n = rhs.shape
    results = [
        jax.ShapeDtypeStruct((groups, n, k), jnp.float8_e4m3fn),
        jax.ShapeDtypeStruct((groups, n, 1), np.float32),
    ]
    call = custom_calls.describe("quantize_weights", selected, [rhs, sizes], results)
    return call.emit(rhs, sizes)


def _in_halves(
    call: RaggedDot, launch: Launch, lhs: jax.Array, rhs: jax.Array, sizes: jax.Array
) -> jax.Array:
    """The kernel takes one 16-bit dtype. Other operands are split into parts that are bfloat16."""
    is_int8 = rhs.dtype == np.int8
    fits = lhs.dtype in ragged_dots.HALVES and (is_int8 or rhs.dtype == lhs.dtype)
    half = lhs.dtype if fits else jnp.bfloat16
    takes_int8 = is_int8 and call.product == "forward" and call.n % 16 == 0
    pairs = [*itertools.product(_split(lhs, half), [rhs] if takes_int8 else _split(rhs, half))]
    del pairs[3:]  # the product of two remainders is smaller than their rounding
    is_final = len(pairs) == 1 and call.dot.dtype == half
    result = (call if is_final else call.into(np.float32)).result
    total, *others = (_native(launch, call.product, result, *pair, sizes) for pair in pairs)
    for term in others:  # an infinity has made it NaN, if a remainder is zero
        total = jnp.where(jnp.isinf(total), total, total + term)
    return total.astype(call.dot.dtype)


def _split(x: jax.Array, half: Any) -> Arrays:
    """Their sum has 16 bits of `x`. XLA's default for float32, which is TF32, has 11."""
    if x.dtype in (half, np.int8):
        return [x.astype(half)]
    x = x.astype(np.float32)
    high = (x.view(np.uint32) & np.uint32(0xFFFF0000)).view(np.float32)
    return [jnp.where(jnp.isnan(x), x, high).astype(half), (x - high).astype(half)]
