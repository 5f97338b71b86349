"""Routing, dispatch and combine in plain JAX. cpp/core/experts.h defines their tables."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import wrong_indices, xla_exchanges, xla_fallback
from jaxreduce._src.numerics import codecs, rounding


def route(chosen: jax.Array, rank: jax.Array, *, experts: int, capacity: int) -> Arrays:
    """From all ranks' choices to their places, and this rank's group sizes, dropped and filled."""
    on_a_rank = experts // len(chosen)
    is_expert = (chosen >= 0) & (chosen < experts)
    keys = jnp.where(is_expert, chosen, experts).ravel()
    counts = jnp.zeros(experts, jnp.int32).at[keys].add(1, mode="drop").reshape(-1, on_a_rank)
    totals, owners = counts.sum(1, dtype=jnp.int32), chosen // on_a_rank
    positions = jnp.zeros_like(keys).at[jnp.argsort(keys)].set(lax.iota(jnp.int32, keys.size))
    rows = positions.reshape(chosen.shape) - (totals.cumsum(dtype=jnp.int32) - totals)[owners]
    places = jnp.where(is_expert & (rows < capacity), owners * capacity + rows, -1)

    ends = jnp.minimum(counts[rank].cumsum(dtype=jnp.int32), capacity)
    is_culprit = (~is_expert & (chosen != -1)).any((1, 2))
    filled = jnp.where(is_culprit.any(), ~lax.argmax(is_culprit, 0, jnp.int32), ends[-1])
    return [places, jnp.diff(ends, prepend=jnp.int32(0)), totals[rank] - ends[-1], filled]


def own_rows(places: jax.Array, groups: ReplicaGroups, capacity: int) -> jax.Array:
    """Each choice's row on this rank. It is `capacity` for one that has none here."""
    rows = places - groups.own_rank() * capacity
    return jnp.where((rows >= 0) & (rows < capacity), rows, capacity)


def dispatch(
    xs: Arrays,
    groups: ReplicaGroups,
    options: Options,
    *,
    capacity: int,
    context: LoweringContext | None = None,
) -> Arrays:
    x, places, filled = xs
    if is_empty(xs):
        return [_blank(x, capacity)]
    everyones = xla_exchanges.encoded(lambda y: xla_fallback.gather(y, groups), x, options)
    everyones = everyones.reshape(-1, x.shape[1])
    tokens = lax.broadcasted_iota(jnp.int32, (len(everyones), places.shape[2]), 0).reshape(
        places.shape
    )
    sources = jnp.full(capacity, len(everyones), jnp.int32)
    sources = sources.at[own_rows(places, groups, capacity)].set(tokens, mode="drop")
    return [_checked(_take(everyones, sources), filled, groups, context)]


def combine(
    xs: Arrays, groups: ReplicaGroups, options: Options, *, context: LoweringContext | None = None
) -> Arrays:
    outputs, places, filled, *weighted = xs
    if is_empty(xs):
        return [_blank(outputs, places.shape[1])]
    capacity, width = outputs.shape
    weights = weighted[0] if weighted else jnp.ones(places.shape[1:], jnp.float32)
    rows = _take(outputs, own_rows(places, groups, capacity))  # [ranks, tokens, top_k, width]

    def weigh(values: jax.Array, by: jax.Array, exists: jax.Array) -> jax.Array:
        values = rounding.widen(values)
        products = rounding.force_rounding(values * by[..., None].astype(values.dtype))
        return jnp.where(exists[..., None], products, 0)

    if codecs.lossy(options.compression) or options.requirements.ordered:
        ours = places[groups.own_rank()]

        def fetch(sent: jax.Array) -> jax.Array:
            arrived = xla_fallback.all_to_all(sent.reshape(*places.shape, *sent.shape[1:]), groups)
            return arrived[(ours // capacity, *jnp.indices(ours.shape, jnp.int32))]

        terms = weigh(
            xla_exchanges.encoded(fetch, rows.reshape(-1, width), options), weights, ours >= 0
        )
        total = rounding.sum_in_order(terms.swapaxes(0, 1))
        total = jnp.where(total == 0, 0, total)  # the kernels start from +0
    else:
        is_here = own_rows(places, groups, capacity) < capacity
        partial = weigh(rows, xla_fallback.gather(weights, groups), is_here).sum(2)
        total = lax.psum_scatter(partial, **groups.lax_arguments)
    return [_checked(rounding.force_rounding(total.astype(outputs.dtype)), filled, groups, context)]


def is_empty(xs: Sequence[Any]) -> bool:
    """Whether a dispatch or a combine of these operands has nothing to move."""
    return 0 in (*xs[0].shape, *xs[1].shape)


def _blank(like: jax.Array, rows: int) -> jax.Array:
    shape = rows, like.shape[1]
    return xla_exchanges.with_zero_bytes(lambda y: jnp.zeros_like(y, shape=shape), like)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Past the end, it gives zeros."""
    return xla_exchanges.with_zero_bytes(lambda y: y.at[rows].get(mode="fill", fill_value=0), x)


def _checked(
    result: jax.Array, filled: jax.Array, groups: ReplicaGroups, context: LoweringContext | None
) -> jax.Array:
    message = "{} gave moe_dispatch an expert that is neither -1 nor below num_experts"
    faults = lax.iota(jnp.int32, max(groups.sizes)) == ~filled
    return wrong_indices.unless_failed(result, faults[None], [message], context)
