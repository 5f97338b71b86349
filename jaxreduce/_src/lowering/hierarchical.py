"""Collectives that span hosts: native within each, and XLA's between them.

With L ranks on a host, each sends 1 / L of the data to the other hosts. Only that is compressed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls as native
from jaxreduce._src.lowering import xla_fallback as xla
from jaxreduce._src.lowering.selection import Native
from jaxreduce._src.numerics.codecs import block_int as codec


def all_reduce(xs: Arrays, place: Native, options: Options, *, mean: bool) -> Arrays:
    assert place.levels
    between, on_host = place.levels.between, len(place.groups[0])

    def reduce(flat: jax.Array) -> jax.Array:
        pieces = packing.pad(flat, on_host * codec.BLOCK).reshape(on_host, -1)
        piece = native.reduce_scatter([pieces], place, Options(), mean=mean)
        piece = xla.all_reduce(piece, between, options, mean=mean)
        return native.all_gather(piece, place, options)[0].ravel()

    return packing.map_packed(reduce, xs, alignment=codec.BLOCK if options.compression else 1)


def reduce_scatter(xs: Arrays, place: Native, options: Options) -> Arrays:
    assert place.levels
    columns = np.array(place.levels.ranks).T
    pieces = native.reduce_scatter([_take(x, columns) for x in xs], place, Options())
    return xla.reduce_scatter(pieces, place.levels.between, options)


def all_gather(xs: Arrays, place: Native, options: Options) -> Arrays:
    assert place.levels
    positions = np.argsort(np.array(place.levels.ranks).T.ravel())
    ys = native.all_gather(xla.all_gather(xs, place.levels.between, options), place, options)
    return [_take(y.reshape(-1, *y.shape[2:]), positions) for y in ys]


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip", unique_indices=True)
