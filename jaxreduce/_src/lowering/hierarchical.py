"""Collectives that span hosts: native within each, and XLA's between them.

With L ranks on a host, each sends 1 / L of the data to the other hosts. Only that is compressed.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls, xla_fallback
from jaxreduce._src.lowering.selection import Native
from jaxreduce._src.numerics.codecs import block_int


def all_reduce(xs: Arrays, selected: Native, options: Options, *, mean: bool) -> Arrays:
    assert selected.hierarchy
    between, on_host = selected.hierarchy.between, len(selected.groups[0])

    def reduce(flat: jax.Array) -> jax.Array:
        chunks = packing.pad(flat, on_host * block_int.BLOCK).reshape(on_host, -1)
        chunk = custom_calls.reduce_scatter([chunks], selected, Options(), mean=mean)
        chunk = xla_fallback.all_reduce(chunk, between, options, mean=mean)
        return custom_calls.all_gather(chunk, selected, options)[0].ravel()

    return packing.map_packed(reduce, xs, alignment=block_int.BLOCK if options.compression else 1)


def reduce_scatter(xs: Arrays, selected: Native, options: Options) -> Arrays:
    assert selected.hierarchy
    columns = np.array(selected.hierarchy.ranks).T
    chunks = custom_calls.reduce_scatter([_take(x, columns) for x in xs], selected, Options())
    return xla_fallback.reduce_scatter(chunks, selected.hierarchy.between, options)


def all_gather(xs: Arrays, selected: Native, options: Options) -> Arrays:
    assert selected.hierarchy
    positions = np.argsort(np.array(selected.hierarchy.ranks).T.ravel())
    ys = custom_calls.all_gather(
        xla_fallback.all_gather(xs, selected.hierarchy.between, options), selected, options
    )
    return [_take(y.reshape(-1, *y.shape[2:]), positions) for y in ys]


def _take(x: jax.Array, rows: np.ndarray) -> jax.Array:
    return jnp.take(x, rows, axis=0, mode="clip", unique_indices=True)
