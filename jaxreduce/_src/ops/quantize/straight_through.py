"""The derivative of FP8 quantization: that of `x / scale`, with a constant scale.

JAX gives the tangent of an FP8 array the same FP8 type, in which most gradients underflow.
`dequantized` avoids that tangent if it is given the object that `quantized` returned. Its
derivative is then the same, without the rounding. A gradient that must pass through FP8 warns.
"""

import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jaxreduce._src import compat
from jaxreduce._src.core.log import warn

_sources: dict[int, tuple[jax.Array, jax.Array]] = {}  # by the id of a live tracer: x and scale


@jax.custom_jvp
def like(value: jax.Array, model: jax.Array) -> jax.Array:
    """`value`, with the derivative of `model`, which has the same type."""
    return value


like.defjvp(lambda primals, tangents: (like(*primals), tangents[1]))


def quantized(q: jax.Array, scale: jax.Array, x: jax.Array) -> jax.Array:
    """`q`, differentiable as the quantization of `x`."""
    if not isinstance(x, jax.core.Tracer):
        return q
    q = _quantized(q, scale, x)
    if isinstance(q, jax.core.Tracer):
        _sources[id(q)] = x, scale
        weakref.finalize(q, _sources.pop, id(q), None)
    return q


def dequantized(q: jax.Array, scale: jax.Array) -> jax.Array:
    if id(q) not in _sources:
        return q.astype(jnp.float32) * scale
    x, its_scale = _sources[id(q)]
    x, codes = x.astype(jnp.float32), lax.stop_gradient(q).astype(jnp.float32)
    if scale is its_scale:
        value = codes * scale
        return like(value, _varying_like(value, x))
    return like(codes, x / its_scale) * scale


def _varying_like(value: jax.Array, x: jax.Array) -> jax.Array:
    missing = jax.typeof(value).mat.varying - jax.typeof(x).mat.varying
    return lax.pcast(x, tuple(missing), to="varying") if missing else x


@jax.custom_jvp
def _quantized(q: jax.Array, scale: jax.Array, x: jax.Array) -> jax.Array:
    return q


@_quantized.defjvp
def _quantized_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    q, scale, _ = primals
    return _quantized(*primals), _warn_p.bind(
        (tangents[2].astype(scale.dtype) / scale).astype(q.dtype)
    )


def _warn(cotangent: Any, _: Any) -> list[Any]:
    if not isinstance(cotangent, ad.Zero):
        warn(
            "jaxreduce: a gradient passes through an FP8 array, where values under 0.001 become "
            "zero. Give the q from quantize_fp8 straight to dequantize_fp8, or give the FP8 "
            "matmul and its quantization one jax.custom_vjp, as in examples/fp8_layer.py.",
            RuntimeWarning,
        )
    return [cotangent]


# The identity, until it is transposed.
_warn_p = Primitive("jaxreduce_fp8_tangent")
_warn_p.def_impl(lambda x: xla.apply_primitive(_warn_p, x))
_warn_p.def_abstract_eval(lambda x: x)
with compat.deferring_errors():
    ad.deflinear2(_warn_p, _warn)
    batching.defvectorized(_warn_p)
mlir.register_lowering(_warn_p, lambda _, x: [x])
