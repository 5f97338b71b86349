"""The primitive behind `ragged_dot`. It takes two operands and the groups' sizes."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.interpreters import ad, batching

from jaxreduce._src.core import checkpointing, primitives
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.ragged_dots import Product, RaggedDot
from jaxreduce._src.ops.ragged_dot import lowering
from jaxreduce._src.planning.plans import Launch


def multiply(
    *operands: Any,
    product: Product,
    dot: DotConfig,
    options: Options,
    chosen: Launch | None = None,
) -> jax.Array:
    return ragged_dot_p.bind(*operands, product=product, dot=dot, options=options, chosen=chosen)[0]


def as_planned(call: RaggedDot, launch: Launch, *operands: Any) -> jax.Array:
    return multiply(*operands, product=call.product, dot=call.dot, options=Options(), chosen=launch)


def _typed_as(*operands: jax.Array, product: Product, dot: DotConfig, **_: Any) -> Arrays:
    result = RaggedDot.of(operands, product, dot).result
    return [lax.broadcast(operands[2].sum().astype(result.dtype), result.shape)]


def _jvp(primals: Arrays, tangents: Sequence[Any], *, dot: DotConfig, **params: Any) -> Any:
    (lhs, rhs, sizes), (d_lhs, d_rhs, _) = primals, tangents
    result = multiply(*primals, dot=dot, **params)
    terms = [
        multiply(*pair, sizes, dot=dot.of_tangents(), **params)
        for pair in ((d_lhs, rhs), (lhs, d_rhs))
        if not any(isinstance(x, ad.Zero) for x in pair)
    ]
    zero = ad.Zero(jax.typeof(result).to_tangent_aval())
    return [result], [functools.reduce(ad.add_tangents, terms, zero)]


def _transpose(
    cotangents: Arrays,
    lhs: Any,
    rhs: Any,
    sizes: Any,
    *,
    product: Product,
    dot: DotConfig,
    **params: Any,
) -> list[Any]:
    (ct,), is_of_lhs = cotangents, ad.is_undefined_primal(lhs)
    if isinstance(ct, ad.Zero):
        return [None] * 3
    of_each: dict[Product, Any] = {
        "forward": (("transposed", ct, rhs), ("weights_gradient", lhs, ct)),
        "transposed": (("forward", ct, rhs), ("weights_gradient", ct, lhs)),
        "weights_gradient": (("transposed", rhs, ct), ("forward", lhs, ct)),
    }
    other, *pair = of_each[product][not is_of_lhs]
    dot = dataclasses.replace(dot, dtype=(lhs if is_of_lhs else rhs).aval.dtype)
    gradient = multiply(*pair, sizes, product=other, dot=dot, **params)
    return [gradient, None, None] if is_of_lhs else [None, gradient, None]


def _batch(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> Any:
    """Each example has groups of its own, and gets a launch."""
    is_mapped = [dim is not None for dim in dims]
    if not any(is_mapped):
        return [multiply(*xs, **params)], [None]

    def of_example(own: Arrays) -> jax.Array:
        return multiply(*primitives.map_where(is_mapped, lambda _: own, xs), **params)

    pairs = zip(xs, dims, strict=True)
    stacked = [batching.bdim_at_front(x, dim, axis.size) for x, dim in pairs if dim is not None]
    return [lax.map(of_example, stacked)], [0]


def _in_lax(*operands: jax.Array, product: Product, dot: DotConfig, **_: Any) -> Arrays:
    return [RaggedDot.of(operands, product, dot).with_lax(operands)]


ragged_dot_p = primitives.define_fused(
    "ragged_dot",
    typed_as=_typed_as,
    batch=_batch,
    plan=lowering.plan,
    lower=lowering.lower,
    jvp=_jvp,
    transpose=_transpose,
)
checkpointing.follow_policies(ragged_dot_p, in_lax=_in_lax)
