"""`psum_rms_norm`: its arguments and its derivative."""

import functools
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core.options import Algorithm, Compression, Implementation, Options
from jaxreduce._src.core.replica_groups import AxisName, ReplicaGroups
from jaxreduce._src.numerics import rounding
from jaxreduce._src.ops.collectives.all_reduce import vary
from jaxreduce._src.ops.quantize import straight_through
from jaxreduce._src.ops.rms_norm.rules import add_residual, along_width, norm_p, sum_tokens


def psum_rms_norm(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    axis_name: AxisName,
    *,
    eps: float = 1e-6,
    fp8: bool = False,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> tuple[Any, jax.Array]:
    """Returns `(rms_norm(total) * weight, total)`, where `total = psum(x, axis_name) + residual`.

    Both have the type of `total`. A token's bits don't depend on its batch.

    Args:
      x: this rank's partial results, `[..., width]`.
      residual: of the same shape.
      weight: `[width]`, of any float type.
      eps: is added to the mean of the squares.
      fp8: make the first result `(q, scale)`, as `quantize_fp8(..., axis=-1)` would.

    The options are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("psum_rms_norm", axis_name)
    x, residual, weight = map(jnp.asarray, (x, residual, weight))
    _validate(x, residual, weight, eps, fp8)
    options.check_operands("psum_rms_norm", [x])
    (x,) = vary([x], groups, options)
    params = {"groups": groups, "options": options, "eps": float(eps), "fp8": fp8}
    total, *normed = norm_p.bind(*lax.stop_gradient((x, residual, weight)), **params)
    total = _total(total, x, residual, groups, options)
    # Only its derivative is used.
    wide = rounding.widen(total)
    model = wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps) * along_width(weight, wide)
    if fp8:
        q, scale = normed
        return (straight_through.quantized(q, scale, model), scale), total
    return straight_through.like(normed[0], model.astype(total.dtype)), total


def _validate(x: jax.Array, residual: jax.Array, weight: jax.Array, eps: Any, fp8: Any) -> None:
    got = "Got " + ", ".join(f"{a.dtype}{list(a.shape)}" for a in (x, residual, weight))
    if x.ndim == 0 or residual.shape != x.shape or weight.shape != x.shape[-1:]:
        raise ValueError(
            "jaxreduce.psum_rms_norm takes x and residual of one shape, [..., width], and a weight "
            f"of [width]. {got}."
        )
    if not isinstance(x.shape[-1], int):
        raise ValueError(f"jaxreduce.psum_rms_norm needs a width that isn't symbolic. {got}.")
    narrowest, widest = (2, 4) if fp8 else (2, 8)
    for a in (x, residual, weight):
        if not (jnp.issubdtype(a.dtype, jnp.floating) and narrowest <= a.dtype.itemsize <= widest):
            raise TypeError(
                f"jaxreduce.psum_rms_norm takes floats of 16 to {8 * widest} bits. {got}."
            )
    if not (isinstance(eps, numbers.Real) and 0 <= float(eps) < math.inf):
        raise ValueError(f"jaxreduce.psum_rms_norm: {eps=} is not a static number from 0 up.")
    if not isinstance(fp8, bool):
        raise ValueError(f"jaxreduce.psum_rms_norm: {fp8=} is not accepted. Use False or True.")


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _total(
    total: jax.Array, x: jax.Array, residual: jax.Array, groups: ReplicaGroups, options: Options
) -> jax.Array:
    return total


@_total.defjvp
def _total_jvp(groups: ReplicaGroups, options: Options, primals: Any, tangents: Any) -> Any:
    _, dx, d_residual = tangents
    return _total(*primals, groups, options), add_residual(
        sum_tokens(dx, groups, options), d_residual
    )
