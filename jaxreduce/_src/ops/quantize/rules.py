"""The primitive behind `quantize_fp8`. It takes `x` and a scalar, and returns `q` and the scale."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import batching

from jaxreduce._src import compat
from jaxreduce._src.core import primitives
from jaxreduce._src.core.constants import MAX_PARTIAL_MAXIMA
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.lowering import custom_calls, partitioning, requests
from jaxreduce._src.numerics.fp8 import Recipe
from jaxreduce._src.planning.plans import EMPTY, Fallback, Launch, Native, Plan, Selection

_SPLIT_TOKENS = Fallback("each token is sharded over several devices")


def _select(context: LoweringContext, x: Any, recipe: Recipe, options: Options) -> Selection:
    if x.size == 0:
        return EMPTY
    if context.automatic_axes:
        return Fallback(f"the shard_map is not manual over the axes {context.automatic_axes}")
    if context.partitions and not context.has_devices:
        return Fallback("the program is lowered for several devices, and not told which")
    if recipe.scaling == "per_token" and context.partitions and x.sharding.spec.partitions[-1]:
        return _SPLIT_TOKENS
    return requests.check_operand(x) or requests.for_one_device(context, options)


def _plan(context: LoweringContext, xs: Sequence[Any], *, recipe: Recipe, options: Options) -> Plan:
    selected = _select(context, xs[0], recipe, options)
    return Plan([Launch(selected, options, algorithm=recipe.scaling)])


def _lower(
    context: LoweringContext, plan: Plan, xs: Arrays, *, recipe: Recipe, options: Options
) -> Arrays:
    x, parameter = xs
    if not (selected := plan.launches[0].accept()):
        return recipe.quantize(x, parameter)
    kernel = _Kernel(selected, recipe, options)
    if not context.partitions:
        return kernel(x, parameter)
    # XLA knows how to find a maximum across shards.
    scale = recipe.scale(x, parameter)
    with partitioning.described_as(recipe, options):
        if recipe.scaling == "per_token":
            return _tokens_in_shards(x, parameter, scale, kernel)
        static = _Kernel(selected, dataclasses.replace(recipe, scaling="static"), options)
        return [_scale_in_shards(x, scale, static), scale]


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """The native call, for an array or a shard of any shape."""

    selected: Native
    recipe: Recipe
    options: Options

    def __call__(self, x: jax.Array, parameter: jax.Array) -> Arrays:
        scaling = self.recipe.scaling
        rows = x.reshape(-1, x.shape[-1] if scaling == "per_token" else x.size)
        results = [
            jax.ShapeDtypeStruct(rows.shape, self.recipe.dtype),
            jax.ShapeDtypeStruct((*x.shape[:-1], 1) if scaling == "per_token" else (), np.float32),
            jax.ShapeDtypeStruct((MAX_PARTIAL_MAXIMA,), np.float32),  # scratch memory
        ]
        call = custom_calls.describe(
            "quantize_fp8", self.selected, [rows, parameter], results, scaling=scaling
        )
        q, scale, _ = call.emit(rows, parameter)
        return [q.reshape(x.shape), scale]


@functools.partial(custom_partitioning, static_argnums=(2,))
def _scale_in_shards(x: jax.Array, scale: jax.Array, kernel: _Kernel) -> jax.Array:
    return kernel(x, scale)[0]


def _partition_scaling(kernel: _Kernel, mesh: Any, operands: Any, _: Any) -> Any:
    x, scale = (operand.sharding for operand in operands)
    return mesh, partitioning.on_one_device(lambda y, by: kernel(y, by)[0]), x, (x, scale)


@functools.partial(custom_partitioning, static_argnums=(3,))
def _tokens_in_shards(x: jax.Array, cap: jax.Array, scale: jax.Array, kernel: _Kernel) -> Arrays:
    """Uses `scale` only where rows are sharded. Otherwise XLA removes its computation."""
    return kernel(x, cap)


def _partition_tokens(kernel: _Kernel, mesh: Any, operands: Any, _: Any) -> Any:
    x, cap, _ = operands

    def quantize(shard: jax.Array, cap: jax.Array, scale: jax.Array) -> Arrays:
        if shard.shape[-1] == x.shape[-1]:
            return kernel(shard, cap)
        Launch(_SPLIT_TOKENS, kernel.options).accept()
        return [kernel.recipe.codes(shard, scale), scale]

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
    if not options.requirements.must_be_native:
        return primitives.vmap(axis, recipe.quantize, xs, dims), [0, 0]
    stacked = [batching.bdim_at_front(x, d, axis.size) for x, d in zip(xs, dims, strict=True)]
    return lax.map(lambda operands: bind(*operands), stacked), [0, 0]


quantize_p = primitives.define_fused(
    "quantize_fp8",
    typed_as=lambda x, parameter, *, recipe, **_: recipe.quantize(x, parameter),
    batch=_batch,
    plan=_plan,
    lower=_lower,
)
