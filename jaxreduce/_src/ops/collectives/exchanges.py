"""`all_to_all` and `ppermute`. The transpose of each is another call of itself.

The primitive of `all_to_all` has the ranks in its first dimension. The function reshapes around it.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core import checkpointing, primitives
from jaxreduce._src.core.collectives import ALL_TO_ALL, PERMUTE
from jaxreduce._src.core.options import ChunkedAlgorithm, Compression, Implementation, Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.replica_groups import AxisName, IndexGroups, ReplicaGroups
from jaxreduce._src.lowering import xla_exchanges
from jaxreduce._src.lowering.dispatch import Dispatcher
from jaxreduce._src.ops.collectives import vmap_rules
from jaxreduce._src.ops.collectives.all_reduce import vary
from jaxreduce._src.ops.collectives.gather_scatter import canonical, in_chunks, join, validate


def all_to_all(
    x: Any,
    axis_name: AxisName,
    split_axis: int,
    concat_axis: int,
    *,
    axis_index_groups: IndexGroups | None = None,
    tiled: bool = False,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Sends each rank its own part of `x`, of any dtype, like `jax.lax.all_to_all`.

    With `compression`, every part is quantized once, also the one that stays on its rank. So is the
    gradient.

    Args:
      split_axis: the dimension that is divided among the ranks.
      concat_axis: where the parts that arrive go, in rank order.
      tiled: if True, those dimensions are split and concatenated. If False, the first has an entry
        per rank and is removed, and the second is added.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("all_to_all", axis_name, axis_index_groups)
    leaves, tree = jax.tree.flatten(x)
    ranks = validate("all_to_all", leaves, groups, options)
    if not leaves:
        return x

    def from_chunks(chunks: jax.Array) -> jax.Array:
        d = canonical("concat_axis", concat_axis, chunks.ndim - tiled)
        return join(chunks, d) if tiled else jnp.moveaxis(chunks, 0, d)

    chunks = [
        in_chunks("all_to_all", leaf, canonical("split_axis", split_axis, leaf.ndim), ranks, tiled)
        for leaf in vary([*map(jnp.asarray, leaves)], groups, options)
    ]
    return jax.tree.unflatten(tree, map(from_chunks, exchange(chunks, groups, options)))


def ppermute(
    x: Any,
    axis_name: AxisName,
    perm: Sequence[tuple[int, int]],
    *,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Sends `x`, of any dtype, from some ranks to others, like `jax.lax.ppermute`.

    Args:
      perm: pairs of a source and a destination. A rank that is no destination gets zeros.

    The other arguments are those of `all_to_all`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("ppermute", axis_name)
    leaves, tree = jax.tree.flatten(x)
    sources = sources_of(perm, validate("ppermute", leaves, groups, options))
    if not leaves:
        return x
    leaves = vary([*map(jnp.asarray, leaves)], groups, options)
    return jax.tree.unflatten(tree, permute(leaves, groups, options, sources))


def sources_of(perm: Sequence[tuple[int, int]], ranks: int) -> tuple[int, ...]:
    """The rank that each rank hears from, or -1. As in `lax`, negative ranks count from the end."""
    pairs = [(operator.index(source), operator.index(target)) for source, target in perm]
    if not all(-ranks <= rank < ranks for pair in pairs for rank in pair):
        raise ValueError(
            f"jaxreduce.ppermute: the group has the ranks 0 to {ranks - 1}, got {perm}."
        )
    source_of = {target % ranks: source % ranks for source, target in pairs}
    if len(set(source_of.values())) < len(pairs):
        raise ValueError(
            f"jaxreduce.ppermute: sources and destinations must be unique, got {perm}."
        )
    return tuple(source_of.get(rank, -1) for rank in range(ranks))


def exchange(xs: Arrays, groups: ReplicaGroups, options: Options) -> Arrays:
    return all_to_all_p.bind(*xs, groups=groups, options=options)


def permute(
    xs: Arrays, groups: ReplicaGroups, options: Options, sources: tuple[int, ...]
) -> Arrays:
    return ppermute_p.bind(*xs, groups=groups, options=options, sources=sources)


def _transpose_permute(
    cts: Arrays, *, groups: ReplicaGroups, options: Options, sources: tuple[int, ...]
) -> Arrays:
    targets = tuple(sources.index(r) if r in sources else -1 for r in range(len(sources)))
    return permute(cts, groups, options.transposed(), targets)


def _batch(
    dispatcher: Dispatcher, bind: Any, axis: Any, xs: Arrays, dims: Dims, **params: Any
) -> tuple[Arrays, Dims]:
    options, lead = params["options"], int(dispatcher.spec.operand_has_ranks)
    if axis.name not in params["groups"].axes:
        return vmap_rules.batch_in_blocks(
            functools.partial(bind, **params), xs, dims, options.compression, lead, lead
        )
    fallback = functools.partial(dispatcher.fallback, **params)
    return vmap_rules.over_vmap_axis(axis, xs, dims, options, fallback), [0] * len(xs)


def _lower_permute(context: Any, plan: Any, xs: Arrays, **params: Any) -> Arrays:
    if params["sources"] == (-1,):
        return [xla_exchanges.with_zero_bytes(jnp.zeros_like, x) for x in xs]
    return permute_dispatcher.lower(context, plan, xs, **params)


all_to_all_dispatcher = Dispatcher(ALL_TO_ALL, xla_exchanges.all_to_all)
permute_dispatcher = Dispatcher(PERMUTE, xla_exchanges.permute, keywords=("sources",))

all_to_all_p: Any = primitives.define(
    "all_to_all",
    result_type=lambda x, **_: x.update(weak_type=False),
    transpose=lambda cts, *, groups, options: exchange(cts, groups, options.transposed()),
    batch=functools.partial(_batch, all_to_all_dispatcher, exchange),
    plan=all_to_all_dispatcher.plan,
    lower=all_to_all_dispatcher.lower,
)
ppermute_p: Any = primitives.define(
    "ppermute",
    result_type=lambda x, **_: x,
    transpose=_transpose_permute,
    batch=functools.partial(_batch, permute_dispatcher, permute),
    plan=permute_dispatcher.plan,
    lower=_lower_permute,
)

checkpointing.follow_policies(
    all_to_all_p,
    in_lax=lambda *xs, groups, **_: lax.all_to_all(
        [*xs], split_axis=0, concat_axis=0, **groups.lax_arguments
    ),
)
checkpointing.follow_policies(
    ppermute_p, in_lax=lambda *xs, groups, **_: lax.ppermute([*xs], groups.axes, [])
)
