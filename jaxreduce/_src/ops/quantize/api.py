"""`quantize_fp8` and `dequantize_fp8`."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._src.core.options import NATIVE_DTYPES, Implementation, Options
from jaxreduce._src.numerics import fp8
from jaxreduce._src.ops.quantize import straight_through
from jaxreduce._src.ops.quantize.rules import quantize_p


def quantize_fp8(
    x: ArrayLike,
    *,
    scale: ArrayLike | None = None,
    axis: int | None = None,
    max_amax: ArrayLike | None = None,
    dtype: DTypeLike = jnp.float8_e4m3fn,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Returns `(q, scale)`, with `x` close to `q * scale`. The scale is float32.

    Its derivative is straight-through: that of `x / scale` with a constant scale.

    Args:
      x: float32, float16 or bfloat16.
      scale: a positive scalar, for static quantization. Without it the scale is dynamic.
      axis: None for one scale, of shape `()`. -1 for one per token, of shape `x.shape[:-1] + (1,)`.
      max_amax: a positive scalar that caps the maximum behind a dynamic scale. Larger values clip.
      dtype: `float8_e4m3fn` or `float8_e4m3fnuz`.
      implementation: "native" raises instead of falling back; "xla" always falls back.
    """
    options = Options(implementation=implementation)
    x = jnp.asarray(x)
    if x.dtype not in NATIVE_DTYPES:
        raise TypeError(
            f"jaxreduce.quantize_fp8 takes float32, float16 or bfloat16, not {x.dtype}. Cast x."
        )
    if scale is not None and (axis is not None or max_amax is not None):
        raise ValueError(
            "jaxreduce.quantize_fp8: `scale` is for static quantization, and `axis` and "
            "`max_amax` are for dynamic. Remove one or the other."
        )
    if axis is not None and (x.ndim == 0 or operator.index(axis) not in (-1, x.ndim - 1)):
        raise ValueError(
            f"jaxreduce.quantize_fp8: {axis=} is not accepted for the shape {x.shape}. "
            "Use None for a scale per tensor, or -1 for a scale per token."
        )
    if scale is not None:
        recipe, parameter = fp8.Recipe("static", _fp8_type(dtype)), _positive("scale", scale)
    else:
        recipe = fp8.Recipe("per_tensor" if axis is None else "per_token", _fp8_type(dtype))
        parameter = _positive("max_amax", np.inf if max_amax is None else max_amax)
    q, scale = quantize_p.bind(lax.stop_gradient(x), parameter, recipe=recipe, options=options)
    return straight_through.quantized(q, scale, x), scale


def dequantize_fp8(q: ArrayLike, scale: ArrayLike, dtype: DTypeLike = jnp.float32) -> jax.Array:
    """`q * scale`, computed in float32 and rounded to `dtype`. `scale` broadcasts against `q`."""
    # jnp.asarray would make new tracers, and `straight_through` knows them by their identity.
    q, scale = (y if isinstance(y, jax.Array) else jnp.asarray(y) for y in (q, scale))
    scale = scale if scale.dtype == jnp.float32 else scale.astype(jnp.float32)
    if q.dtype not in fp8.TOPS or not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(
            "jaxreduce.dequantize_fp8 turns float8_e4m3fn or float8_e4m3fnuz into a float type, "
            f"not {q.dtype} into {np.dtype(dtype)}."
        )
    same_rank = scale.ndim == q.ndim and all(
        length in (1, full) for length, full in zip(scale.shape, q.shape, strict=True)
    )
    if scale.ndim and not same_rank:  # a vector of token scales would broadcast along the rows
        raise ValueError(
            f"jaxreduce.dequantize_fp8: a scale of shape {scale.shape} doesn't fit q's, {q.shape}. "
            f"Use a scalar, or as many dimensions as q has, such as {(*q.shape[:-1], 1)}."
        )
    return straight_through.dequantized(q, scale).astype(dtype)


def _fp8_type(dtype: Any) -> np.dtype:
    for accepted in fp8.TOPS:
        if accepted.name == dtype if isinstance(dtype, str) else accepted == dtype:
            return accepted
    raise TypeError(
        f"jaxreduce.quantize_fp8: {dtype=} is not accepted. "
        "Use jnp.float8_e4m3fn or jnp.float8_e4m3fnuz."
    )


def _positive(name: str, value: Any) -> Any:
    scalar = value if isinstance(value, jax.Array) else np.asarray(value)
    if scalar.shape or not jnp.isdtype(scalar.dtype, ("integral", "real floating")):
        raise ValueError(
            f"jaxreduce.quantize_fp8: `{name}` must be a real scalar, of shape (), not "
            f"{scalar.dtype}{list(scalar.shape)}. For a scale per token, pass axis=-1 instead."
        )
    if isinstance(scalar, jax.Array):  # reading it would wait for its device
        scalar = lax.stop_gradient(scalar.astype(jnp.float32))
        return jnp.where(scalar >= 2.0**-126, scalar, jnp.nan)
    largest = np.inf if name == "max_amax" else float(np.finfo(np.float32).max)
    if not 2.0**-126 <= float(scalar) <= largest:
        raise ValueError(
            f"jaxreduce.quantize_fp8: {name}={value} is not a positive, normal float32."
        )
    return scalar.astype(np.float32)
