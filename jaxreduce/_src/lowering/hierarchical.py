"""Collectives that span hosts: native within each host, and XLA's between hosts.

With L ranks on a host, each sends 1 / L of the data to the other hosts. Only that is compressed.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import ALL_GATHER, REDUCE_SCATTER, CollectiveSpec
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import native, xla_fallback
from jaxreduce._src.numerics import codecs, rounding
from jaxreduce._src.planning import plans
from jaxreduce._src.planning.selection import Native

_CHUNK_ALIGNMENT = 32  # values; keeps each rank's chunk a whole number of vectors


@dataclasses.dataclass(frozen=True)
class Levels:
    """The two levels of one call."""

    selected: Native  # within each host
    origin: Any
    between: ReplicaGroups
    ranks: np.ndarray  # a group's ranks, with a row for each host

    @classmethod
    def of(cls, selected: Native, origin: Any, groups: ReplicaGroups) -> "Levels":
        hierarchy = selected.hierarchy
        assert hierarchy
        return cls(selected, origin, hierarchy.between_hosts(groups), np.array(hierarchy.ranks))

    def within_hosts(self, spec: CollectiveSpec, xs: Arrays, *, mean: bool = False) -> Arrays:
        return native.emit(spec, xs, self.selected, self.origin, mean=mean)


def all_reduce(xs: Arrays, levels: Levels, options: Options, *, mean: bool) -> Arrays:
    on_host, block = levels.ranks.shape[1], codecs.block_size(options.compression)

    def reduce(flat: jax.Array) -> jax.Array:
        chunks = packing.pad(flat, on_host * math.lcm(block, _CHUNK_ALIGNMENT)).reshape(on_host, -1)
        chunk = levels.within_hosts(REDUCE_SCATTER, [_with_room(chunks)], mean=mean)
        (total,) = xla_fallback.all_reduce(
            chunk, levels.between, options, mean=mean, range_of=flat.dtype
        )
        return levels.within_hosts(ALL_GATHER, [total.astype(flat.dtype)])[0].ravel()

    return packing.map_packed(reduce, xs, alignment=block)


def reduce_scatter(xs: Arrays, levels: Levels, options: Options) -> Arrays:
    (dtype,) = {x.dtype for x in xs}
    chunks = levels.within_hosts(REDUCE_SCATTER, [_with_room(_take(x, levels.ranks.T)) for x in xs])
    totals = xla_fallback.reduce_scatter(chunks, levels.between, options, range_of=dtype)
    return [total.astype(dtype) for total in totals]


def all_gather(xs: Arrays, levels: Levels, options: Options) -> Arrays:
    positions = np.argsort(levels.ranks.T.ravel())
    ys = levels.within_hosts(ALL_GATHER, xla_fallback.all_gather(xs, levels.between, options))
    return [_take(y.reshape(-1, *y.shape[2:]), positions) for y in ys]


def bytes_sent(
    spec: CollectiveSpec, hierarchy: Hierarchy, xs: Sequence[Any], compression: str | None
) -> tuple[float, float]:
    """By one rank, within its host and between the hosts."""
    hosts, on_host = np.shape(hierarchy.ranks)
    size = packing.nbytes(xs)
    if not spec.is_reduction:  # a gather starts between the hosts, and grows
        between = plans.encoded_bytes(xs, compression)
        return spec.bytes_sent(size * hosts, on_host), spec.bytes_sent(between, hosts)
    wide = [jax.eval_shape(_with_room, jax.ShapeDtypeStruct(x.shape, x.dtype)) for x in xs]
    of_widening = REDUCE_SCATTER.bytes_sent(packing.nbytes(wide) - size, on_host)
    between = plans.encoded_bytes(wide, compression) / on_host
    return spec.bytes_sent(size, on_host) + of_widening, spec.bytes_sent(between, hosts)


def _with_room(x: jax.Array) -> jax.Array:
    """In float16, the sum of some ranks could overflow although that of all would not."""
    return rounding.force_rounding(x).astype(jnp.float32) if x.dtype == jnp.float16 else x


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip", unique_indices=True)
