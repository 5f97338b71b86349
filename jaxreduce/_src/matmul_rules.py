"""The primitives behind the collective matmuls. Each one's transpose is the other.

gather_matmul_p takes `[..., k]` and `[k, n]`, and returns the products `[ranks, ..., n]` and the
gathered operand `[ranks, ..., k]`, which a gradient would otherwise gather again.

matmul_scatter_p takes pairs of `[ranks, ..., k]` and `[k, n]`, and returns a rank's part `[..., n]`
of the sum of their products. A derivative has two pairs, so that it too is one collective.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxreduce._src import choice, compat, halves, native, primitives, products
from jaxreduce._src.dispatch import Dims
from jaxreduce._src.groups import Groups
from jaxreduce._src.options import Options
from jaxreduce._src.primitives import Arrays
from jaxreduce._src.products import Product

gather_matmul_p = Primitive("jaxreduce_all_gather_matmul")
gather_matmul_p.multiple_results = True
matmul_scatter_p = Primitive("jaxreduce_matmul_psum_scatter")


def _gather_then_multiply(
    lhs: jax.Array, rhs: jax.Array, *, groups: Groups, options: Options, product: Product
) -> Arrays:
    (gathered,) = halves.gather([lhs], groups, options, "varying")
    return [product(gathered, rhs), gathered]


def _multiply_then_scatter(
    *pairs: jax.Array, groups: Groups, options: Options, product: Product
) -> jax.Array:
    return halves.scatter([product(*_as_one_pair(pairs))], groups, options, "varying")[0]


def _as_one_pair(pairs: Arrays) -> tuple[jax.Array, jax.Array]:
    return jnp.concatenate(pairs[::2], -1), jnp.concatenate(pairs[1::2], 0)


def _gather_jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (lhs, rhs), (d_lhs, d_rhs) = primals, tangents
    results = gather_matmul_p.bind(lhs, rhs, **params)
    if isinstance(d_lhs, ad.Zero):
        d_products, d_gathered = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    else:
        d_products, d_gathered = gather_matmul_p.bind(d_lhs, rhs, **params)
    if not isinstance(d_rhs, ad.Zero):
        d_products = ad.add_tangents(d_products, params["product"](results[1], d_rhs))
    return results, [d_products, d_gathered]


def _scatter_jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    pairs = []
    for i, tangent in enumerate(tangents):
        if not isinstance(tangent, ad.Zero):
            pairs += [primals[i - 1], tangent] if i % 2 else [tangent, primals[i + 1]]
    return matmul_scatter_p.bind(*primals, **params), matmul_scatter_p.bind(*pairs, **params)


def _gather_transpose(
    cts: Sequence[Any], lhs: Any, rhs: Any, *, groups: Groups, options: Options, product: Product
) -> list[Any]:
    ct, ct_gathered = cts
    if not ad.is_undefined_primal(lhs):
        (gathered,) = halves.gather([lhs], groups, options, "varying")
        return [None, _rhs_cotangent(gathered, ad.instantiate_zeros(ct), rhs.aval.dtype, product)]
    total = ad.Zero(lhs.aval.to_ct_aval())
    if not isinstance(ct, ad.Zero):
        params = {
            "groups": groups,
            "options": options,
            "product": product.transposed(lhs.aval.dtype),
        }
        total = matmul_scatter_p.bind(ct, rhs.T.astype(ct.dtype), **params)
    if not isinstance(ct_gathered, ad.Zero):
        total = ad.add_tangents(total, *halves.scatter([ct_gathered], groups, options, "varying"))
    return [total, None]


def _scatter_transpose(
    ct: Any, *pairs: Any, groups: Groups, options: Options, product: Product
) -> list[Any]:
    ct = ad.instantiate_zeros(ct)
    cts: list[Any] = [None] * len(pairs)
    gathered = None
    for i in range(0, len(pairs), 2):
        if ad.is_undefined_primal(pairs[i]):
            transposed = product.transposed(pairs[i].aval.dtype)
            cts[i], gathered = gather_matmul_p.bind(
                ct,
                pairs[i + 1].T.astype(ct.dtype),
                groups=groups,
                options=options,
                product=transposed,
            )
    for i in range(1, len(pairs), 2):
        if ad.is_undefined_primal(pairs[i]):
            if gathered is None:
                (gathered,) = halves.gather([ct], groups, options, "varying")
            cts[i] = _rhs_cotangent(pairs[i - 1], gathered, pairs[i].aval.dtype, product)
    return cts


def _rhs_cotangent(lhs: jax.Array, ct: jax.Array, dtype: Any, product: Product) -> jax.Array:
    rows = tuple(range(lhs.ndim - 1))
    dimensions = (rows, rows), ((), ())
    return lax.dot_general(lhs, ct, dimensions, product.precision, ct.dtype).astype(dtype)


def _only_adds_rows(axis: Any, dims: Dims, groups: Groups) -> bool:
    """Whether a vmap just makes every left operand taller, which leaves it one matmul."""
    return axis.name not in groups.axes and None not in dims[::2] and set(dims[1::2]) == {None}


def _vmap(axis: Any, function: Callable[..., Any], xs: Arrays, dims: Dims, **params: Any) -> Any:
    mapped = jax.vmap(
        lambda *ys: function(*ys, **params), tuple(dims), axis_name=axis.name, axis_size=axis.size
    )
    return mapped(*xs)


def _gather_batch(axis: Any, xs: Arrays, dims: Any, **params: Any) -> tuple[Arrays, Dims]:
    if set(dims) == {None} and axis.name not in params["groups"].axes:
        return gather_matmul_p.bind(*xs, **params), [None, None]
    if _only_adds_rows(axis, dims, params["groups"]):
        return gather_matmul_p.bind(jnp.moveaxis(xs[0], dims[0], 0), xs[1], **params), [1, 1]
    return _vmap(axis, _gather_then_multiply, xs, dims, **params), [0, 0]


def _scatter_batch(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[jax.Array, Any]:
    if set(dims) == {None} and axis.name not in params["groups"].axes:
        return matmul_scatter_p.bind(*xs, **params), None
    # With compression each example starts a new block, which rows of a multiple of 32 do anyway.
    blocks_align = not params["options"].compression or xs[1].shape[-1] % 32 == 0
    if _only_adds_rows(axis, dims, params["groups"]) and blocks_align:
        xs = [x if d is None else jnp.moveaxis(x, d, 1) for x, d in zip(xs, dims, strict=True)]
        return matmul_scatter_p.bind(*xs, **params), 0
    return _vmap(axis, _multiply_then_scatter, xs, dims, **params), 0


def _overlapping_place(
    ctx: Any,
    lhs: jax.Array,
    rhs: jax.Array,
    rows: int,
    groups: Groups,
    options: Options,
    product: Product,
) -> choice.Native | None:
    """Where the overlapping kernel runs, if it does. If not, the collective chooses for itself."""
    place = choice.choose(ctx, groups, options)
    if isinstance(place, choice.Fallback):
        return None
    devices = ctx.module_context.axis_context.mesh.devices.flat
    return (
        None if any(products.why_no_kernel(d, lhs, rhs, product, rows) for d in devices) else place
    )


def _gather_lowering(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    def body(lhs: jax.Array, rhs: jax.Array) -> Arrays:
        if place := _overlapping_place(ctx, lhs, rhs, math.prod(lhs.shape[:-1]), **params):
            return native.all_gather_matmul(lhs, rhs, place, params["product"])
        return _gather_then_multiply(lhs, rhs, **params)

    return primitives.lower_untyped(ctx, body, operands)


def _scatter_lowering(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
    def body(*pairs: jax.Array) -> Arrays:
        lhs, rhs = _as_one_pair(pairs)
        if place := _overlapping_place(ctx, lhs, rhs, math.prod(lhs.shape[1:-1]), **params):
            return [
                native.matmul_reduce_scatter(lhs, rhs, place, params["options"], params["product"])
            ]
        return [_multiply_then_scatter(lhs, rhs, **params)]

    return primitives.lower_untyped(ctx, body, operands)


def _define(
    primitive: Primitive,
    in_two_steps: Callable[..., Any],
    jvp: Any,
    transpose: Any,
    batch: Any,
    lowering: Any,
) -> None:
    @primitive.def_effectful_abstract_eval
    def abstract_eval(*avals: Any, **params: Any) -> tuple[Any, set[Any]]:
        results = jax.make_jaxpr(lambda *xs: in_two_steps(*xs, **params))(*avals).out_avals
        effects = compat.axis_effects(params["groups"].axes)
        return results if primitive.multiple_results else results[0], effects

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
    batching.fancy_primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, lowering)
    compat.require_devices_during_lowering(primitive)


_define(
    gather_matmul_p,
    _gather_then_multiply,
    _gather_jvp,
    _gather_transpose,
    _gather_batch,
    _gather_lowering,
)
_define(
    matmul_scatter_p,
    _multiply_then_scatter,
    _scatter_jvp,
    _scatter_transpose,
    _scatter_batch,
    _scatter_lowering,
)
