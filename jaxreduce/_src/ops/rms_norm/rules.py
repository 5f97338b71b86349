"""The primitive behind `psum_rms_norm`. It returns the total, then the norm or its q and scale."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from jaxreduce._src.core import packing, primitives
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import custom_calls, selection
from jaxreduce._src.numerics import rounding
from jaxreduce._src.numerics.codecs import block_int
from jaxreduce._src.numerics.fp8 import Recipe
from jaxreduce._src.ops.collectives.all_reduce import reduce

_MAX_ROW_BYTES = 64 << 10  # kMaxNormRowBytes in cpp/core/norm.h


def sum_tokens(x: jax.Array, groups: ReplicaGroups, options: Options) -> jax.Array:
    """`psum`, in which each token starts a new block."""
    rows = packing.pad(x, block_int.BLOCK) if options.compression else x
    return reduce(rows, groups, options, mean=False)[..., : x.shape[-1]]


def along_width(weight: jax.Array, x: jax.Array) -> jax.Array:
    return jnp.expand_dims(weight.astype(x.dtype), range(x.ndim - 1))


def _types(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    *,
    groups: ReplicaGroups,
    fp8: bool,
    **_: Any,
) -> Arrays:
    """Those of `_in_steps`, whose tree JAX can't type if an Explicit axis shards the width."""
    total = reduce(x, groups, Options(), mean=False) + residual
    normed = total * along_width(weight, total)
    if not fp8:
        return [total, normed]
    return [total, normed.astype(jnp.float8_e4m3fn), normed.sum(-1, jnp.float32, keepdims=True)]


def _in_steps(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    *,
    groups: ReplicaGroups,
    options: Options,
    eps: float,
    fp8: bool,
) -> Arrays:
    """With the bits of cpp/core/norm.h."""
    total = rounding.force_rounding(sum_tokens(x, groups, options)) + rounding.force_rounding(
        residual
    )
    total = rounding.force_rounding(total)
    wide = rounding.widen(total)
    squares = rounding.sum_in_tree(rounding.force_rounding(wide * wide))
    unit = rounding.force_rounding(wide * rounding.inverse_root_of_mean(squares, x.shape[-1], eps))
    normed = (unit * along_width(weight, wide)).astype(total.dtype)
    if not fp8:
        return [total, normed]
    recipe = Recipe("per_token", np.dtype(jnp.float8_e4m3fn))
    return [total, *recipe.quantize(rounding.force_rounding(normed), jnp.float32(np.inf))]


def choose(
    context: LoweringContext, x: Any, residual: Any, groups: ReplicaGroups, options: Options
) -> selection.Selection:
    """Whether the fused kernel runs. If not, the sum chooses for itself and XLA does the rest."""
    selected = selection.against_operand(x, is_reduction=True) or selection.for_fusion(
        context, groups, options
    )
    if isinstance(selected, selection.Fallback):
        return selected
    if x.size == 0:
        return selection.Fallback("the input is empty")
    if x.dtype != residual.dtype:
        return selection.Fallback(f"x is {x.dtype}, and the residual is {residual.dtype}")
    if x.shape[-1] * x.dtype.itemsize > _MAX_ROW_BYTES:
        return selection.Fallback(f"a token is larger than {_MAX_ROW_BYTES >> 10} KiB")
    return selected


def _lower(
    ctx: mlir.LoweringRuleContext, *xs: jax.Array, groups: ReplicaGroups, **params: Any
) -> Arrays:
    selected = choose(LoweringContext.of(ctx), xs[0], xs[1], groups, params["options"])
    if isinstance(selected, selection.Native):
        return custom_calls.all_reduce_norm(*xs, selected=selected, **params)
    return _in_steps(*xs, groups=groups, **params)


def _batch(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
    count = 3 if params["fp8"] else 2
    if axis.name in params["groups"].axes or dims[2] is not None:
        return primitives.vmap(axis, functools.partial(_in_steps, **params), xs, dims), [0] * count
    if set(dims) == {None}:
        return norm_p.bind(*xs, **params), [None] * count
    x, residual = (batching.bdim_at_front(xs[i], dims[i], axis.size) for i in range(2))
    return norm_p.bind(x, residual, xs[2], **params), [0] * count


norm_p = primitives.define_fused("psum_rms_norm", typed_as=_types, batch=_batch, lower=_lower)
