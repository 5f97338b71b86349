"""Checks a matmul's operands, and says whether the sm_90 GEMM takes them."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core.constants import CHUNK_ROW_MULTIPLE
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.ops.matmul.fp8 import Fp8Dot
from jaxreduce._src.runtime import discovery


def check_operands(function: str, lhs: jax.Array, rhs: jax.Array, k_parts: int = 1) -> None:
    """`lhs` holds one of `k_parts` equal parts of the contracted dimension."""
    got = f"Got {lhs.dtype}{list(lhs.shape)} and {rhs.dtype}{list(rhs.shape)}."
    if lhs.ndim < 2 or rhs.ndim != 2 or lhs.shape[-1] * k_parts != rhs.shape[0]:
        k = "k" if k_parts == 1 else f"k / {k_parts}"
        given = "" if k_parts == 1 else f", if {k_parts} ranks shard the last dimension of lhs"
        raise ValueError(f"jaxreduce.{function} multiplies [..., m, {k}] by [k, n]{given}. {got}")
    if lhs.dtype != rhs.dtype:
        raise TypeError(f"jaxreduce.{function} takes operands of one dtype; cast one. {got}")


def input_layouts(dot: DotConfig) -> list[Any]:
    """For `ffi_call`: those of the two operands, and of the prologue's result or the signals."""
    return [None, (1, 0) if dot.column_major else None, None]


def why_no_kernel(
    devices: Iterable[Any], lhs: Any, rhs: Any, dot: DotConfig, chunk_rows: int | None = None
) -> str | None:
    """Why the overlapping kernel cannot compute this matmul. None if it can."""
    if reason := discovery.why_no_gemm(devices):
        return reason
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
    if isinstance(dot, Fp8Dot) and rhs.shape[0] % 16:
        return f"k, {rhs.shape[0]}, is not a multiple of 16"
    if chunk_rows is not None and chunk_rows % CHUNK_ROW_MULTIPLE:
        return f"a rank's {chunk_rows} rows are not a multiple of {CHUNK_ROW_MULTIPLE}"
    return None
