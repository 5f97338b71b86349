"""A ragged matmul in plain JAX: it pads each group to whole tiles, and multiplies them all."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.ragged_dots import RaggedDot
from jaxreduce._src.planning import ragged_dots


@dataclasses.dataclass(frozen=True)
class Tiles:
    call: RaggedDot
    rows: jax.Array  # [tiles, rows of a tile]; m stands for padding
    groups: jax.Array | None  # of each tile; None if tile i is group i's only one

    @classmethod
    def of(cls, call: RaggedDot, sizes: jax.Array, platform: str) -> "Tiles":
        # The running sum can overflow, but only after it has reached m.
        totals = jnp.clip(sizes, 0, call.m).astype(np.uint32).cumsum(dtype=np.uint32)
        ends = lax.cummax(jnp.minimum(totals, jnp.asarray(call.m, np.uint32))).astype(np.int32)
        starts, groups = jnp.pad(ends[:-1], (1, 0)), None
        if length := ragged_dots.tile_rows(call, platform):
            counts = (ends - starts + length - 1) // length
            after = counts.cumsum(dtype=np.int32)
            tiles = lax.iota(np.int32, ragged_dots.most_tiles(call, length))
            groups = (tiles[:, None] >= after[None, :-1]).sum(1, dtype=np.int32)
            starts, ends = (
                starts[groups] + (tiles - (after - counts)[groups]) * length,
                ends[groups],
            )
        rows = starts[:, None] + lax.iota(np.int32, length or call.m)[None]
        return cls(call, jnp.where(rows < ends[:, None], rows, call.m), groups)

    def map_rows(self, multiply: Callable[[Any, Any], jax.Array], lhs: Any, rhs: Any) -> jax.Array:
        """`multiply` gets a tile's rows and its group's weights. Both can be pytrees."""
        weights = rhs if self.groups is None else jax.tree.map(lambda w: w[self.groups], rhs)
        products = jax.vmap(multiply)(jax.tree.map(lambda x: _take(x, self.rows), lhs), weights)
        places = jnp.full(self.call.m, self.rows.size, np.int32)
        places = places.at[self.rows.ravel()].set(lax.iota(np.int32, self.rows.size), mode="drop")
        return _take(products.reshape(-1, self.call.n), places)

    def sum_by_group(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """A loop adds a group's tiles, because a scatter on a GPU would add them in any order."""
        call, tiles = self.call, (_take(lhs, self.rows), _take(rhs, self.rows))
        if self.groups is None:
            return jax.vmap(call.of_a_group)(*tiles)
        is_narrow = jnp.issubdtype(call.dot.dtype, jnp.floating) and call.dot.dtype.itemsize < 4
        dot = (call.into(np.float32) if is_narrow else call).dot

        def add(totals: jax.Array, tile: Any) -> tuple[jax.Array, None]:
            group, x, y = tile
            total = lax.dynamic_index_in_dim(totals, group, keepdims=False) + dot(x.T, y)
            return lax.dynamic_update_index_in_dim(totals, total, group, 0), None

        totals, _ = lax.scan(add, jnp.zeros(call.result.shape, dot.dtype), (self.groups, *tiles))
        return totals.astype(call.dot.dtype)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="fill", fill_value=0)
