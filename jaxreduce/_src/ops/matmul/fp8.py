"""The matmul of `fp8=True`: e4m3 operands, with a scale for each token and for each column."""

import dataclasses
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import Implementation
from jaxreduce._src.ops.quantize import straight_through
from jaxreduce._src.ops.quantize.api import quantize_fp8

_DEFERRED = 2.0**64  # as in cpp/gpu/gemm/sm90/scales.cuh


class Rows(NamedTuple):
    """Quantized vectors along the contracted dimension."""

    codes: jax.Array  # [..., k]
    scales: jax.Array  # [..., 1]

    def values(self, dtype: jnp.dtype) -> jax.Array:
        return (self.codes.astype(jnp.float32) * self.scales).astype(dtype)


@dataclasses.dataclass(frozen=True)
class Fp8Dot(DotConfig):
    """Its derivative is that of the matmul without quantization."""

    implementation: Implementation | None = None  # of the quantization
    quantizes: ClassVar[bool] = True

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        product = self.multiply(*self.quantize(*lax.stop_gradient((lhs, rhs))))
        return straight_through.like(product, self.of_tangents()(lhs, rhs))

    def of_tangents(self) -> DotConfig:
        return DotConfig(self.dtype, self.precision, self.column_major)

    def quantize(self, lhs: jax.Array, rhs: jax.Array) -> tuple[Rows, Rows]:
        return self.quantize_rows(lhs), self.quantize_rows(rhs.mT)

    def quantize_rows(self, x: jax.Array) -> Rows:
        return Rows(*quantize_fp8(x, axis=-1, implementation=self.implementation))

    def multiply(self, tokens: Rows, columns: Rows) -> jax.Array:
        contracted = ((tokens.codes.ndim - 1,), (1,)), ((), ())
        sums = lax.dot_general(
            tokens.codes, columns.codes, contracted, preferred_element_type=jnp.float32
        )
        column_scales = columns.scales.reshape(*[1] * (sums.ndim - 1), len(columns.scales))
        # A sum times a huge token's scale could overflow, although a small column's would bring it
        # back. So a power of two is applied last, which changes no rounding.
        is_huge = tokens.scales > _DEFERRED
        first = jnp.where(is_huge, tokens.scales * (1 / _DEFERRED), tokens.scales)
        scaled = sums * first * column_scales
        return jnp.where(is_huge, scaled * _DEFERRED, scaled).astype(self.dtype)
