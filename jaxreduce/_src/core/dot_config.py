"""What the matmuls share: checking their operands, and whether the sm_90 kernel can take them."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

CHUNK_ROW_MULTIPLE = 128  # kPieceRowMultiple in cpp/gpu/fused/collective_matmul.h


@dataclasses.dataclass(frozen=True)
class DotConfig:
    """How a matmul is to be computed. The right operand is `[k, n]` in any case."""

    dtype: np.dtype  # of the result
    precision: Any = None
    column_major: bool = False  # the layout in which the right operand is expected to be at hand

    def __call__(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """XLA's matmul."""
        dimensions = ((lhs.ndim - 1,), (0,)), ((), ())
        return lax.dot_general(lhs, rhs, dimensions, self.precision, self.dtype)

    def transposed(self, dtype: np.dtype) -> "DotConfig":
        """For the product of a cotangent with the right operand's transpose."""
        return DotConfig(dtype, self.precision, not self.column_major)


def check_operands(function: str, lhs: jax.Array, rhs: jax.Array) -> None:
    got = f"Got {lhs.dtype}{list(lhs.shape)} and {rhs.dtype}{list(rhs.shape)}."
    if lhs.ndim < 2 or rhs.ndim != 2 or lhs.shape[-1] != rhs.shape[0]:
        raise ValueError(f"jaxreduce.{function} multiplies [..., m, k] by [k, n]. {got}")
    if lhs.dtype != rhs.dtype:
        raise TypeError(f"jaxreduce.{function} takes operands of one dtype; cast one. {got}")


def why_no_kernel(
    device: Any, lhs: jax.Array, rhs: jax.Array, dot: DotConfig, chunk_rows: int | None = None
) -> str | None:
    """None if the overlapping kernel can compute this product, and else the reason."""
    if getattr(device, "compute_capability", None) != "9.0":
        return f"the kernel is for sm_90, not for {device.device_kind}"
    if lhs.dtype not in (jnp.bfloat16, jnp.float16) or {rhs.dtype, dot.dtype} != {lhs.dtype}:
        return "the kernel's operands and result are all bfloat16 or all float16"
    if isinstance(dot.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "the precision names an algorithm"
    if not all(
        isinstance(d, int) and 0 < d < 2**31 for d in (math.prod(lhs.shape[:-1]), *rhs.shape)
    ):
        return "a dimension is symbolic, zero, or 2^31 or more"
    if any(length % 8 for length in rhs.shape):
        return f"k and n, {rhs.shape}, are not both multiples of 8"
    if chunk_rows is not None and chunk_rows % CHUNK_ROW_MULTIPLE:
        return f"a rank's {chunk_rows} rows are not a multiple of {CHUNK_ROW_MULTIPLE}"
    return None
