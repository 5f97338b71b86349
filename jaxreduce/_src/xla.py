"""The collectives in plain JAX, for whatever the native kernels don't cover."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src import exact, packing
from jaxreduce._src.groups import Groups
from jaxreduce._src.options import Options

_ONE_SHOT_BYTES = 1 << 20  # of all ranks' inputs together, which one-shot holds at once


def all_reduce(x: jax.Array, groups: Groups, options: Options, *, mean: bool) -> jax.Array:
    def finish(total: jax.Array) -> jax.Array:
        total = exact.divide(total, groups.own_size()) if mean else total
        return exact.settle(total.astype(x.dtype))

    if not jnp.issubdtype(x.dtype, jnp.inexact):  # exact in any order
        return lax.psum(x, **groups.lax_arguments)
    if not options.deterministic and options.algorithm is None:
        total = lax.psum(x, **groups.lax_arguments)
        return exact.divide(total, groups.own_size()).astype(x.dtype) if mean else total
    x = exact.settle(x)
    if len(groups.sizes) > 1:
        return finish(exact.sum_in_order(_gather_uneven(x, groups)))
    if options.algorithm == "one_shot" or (
        options.algorithm is None and _suits_one_shot(x, groups)
    ):
        return finish(exact.sum_in_order(gather(x, groups)))
    (ranks,) = groups.sizes
    pieces = packing.pad(x.ravel(), ranks).reshape(ranks, -1)
    sums = gather(finish(exact.sum_in_order(exchange(pieces, groups))), groups)
    return sums.ravel()[: x.size].reshape(x.shape)


def barrier(xs: Sequence[jax.Array], groups: Groups) -> list[jax.Array]:
    # XLA keeps only the order that data imposes. So each rank's vote depends on its operands, and
    # the results depend on the count of votes.
    vote = jnp.int32(1)
    for x in lax.optimization_barrier(tuple(xs)):
        if x.size:
            first = x[(0,) * x.ndim]
            vote |= (first != 0).astype(jnp.int32) << 1
    everyone = lax.psum(vote, groups.axes) > 0
    return [lax.select(everyone, x, jnp.zeros_like(x)) for x in xs]


def gather(x: jax.Array, groups: Groups) -> jax.Array:
    """Every rank's `x`, stacked in rank order."""
    return lax.all_gather(x[None], tiled=True, **groups.lax_arguments)


def exchange(pieces: jax.Array, groups: Groups) -> jax.Array:
    """Sends `pieces[r]` to rank r, and returns what each rank sent, stacked in rank order."""
    return lax.all_to_all(pieces, split_axis=0, concat_axis=0, **groups.lax_arguments)


def _gather_uneven(x: jax.Array, groups: Groups) -> jax.Array:
    """XLA gathers only within groups of one size. Short groups get -0.0, which adds nothing."""
    longest = max(groups.sizes)
    members = groups.look_up([[*g, *[-1] * (longest - len(g))] for g in groups.members])
    rows = gather(x, Groups(groups.axes, groups.size))[members]
    return jnp.where(
        jnp.expand_dims(members >= 0, range(1, rows.ndim)), rows, -np.zeros((), x.dtype)
    )


def _suits_one_shot(x: jax.Array, groups: Groups) -> bool:
    # Flattening would gather an operand that is also sharded automatically.
    mesh = jax.sharding.get_abstract_mesh()
    if not mesh.are_all_axes_manual or not isinstance(x.size, int):
        return True
    return max(groups.sizes) == 2 or x.nbytes * max(groups.sizes) <= _ONE_SHOT_BYTES
