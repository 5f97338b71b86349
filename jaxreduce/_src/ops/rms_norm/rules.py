"""The primitive behind `psum_rms_norm`. It returns the total, then the norm or its q and scale."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching

from jaxreduce._src.core import checkpointing, packing, primitives
from jaxreduce._src.core.constants import MAX_NORM_ROW_BYTES, VECTOR_BYTES
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import custom_calls, requests
from jaxreduce._src.numerics import codecs, rounding
from jaxreduce._src.numerics.fp8 import Recipe
from jaxreduce._src.ops.collectives.all_reduce import dispatcher, reduce
from jaxreduce._src.planning.plans import Plan


def sum_tokens(x: jax.Array, groups: ReplicaGroups, options: Options) -> jax.Array:
    """`psum`, in which each token starts a new block."""
    return reduce(_in_blocks(x, options), groups, options, mean=False)[..., : x.shape[-1]]


def _in_blocks(x: jax.Array, options: Options) -> jax.Array:
    return packing.pad(x, codecs.block_size(options.compression))


def add_residual(summed: jax.Array, residual: jax.Array) -> jax.Array:
    """The two may differ in dtype, also under strict promotion."""
    with jax.numpy_dtype_promotion("standard"):
        return summed + residual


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
    """Gives the types of `_in_steps`, which JAX cannot trace if an Explicit axis shards a row."""
    total = add_residual(reduce(x, groups, Options(), mean=False), residual)
    normed = total * along_width(weight, total)
    if not fp8:
        return [total, normed]
    return [total, normed.astype(jnp.float8_e4m3fn), normed.sum(-1, jnp.float32, keepdims=True)]


def _in_steps(
    x: jax.Array, *others: jax.Array, groups: ReplicaGroups, options: Options, **params: Any
) -> Arrays:
    return _epilogue(sum_tokens(x, groups, options), *others, **params)


def _epilogue(
    summed: jax.Array, residual: jax.Array, weight: jax.Array, *, eps: float, fp8: bool
) -> Arrays:
    """In plain JAX, with the bits of cpp/core/norm.h."""
    total = add_residual(rounding.force_rounding(summed), rounding.force_rounding(residual))
    total = rounding.force_rounding(total)
    wide = rounding.widen(total)
    squares = rounding.sum_in_tree(rounding.force_rounding(wide * wide))
    unit = rounding.force_rounding(
        wide * rounding.inverse_root_of_mean(squares, total.shape[-1], eps)
    )
    normed = (unit * along_width(weight, wide)).astype(total.dtype)
    if not fp8:
        return [total, normed]
    recipe = Recipe("per_token", np.dtype(jnp.float8_e4m3fn))
    return [total, *recipe.quantize(rounding.force_rounding(normed), jnp.float32(np.inf))]


def _why_unfused(x: Any, residual: Any) -> str | None:
    if refusal := requests.check_operand(x):
        return refusal.reason
    if x.size == 0:
        return "the input is empty"
    if x.dtype != residual.dtype:
        return f"x is {x.dtype}, and the residual is {residual.dtype}"
    if x.shape[-1] * x.dtype.itemsize > MAX_NORM_ROW_BYTES:
        return f"a token is larger than {MAX_NORM_ROW_BYTES >> 10} KiB"
    return None


def _plan(context: LoweringContext, xs: Sequence[Any], **params: Any) -> Plan:
    x, residual, _weight = xs
    rows = jax.ShapeDtypeStruct((math.prod(x.shape[:-1]), x.shape[-1]), x.dtype)
    padding = -x.shape[-1] % codecs.block_size(params["options"].compression)
    in_blocks = rows.update(shape=(rows.shape[0], x.shape[-1] + padding))
    why_not = functools.partial(_why_unfused, x, residual)
    return dispatcher.plan_fused(
        context, rows, "norm", why_not, operands=3, apart=in_blocks, **params
    )


def _lower(
    context: LoweringContext,
    plan: Plan,
    xs: Arrays,
    *,
    groups: ReplicaGroups,
    options: Options,
    eps: float,
    fp8: bool,
) -> Arrays:
    x, residual, weight = xs
    width = x.shape[-1]
    if not plan.fused_kernel:
        rows = [_in_blocks(x, options)]
        (summed,) = dispatcher.lower(
            context, plan, rows, groups=groups, options=options, mean=False
        )
        return _epilogue(summed[..., :width], residual, weight, eps=eps, fp8=fp8)

    multiple = math.lcm(codecs.block_size(options.compression), VECTOR_BYTES // x.dtype.itemsize)
    rows = [packing.pad(y.reshape(-1, width), multiple) for y in (x, residual)]
    weight = packing.pad(weight if weight.dtype == x.dtype else weight.astype("float32"), multiple)
    results = [
        rows[0],
        jax.ShapeDtypeStruct(rows[0].shape, jnp.float8_e4m3fn if fp8 else x.dtype),
        jax.ShapeDtypeStruct((*x.shape[:-1], 1), np.float32),
    ]
    call = custom_calls.describe_launch(
        "all_reduce_norm",
        plan.launches[0],
        [*rows, weight],
        results,
        context.origin,
        width=np.int32(width),
        eps=np.float64(eps),
        mean=False,
    )
    *padded, scale = call.emit(*rows, weight)
    total, normed = (y[:, :width].reshape(x.shape) for y in padded)
    return [total, normed, scale] if fp8 else [total, normed]


def _batch(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
    count = 3 if params["fp8"] else 2
    if axis.name in params["groups"].axes or dims[2] is not None:
        return primitives.vmap(axis, functools.partial(_in_steps, **params), xs, dims), [0] * count
    if set(dims) == {None}:
        return norm_p.bind(*xs, **params), [None] * count
    x, residual = (batching.bdim_at_front(xs[i], dims[i], axis.size) for i in range(2))
    return norm_p.bind(x, residual, xs[2], **params), [0] * count


norm_p = primitives.define_fused(
    "psum_rms_norm", typed_as=_types, batch=_batch, plan=_plan, lower=_lower
)
checkpointing.follow_policies(
    norm_p, in_lax=lambda x, *_, groups, fp8, **__: [jax.lax.psum(x, groups.axes)] * (2 + fp8)
)
