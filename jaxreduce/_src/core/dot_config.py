"""How a matmul is to be computed."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class DotConfig:
    """The right operand is `[k, n]` in any case."""

    dtype: np.dtype  # of the result
    precision: Any = None
    column_major: bool = False  # the layout in which the right operand is expected to be at hand
    quantizes: ClassVar[bool] = False

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """XLA's matmul."""
        dimensions = ((lhs.ndim - 1,), (0,)), ((), ())
        return lax.dot_general(lhs, rhs, dimensions, self.precision, self.dtype)

    def of_tangents(self) -> "DotConfig":
        return self

    def transposed(self, dtype: np.dtype) -> "DotConfig":
        """For the product of a cotangent with the right operand's transpose."""
        return DotConfig(dtype, self.precision, not self.column_major)
