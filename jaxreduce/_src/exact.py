"""Arithmetic with the bits of the contract, written so that XLA can't simplify them away."""

import jax
import jax.numpy as jnp
from jax import lax


def widen(x: jax.Array) -> jax.Array:
    return x.astype(jnp.float32) if x.dtype.itemsize < 4 else x


def settle(x: jax.Array) -> jax.Array:
    """Keeps XLA from skipping the rounding of `x` by fusing it with the next step."""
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


def reciprocal(x: jax.Array) -> jax.Array:
    """The correctly rounded `1 / x`."""
    return _divide_in_float64(jnp.ones_like(x), x)


@jax.custom_jvp
def _divide_in_float64(x: jax.Array, divisor: jax.Array) -> jax.Array:
    """XLA multiplies by a constant's reciprocal, and on GPUs divides float32 approximately."""
    with jax.enable_x64():
        opaque = lax.optimization_barrier(divisor.astype(jnp.float64))
        return (x.astype(jnp.float64) / opaque).astype(x.dtype)


_divide_in_float64.defjvps(lambda tangent, _, x, divisor: tangent / divisor, None)
