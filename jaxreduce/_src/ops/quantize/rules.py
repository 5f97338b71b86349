"""The primitive behind `quantize_fp8`. It takes `x` and a scalar, and returns `q` and the scale."""

import dataclasses
import functools
from typing import Any

import jax
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import batching, mlir

from jaxreduce._src import compat
from jaxreduce._src.core import primitives
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.lowering import custom_calls, partitioning, selection
from jaxreduce._src.numerics.fp8 import Recipe

_SPLIT_TOKENS = selection.Fallback("each token is sharded over several devices")


def choose(
    context: LoweringContext, x: Any, recipe: Recipe, options: Options
) -> selection.Selection:
    if x.size == 0:
        return selection.Fallback("the input is empty", is_noop=True)
    if context.automatic_axes:
        return selection.Fallback(
            f"the shard_map is not manual over the axes {context.automatic_axes}"
        )
    if context.partitions and not context.has_devices:
        return selection.Fallback("the program is lowered for several devices, and not told which")
    if recipe.scaling == "per_token" and context.partitions and x.sharding.spec.partitions[-1]:
        return _SPLIT_TOKENS
    return selection.against_operand(x, is_reduction=True) or selection.on_one_device(
        context, options
    )


def _lower(
    ctx: mlir.LoweringRuleContext,
    x: jax.Array,
    parameter: jax.Array,
    *,
    recipe: Recipe,
    options: Options,
) -> Arrays:
    context = LoweringContext.of(ctx)
    if not selection.accept(choose(context, ctx.avals_in[0], recipe, options), options):
        return recipe.quantize(x, parameter)
    if not context.partitions:
        return custom_calls.quantize_fp8(x, parameter, recipe)
    # XLA knows how to find a maximum across shards.
    scale = recipe.scale(x, parameter)
    with partitioning.described_as(recipe, options):
        if recipe.scaling == "per_token":
            return _tokens_in_shards(x, parameter, scale, (recipe, options))
        return [_scale_in_shards(x, scale, dataclasses.replace(recipe, scaling="static")), scale]


@functools.partial(custom_partitioning, static_argnums=(2,))
def _scale_in_shards(x: jax.Array, scale: jax.Array, recipe: Recipe) -> jax.Array:
    return custom_calls.quantize_fp8(x, scale, recipe)[0]


def _partition_scaling(recipe: Recipe, mesh: Any, operands: Any, _: Any) -> Any:
    x, scale = (operand.sharding for operand in operands)
    quantize = partitioning.on_one_device(lambda y, by: custom_calls.quantize_fp8(y, by, recipe)[0])
    return mesh, quantize, x, (x, scale)


@functools.partial(custom_partitioning, static_argnums=(3,))
def _tokens_in_shards(x: jax.Array, cap: jax.Array, scale: jax.Array, how: Any) -> Arrays:
    """Uses `scale` only where rows are sharded. Otherwise XLA removes its computation."""
    return custom_calls.quantize_fp8(x, cap, how[0])


def _partition_tokens(how: tuple[Recipe, Options], mesh: Any, operands: Any, _: Any) -> Any:
    (recipe, options), (x, cap, _) = how, operands

    def quantize(shard: jax.Array, cap: jax.Array, scale: jax.Array) -> Arrays:
        if shard.shape[-1] == x.shape[-1]:
            return custom_calls.quantize_fp8(shard, cap, recipe)
        selection.accept(_SPLIT_TOKENS, options)
        return [recipe.codes(shard, scale), scale]

    rows = compat.select_dimensions(x.sharding, x.ndim, [*range(x.ndim - 1), None])
    return (
        mesh,
        partitioning.on_one_device(quantize),
        [x.sharding, rows],
        (x.sharding, cap.sharding, rows),
    )


def _sharding_rule(_: Any, __: Any, operand_types: Any, result_types: Any) -> str:
    x = [f"d{i}" for i in range(operand_types[0].rank)]
    whole, rows = " ".join(x), " ".join([*x[:-1], "one"])
    if len(result_types) == 1:
        return f"{whole}, -> {whole}"
    return f"{whole}, , {rows} -> {whole}, {rows}"


_scale_in_shards.def_partition(
    _partition_scaling, decode_shardings=False, sharding_rule=_sharding_rule
)
_tokens_in_shards.def_partition(
    _partition_tokens, decode_shardings=False, sharding_rule=_sharding_rule
)


def _batch(axis: Any, xs: Arrays, dims: Dims, *, recipe: Recipe, options: Options) -> Any:
    def bind(*operands: jax.Array) -> Arrays:
        return quantize_p.bind(*operands, recipe=recipe, options=options)

    if set(dims) == {None}:
        return bind(*xs), dims
    if dims[1] is None and recipe.scaling != "per_tensor":
        scale_dim = 0 if recipe.scaling == "per_token" else None
        return bind(batching.bdim_at_front(xs[0], dims[0], axis.size), xs[1]), [0, scale_dim]
    # Each example has a scalar of its own, which the kernels can't take in one launch.
    if options.implementation != "native":
        return primitives.vmap(axis, recipe.quantize, xs, dims), [0, 0]
    stacked = [batching.bdim_at_front(x, d, axis.size) for x, d in zip(xs, dims, strict=True)]
    return lax.map(lambda operands: bind(*operands), stacked), [0, 0]


quantize_p = primitives.define_fused(
    "quantize_fp8",
    typed_as=lambda x, parameter, *, recipe, **_: recipe.quantize(x, parameter),
    batch=_batch,
    lower=_lower,
)
