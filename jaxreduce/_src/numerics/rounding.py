"""Arithmetic with the bits of the contract, written so that XLA can't simplify them away."""

import jax
import jax.numpy as jnp
from jax import lax


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def force_rounding(x: jax.Array) -> jax.Array:
    """Keeps XLA from skipping the rounding of `x` by fusing it with the next step."""
    if jnp.iscomplexobj(x):
        return lax.complex(force_rounding(x.real), force_rounding(x.imag))
    if x.dtype.itemsize >= 4:
        # jax 0.10 drops the barrier before it fuses on CPU. No multiply-add forms across a select.
        x = jnp.where(jnp.isnan(x), jnp.nan, x)
    return lax.optimization_barrier(x)


def sum_in_order(rows: jax.Array) -> jax.Array:
    """`(rows[0] + rows[1]) + ...`, in float32 or wider."""
    return lax.fori_loop(
        1, len(rows), lambda i, total: total + widen(rows[i]), widen(rows[0]), unroll=16
    )


def divide(x: jax.Array, divisor: int | jax.Array) -> jax.Array:
    """The correctly rounded quotient, in float32 or wider."""
    x = widen(x)
    if isinstance(divisor, int) and divisor == 1:
        return x
    if isinstance(divisor, int) and divisor.bit_count() == 1:
        return x * (1 / divisor)
    if jnp.iscomplexobj(x):
        return lax.complex(divide(x.real, divisor), divide(x.imag, divisor))
    return _divide_in_float64(x, jnp.asarray(divisor, x.dtype))


def sum_in_tree(x: jax.Array) -> jax.Array:
    """Sums along the last axis, which stays: neighbours first, then neighbouring sums."""
    while (length := x.shape[-1]) != 1:
        x = jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, length % 2 if length else 2)])
        x = lax.slice_in_dim(x, 0, None, 2, -1) + lax.slice_in_dim(x, 1, None, 2, -1)
    return x


def inverse_root_of_mean(total: jax.Array, count: int, eps: float) -> jax.Array:
    """`1 / sqrt(total / count + eps)`, with each step rounded to float64."""
    with jax.enable_x64():
        mean = total.astype(jnp.float64) / lax.optimization_barrier(jnp.float64(count))
        return (1 / lax.optimization_barrier(jnp.sqrt(mean + eps))).astype(total.dtype)


def divide_rows(x: jax.Array, divisors: jax.Array) -> jax.Array:
    """For float32. The product with a float64 reciprocal rounds as a normal quotient does."""
    with jax.enable_x64():
        inverses = lax.optimization_barrier(1 / divisors.astype(jnp.float64))
        return (x.astype(jnp.float64) * inverses).astype(x.dtype)


def reciprocal(x: jax.Array) -> jax.Array:
    """The correctly rounded `1 / x`."""
    return _divide_in_float64(jnp.ones_like(x), x)


@jax.custom_jvp
def _divide_in_float64(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """XLA multiplies by a constant's reciprocal, and on GPUs divides float32 approximately."""
    with jax.enable_x64():
        opaque = lax.optimization_barrier(divisor.astype(jnp.float64))
        if x.dtype == jnp.float64:  # jax 0.10 drops the barrier, and only float64 shows that
            opaque = jnp.where(jnp.isnan(x), x, opaque)
        return (x.astype(jnp.float64) / opaque).astype(x.dtype)


_divide_in_float64.defjvps(lambda tangent, _, x, divisor: tangent / divisor, None)
