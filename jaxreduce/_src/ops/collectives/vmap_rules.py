"""What the collectives do under `vmap`."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import batching

from jaxreduce._src.core import packing
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims, map_where
from jaxreduce._src.lowering.partitioning import resharded
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning.plans import Fallback, Launch


def over_vmap_axis(
    axis: Any, xs: Arrays, dims: Dims, options: Options, xla: Callable[[Arrays], Arrays]
) -> Arrays:
    """Runs a collective along the axis of a vmap. The results are batched in front."""
    Launch(Fallback(f"{axis.name!r} is an axis of vmap, not of a mesh"), options).accept()
    for name, compression in options.compressions.items():
        raise ValueError(
            f"jaxreduce: {name}={compression!r} needs mesh axes, and {axis.name!r} "
            "is an axis of vmap, along which nothing is sent. Name it in a call of its own."
        )
    stacked = [batching.bdim_at_front(x, d, axis.size) for x, d in zip(xs, dims, strict=True)]
    return jax.vmap(xla, axis_name=axis.name)(stacked)


def in_turn(axis: Any, bind: Callable[..., Arrays], xs: Arrays, dims: Dims) -> tuple[Arrays, Dims]:
    """Makes one call for each example, where each has tables of its own."""
    if set(dims) == {None}:
        ys = bind(*xs)
        return ys, [None] * len(ys)
    is_batched = [d is not None for d in dims]
    batches = [
        resharded(jnp.moveaxis(x, d, 0)) for x, d in zip(xs, dims, strict=True) if d is not None
    ]
    ys = lax.map(lambda some: bind(*map_where(is_batched, lambda _: some, xs)), batches)
    return ys, [0] * len(ys)


def batch_in_blocks(
    reduce: Callable[[Arrays], Arrays],
    xs: Arrays,
    dims: Dims,
    compression: str | None,
    rank_dimensions: int = 0,
    result_rank_dimensions: int = 0,
) -> tuple[Arrays, Dims]:
    """Runs a collective on batches. Each example starts a new block, as it would in a loop."""
    xs = [
        x if d is None else jnp.moveaxis(x, d, rank_dimensions)
        for x, d in zip(xs, dims, strict=True)
    ]
    result_dims = [None if d is None else result_rank_dimensions for d in dims]
    if not codecs.lossy(compression):
        return reduce(xs), result_dims
    lead, block = rank_dimensions + 1, codecs.block_size(compression)
    batched = [d is not None and x.size > 0 for x, d in zip(xs, dims, strict=True)]
    rows = [
        packing.pad(x.reshape(*x.shape[:lead], -1), block) if b else x
        for x, b in zip(xs, batched, strict=True)
    ]
    return [
        y[..., : math.prod(x.shape[lead:])].reshape(y.shape[:-1] + x.shape[lead:]) if b else y
        for x, y, b in zip(xs, reduce(rows), batched, strict=True)
    ], result_dims
