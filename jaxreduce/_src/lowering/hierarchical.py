"""Collectives that span hosts: native within each host, and XLA's between hosts.

With L ranks on a host, each sends 1 / L of the data to the other hosts. Only that is compressed.
"""

import dataclasses
import math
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
from jaxreduce._src.lowering.selection import Native
from jaxreduce._src.numerics import codecs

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
        chunk = levels.within_hosts(REDUCE_SCATTER, [chunks], mean=mean)
        chunk = xla_fallback.all_reduce(chunk, levels.between, options, mean=mean)
        return levels.within_hosts(ALL_GATHER, chunk)[0].ravel()

    return packing.map_packed(reduce, xs, alignment=block)


def reduce_scatter(xs: Arrays, levels: Levels, options: Options) -> Arrays:
    chunks = levels.within_hosts(REDUCE_SCATTER, [_take(x, levels.ranks.T) for x in xs])
    return xla_fallback.reduce_scatter(chunks, levels.between, options)


def all_gather(xs: Arrays, levels: Levels, options: Options) -> Arrays:
    positions = np.argsort(levels.ranks.T.ravel())
    ys = levels.within_hosts(ALL_GATHER, xla_fallback.all_gather(xs, levels.between, options))
    return [_take(y.reshape(-1, *y.shape[2:]), positions) for y in ys]


def bytes_sent(spec: CollectiveSpec, hierarchy: Hierarchy, size: int, encoded: float) -> float:
    """By one rank, on both levels. `encoded` is the operand's `size` after compression."""
    hosts, on_host = np.shape(hierarchy.ranks)
    # A reduction starts within the hosts, and shrinks. A gather starts between them, and grows.
    within, between = (size, encoded / on_host) if spec.is_reduction else (size * hosts, encoded)
    return spec.bytes_sent(within, on_host) + spec.bytes_sent(between, hosts)


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip", unique_indices=True)
