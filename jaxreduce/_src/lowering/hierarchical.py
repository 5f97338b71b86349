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
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import native, xla_fallback
from jaxreduce._src.numerics import codecs, rounding
from jaxreduce._src.planning import traffic
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.planning.request import Request

_CHUNK_ALIGNMENT = 32  # values; keeps each rank's chunk a whole number of vectors


@dataclasses.dataclass(frozen=True)
class Levels:
    """The two levels of one call."""

    planner: Planner
    selected: Native  # within each host
    origin: Any
    between: ReplicaGroups
    ranks: np.ndarray  # a group's ranks, with a row for each host

    @classmethod
    def of(
        cls, context: LoweringContext, selected: Native, origin: Any, groups: ReplicaGroups
    ) -> "Levels":
        hierarchy = selected.hierarchy
        assert hierarchy
        between, ranks = hierarchy.between_hosts(groups), np.array(hierarchy.ranks)
        return cls(Planner(context.devices), selected, origin, between, ranks)

    def within_hosts(self, spec: CollectiveSpec, xs: Arrays, *, mean: bool = False) -> Arrays:
        launch = self.planner.plan_part(
            self.selected, Request(spec, self.selected.groups, xs), Options()
        )
        return native.emit(spec, xs, launch, self.origin, mean=mean)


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


def _with_room(x: jax.Array) -> jax.Array:
    dtype = traffic.partial_sum_dtype(x.dtype)
    return x if dtype == x.dtype else rounding.force_rounding(x).astype(dtype)


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip", unique_indices=True)
