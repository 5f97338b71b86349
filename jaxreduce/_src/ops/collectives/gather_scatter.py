"""`psum_scatter` and `all_gather`. Each is the other's transpose.

The primitives scatter from and gather to a new first dimension. The functions reshape around them.
"""

import functools
import operator
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src import compat
from jaxreduce._src.core import checkpointing, primitives
from jaxreduce._src.core.collectives import ALL_GATHER, REDUCE_SCATTER
from jaxreduce._src.core.options import ChunkedAlgorithm, Compression, Implementation, Options
from jaxreduce._src.core.primitives import Arrays, Dims, map_where
from jaxreduce._src.core.replica_groups import AxisName, IndexGroups, ReplicaGroups
from jaxreduce._src.lowering import xla_fallback
from jaxreduce._src.lowering.dispatch import Dispatcher
from jaxreduce._src.ops.collectives import vmap_rules
from jaxreduce._src.ops.collectives.all_reduce import vary

To = Literal["varying", "invarying", "reduced"]


def psum_scatter(
    x: Any,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    axis_index_groups: IndexGroups | None = None,
    tiled: bool = False,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Sums `x` and leaves each rank its own part, like `jax.lax.psum_scatter`.

    Without compression, the parts have the bits of `psum`. With it, values are quantized once.

    Args:
      scatter_dimension: the dimension that is divided among the ranks.
      tiled: if True, that dimension is split. If False, it has an entry per rank and is removed.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("psum_scatter", axis_name, axis_index_groups)
    leaves, tree = jax.tree.flatten(x)
    ranks = validate("psum_scatter", leaves, groups, options)
    if not groups.axes or not leaves:
        return x

    def to_chunks(leaf: Any) -> jax.Array:
        leaf = jnp.asarray(leaf)
        d = canonical("scatter_dimension", scatter_dimension, leaf.ndim)
        if leaf.dtype == bool:
            raise TypeError("jaxreduce.psum_scatter takes numbers. Cast booleans to an integer.")
        return in_chunks("psum_scatter", leaf, d, ranks, tiled)

    chunks = [to_chunks(leaf) for leaf in leaves]
    unreduced = [bool(jax.typeof(p).mat.unreduced & set(groups.axes)) for p in chunks]
    if any(unreduced) and groups.indices is not None:
        raise ValueError("jaxreduce.psum_scatter: an unreduced value takes no axis_index_groups.")
    chunks = map_where(unreduced, lambda ps: scatter(ps, groups, options, "reduced"), chunks)
    return jax.tree.unflatten(
        tree,
        map_where(
            [not u for u in unreduced],
            lambda ps: scatter(vary(ps, groups, options), groups, options, "varying"),
            chunks,
        ),
    )


def all_gather(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: IndexGroups | None = None,
    axis: int = 0,
    tiled: bool = False,
    to: To = "varying",
    compression: Compression | None = None,
    forward_compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Gives every rank the `x` of all ranks, of any dtype, like `jax.lax.all_gather`.

    `compression` and `deterministic` apply to the gradient, which is a `psum_scatter`.

    Args:
      axis: where the ranks' values go.
      tiled: if False, they are stacked along a new dimension. If True, they are concatenated.
      to: the type of the result along `axis_name`: "varying", "invarying" or "reduced".
      forward_compression: a codec for the gathered values, which otherwise arrive unchanged. Every
        rank gets the same values, also their owner. The gradient passes straight through.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        forward_compression=forward_compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("all_gather", axis_name, axis_index_groups)
    if to not in get_args(To):
        raise ValueError(f"jaxreduce.all_gather: {to=} is not accepted. Use one of {get_args(To)}.")
    if to != "varying" and groups.indices is not None:
        raise ValueError(f"jaxreduce.all_gather: index groups differ, so {to=} can't be promised.")
    leaves, tree = jax.tree.flatten(x)
    validate("all_gather", leaves, groups, options)
    if not groups.axes or not leaves:
        return x

    def from_rows(rows: jax.Array) -> jax.Array:
        return arrange(rows, groups, to, canonical("axis", axis, rows.ndim - tiled), tiled)

    leaves = vary([jnp.asarray(leaf) for leaf in leaves], groups, options)
    if not groups.typed_axes() and not (
        to == "invarying" and compat.unchecked_gather_stays_invarying()
    ):
        to = "varying"
    return jax.tree.unflatten(tree, map(from_rows, gather(leaves, groups, options, to)))


def validate(function: str, leaves: Arrays, groups: ReplicaGroups, options: Options) -> int:
    """Returns the size of the groups."""
    options.check_operands(function, leaves)
    if options.algorithm == "one_shot":
        raise ValueError(
            f"jaxreduce.{function} has no one-shot algorithm. Remove algorithm='one_shot'."
        )
    if len(groups.sizes) > 1:
        raise ValueError(f"jaxreduce.{function}: axis_index_groups must all be the same size.")
    return max(groups.sizes)


def in_chunks(function: str, x: jax.Array, d: int, ranks: int, tiled: bool) -> jax.Array:
    """With a new first dimension for the ranks, which it takes from dimension `d`."""
    if x.shape[d] % ranks if tiled else x.shape[d] != ranks:
        raise ValueError(
            f"jaxreduce.{function}: with {tiled=}, dimension {d} of the shape {x.shape} "
            f"must be {'divisible by' if tiled else 'equal to'} the group's size, {ranks}."
        )
    return split(x, d, ranks) if tiled else jnp.moveaxis(x, d, 0)


def split(x: jax.Array, d: int, ranks: int) -> jax.Array:
    """Cuts dimension `d` into a chunk for each rank, and stacks them in front."""
    shape = (*x.shape[:d], ranks, x.shape[d] // ranks, *x.shape[d + 1 :])
    spec = jax.typeof(x).sharding.spec.partitions
    return jnp.moveaxis(_reshape(x, shape, (*spec[:d], None, *spec[d:])), d, 0)


def join(chunks: jax.Array, d: int) -> jax.Array:
    """The inverse of `split`."""
    shape, spec = list(chunks.shape[1:]), jax.typeof(chunks).sharding.spec.partitions[1:]
    shape[d] *= len(chunks)
    return _reshape(jnp.moveaxis(chunks, 0, d), tuple(shape), spec)


def arrange(rows: jax.Array, groups: ReplicaGroups, to: To, d: int, tiled: bool) -> jax.Array:
    """Moves the first dimension of a gather's result to dimension `d`.

    It is a primitive so that a checkpoint policy takes it for part of the gather. A policy that
    saves everything but gathers would save the result of a plain reshape.
    """
    if d == 0 and not tiled:
        return rows
    return arrange_p.bind(rows, groups=groups, to=to, d=d, tiled=tiled)[0]


def _arranged(rows: jax.Array, *, d: int, tiled: bool, **_: Any) -> jax.Array:
    return join(rows, d) if tiled else jnp.moveaxis(rows, 0, d)


def _reshape(x: jax.Array, shape: tuple[int, ...], spec: tuple[Any, ...]) -> jax.Array:
    """JAX has to be told what becomes of a dimension that an Explicit axis shards."""
    sharding = jax.typeof(x).sharding
    return lax.reshape(
        x, shape, out_sharding=sharding.spec.update(partitions=spec) if any(spec) else None
    )


def canonical(name: str, dimension: int, ndim: int) -> int:
    if not -ndim <= operator.index(dimension) < ndim:
        raise ValueError(f"jaxreduce: {name}={dimension} is out of bounds for {ndim} dimensions.")
    return dimension % ndim


# `to` is the type of the gathered side; a scatter from "reduced" takes its unreduced cotangent.
def scatter(xs: Arrays, groups: ReplicaGroups, options: Options, to: To) -> Arrays:
    return scatter_p.bind(*xs, groups=groups, options=options, to=to)


def gather(xs: Arrays, groups: ReplicaGroups, options: Options, to: To) -> Arrays:
    return gather_p.bind(*xs, groups=groups, options=options, to=to)


def _retype(x: Any, shape: tuple[int, ...], spec: tuple[Any, ...], **axes: Any) -> Any:
    sharding = x.sharding.update(spec=x.sharding.spec.update(partitions=spec))
    kept = {name: getattr(x.mat, name) for name in ("varying", "unreduced", "reduced")}
    mat = jax.sharding.ManualAxisType(**kept | axes)
    return x.update(shape=shape, sharding=sharding, manual_axis_type=mat)


def _scattered_type(x: Any, *, groups: ReplicaGroups, to: To, **_: Any) -> Any:
    retype = functools.partial(_retype, x, x.shape[1:], x.sharding.spec.partitions[1:])
    if to == "varying":
        return retype()
    axes = groups.typed_axes()
    return retype(varying=x.mat.varying | axes, unreduced=x.mat.unreduced - axes)


def _gathered_type(x: Any, *, groups: ReplicaGroups, to: To, **_: Any) -> Any:
    shape, spec = (max(groups.sizes), *x.shape), (None, *x.sharding.spec.partitions)
    axes = groups.typed_axes() if to != "varying" else frozenset()
    reduced = x.mat.reduced | axes if to == "reduced" else x.mat.reduced
    return _retype(x, shape, spec, varying=x.mat.varying - axes, reduced=reduced)


def _transpose_gather(cts: Arrays, *, groups: ReplicaGroups, options: Options, to: To) -> Arrays:
    if to != "invarying":
        return scatter(cts, groups, options, to)
    rank = lax.axis_index(groups.axes)
    return [lax.dynamic_index_in_dim(ct, rank, keepdims=False) for ct in vary(cts, groups, options)]


def _batch_scatter(
    axis: Any, xs: Arrays, dims: Dims, *, groups: ReplicaGroups, options: Options, to: To
) -> tuple[Arrays, Dims]:
    if axis.name not in groups.axes:
        return vmap_rules.batch_in_blocks(
            lambda ys: scatter(ys, groups, options, to), xs, dims, options.compression, 1
        )
    fallback = functools.partial(xla_fallback.reduce_scatter, groups=groups, options=options)
    return vmap_rules.over_vmap_axis(axis, xs, dims, options, fallback), [0] * len(xs)


def _batch_gather(
    axis: Any, xs: Arrays, dims: Dims, *, groups: ReplicaGroups, options: Options, to: To
) -> tuple[Arrays, Dims]:
    if axis.name not in groups.axes:
        return vmap_rules.batch_in_blocks(
            lambda ys: gather(ys, groups, options, to), xs, dims, options.forward_compression, 0, 1
        )
    fallback = functools.partial(xla_fallback.all_gather, groups=groups, options=options)
    ys = vmap_rules.over_vmap_axis(axis, xs, dims, options, fallback)
    return [y[0] for y in ys], [None] * len(xs)


def _transpose_arrange(
    cts: Arrays, *, groups: ReplicaGroups, d: int, tiled: bool, to: To
) -> Arrays:
    return [split(ct, d, *groups.sizes) if tiled else jnp.moveaxis(ct, d, 0) for ct in cts]


def _batch_arrange(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
    if axis.name in params["groups"].axes:
        return [primitives.vmap(axis, functools.partial(_arranged, **params), xs, dims)], [0]
    if dims[0] is None:
        return arrange_p.bind(*xs, **params), dims
    params["d"] += 1
    return arrange_p.bind(jnp.moveaxis(xs[0], dims[0], 1), **params), [0]


def lax_gather(
    x: jax.Array, *, groups: ReplicaGroups, to: To, d: int = 0, tiled: bool = False, **_: Any
) -> jax.Array:
    return lax.all_gather(x, axis=d, tiled=tiled, to=to, **groups.lax_arguments)


def _arrange_in_lax(rows: jax.Array, *, groups: ReplicaGroups, **params: Any) -> Arrays:
    """A row would not do as the operand, because it may have ceased to vary."""
    (operand,) = vary([jnp.zeros(rows.shape[1:], rows.dtype)], groups, Options())
    return [lax_gather(operand, groups=groups, **params)]


scatter_dispatcher = Dispatcher(REDUCE_SCATTER, xla_fallback.reduce_scatter)
gather_dispatcher = Dispatcher(ALL_GATHER, xla_fallback.all_gather)

scatter_p: Any = primitives.define(
    "psum_scatter",
    result_type=_scattered_type,
    transpose=gather,
    batch=_batch_scatter,
    plan=scatter_dispatcher.plan,
    lower=scatter_dispatcher.lower,
)
gather_p: Any = primitives.define(
    "all_gather",
    result_type=_gathered_type,
    transpose=_transpose_gather,
    batch=_batch_gather,
    plan=gather_dispatcher.plan,
    lower=gather_dispatcher.lower,
)
arrange_p: Any = primitives.define(
    "arrange",
    result_type=lambda x, **params: jax.make_jaxpr(functools.partial(_arranged, **params))(
        x
    ).out_avals[0],
    transpose=_transpose_arrange,
    batch=_batch_arrange,
    lower=lambda context, plan, xs, **params: [_arranged(*xs, **params)],
    separable=False,
)

checkpointing.follow_policies(
    scatter_p,
    in_lax=lambda *xs, groups, **_: [lax.psum_scatter(x, **groups.lax_arguments) for x in xs],
)
checkpointing.follow_policies(
    gather_p, in_lax=lambda *xs, **params: [lax_gather(x, **params) for x in xs]
)
checkpointing.follow_policies(arrange_p, in_lax=_arrange_in_lax)
