"""FP8 quantization in JAX, for the `xla` implementation. It gives the bytes of cpp/core/fp8.h."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.numerics import rounding

TOPS = {np.dtype(jnp.float8_e4m3fn): 448, np.dtype(jnp.float8_e4m3fnuz): 224}
_SMALLEST_SCALE = np.float32(2.0**-126)


@dataclasses.dataclass(frozen=True)
class Recipe:
    scaling: Literal["static", "per_tensor", "per_token"]
    dtype: np.dtype

    def scale(self, x: jax.Array, parameter: jax.Array) -> jax.Array:
        """`parameter` is the static scale, or else the cap on the maximum."""
        if self.scaling == "static":
            return parameter
        top, per_token = TOPS[self.dtype], self.scaling == "per_token"
        magnitudes = _unless_nan(abs(x), 0)
        amax = magnitudes.max(-1 if per_token else None, initial=0, keepdims=per_token)
        # A token of zeros, such as padding, gets a scale that is safe to divide by.
        floor = jnp.where(per_token & (amax == 0), np.float32(1 / (top * 512)), _SMALLEST_SCALE)
        return jnp.maximum(
            rounding.divide(jnp.minimum(rounding.widen(amax), parameter), top), floor
        )

    def codes(self, x: jax.Array, scale: jax.Array) -> jax.Array:
        x, top = rounding.widen(x), TOPS[self.dtype]
        if self.scaling == "per_token":
            scaled = rounding.divide_rows(x, scale)
        else:
            scaled = x * rounding.reciprocal(scale)
        return _unless_nan(jnp.clip(scaled, -top, top), jnp.nan).astype(self.dtype)

    def quantize(self, x: jax.Array, parameter: jax.Array) -> list[jax.Array]:
        scale = self.scale(x, parameter)
        return [self.codes(x, scale), scale]


def _unless_nan(x: jax.Array, otherwise: float) -> jax.Array:
    # In jax 0.10, an empty `where` has the varying axes of its first choice alone.
    return jnp.where(~jnp.isnan(x), x, otherwise)
