"""The collectives in plain JAX, for whatever the native kernels do not cover."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.options import Algorithm, Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.numerics import codecs, rounding
from jaxreduce._src.numerics.codecs import Codec

_ONE_SHOT_BYTES = 1 << 20  # of all ranks' inputs together, which one-shot holds at once


def all_reduce(xs: Arrays, groups: ReplicaGroups, options: Options, *, mean: bool) -> Arrays:
    divisor = groups.own_size() if mean else 1
    if codec := codecs.lossy(options.compression):
        return packing.map_packed(
            lambda flat: _compressed_all_reduce(flat, groups, codec, divisor),
            xs,
            alignment=codec.block,
        )

    def reduce(x: jax.Array) -> jax.Array:
        if _needs_order(x, options):
            return _ordered_all_reduce(rounding.force_rounding(x), groups, options, divisor)
        could_overflow = mean and x.dtype == jnp.float16  # on the way to a mean that doesn't
        total = lax.psum(rounding.widen(x) if could_overflow else x, **groups.lax_arguments)
        return rounding.divide(total, divisor).astype(x.dtype) if mean else total

    return [reduce(x) for x in xs]


def reduce_scatter(xs: Arrays, groups: ReplicaGroups, options: Options) -> Arrays:
    """From `[ranks, ...]` to `[...]`."""

    def compressed(codec: Codec, chunks: jax.Array) -> jax.Array:
        packed = all_to_all(encode(chunks, codec), groups)
        total = codec.sum_in_order(packed, chunks.dtype, 1)
        return rounding.force_rounding(total.ravel().astype(chunks.dtype))

    def reduce(x: jax.Array) -> jax.Array:
        if _needs_order(x, options):
            return _sum(all_to_all(rounding.force_rounding(x), groups), 1)
        return lax.psum_scatter(x, tiled=True, **groups.lax_arguments)[0]

    if codec := codecs.lossy(options.compression):
        return packing.map_packed(
            functools.partial(compressed, codec), xs, rank_dimensions=1, alignment=codec.block
        )
    return [reduce(x) for x in xs]


def all_gather(xs: Arrays, groups: ReplicaGroups, options: Options) -> Arrays:
    """From `[...]` to `[ranks, ...]`."""

    def compressed(codec: Codec, flat: jax.Array) -> jax.Array:
        rows = codec.decode(gather(encode(flat, codec), groups), flat.dtype)
        return rounding.force_rounding(rows.reshape(len(rows), -1).astype(flat.dtype))

    if codec := codecs.lossy(options.forward_compression):
        return packing.map_packed(functools.partial(compressed, codec), xs, alignment=codec.block)
    return [gather(x, groups) for x in xs]


def extremum(xs: Arrays, groups: ReplicaGroups, options: Options, *, largest: bool) -> Arrays:
    in_lax: Any = functools.partial(lax.pmax if largest else lax.pmin, **groups.lax_arguments)

    def of_floats(x: jax.Array) -> jax.Array:
        """Compares integers, because XLA's collectives can lose a NaN or the sign of a zero."""
        if x.dtype.itemsize == 1:  # each of these formats has its own NaN
            return of_floats(x.astype(jnp.float32)).astype(x.dtype)
        integer = np.iinfo(f"int{8 * x.dtype.itemsize}")

        def fold(bits: jax.Array) -> jax.Array:
            return jnp.where(bits < 0, bits ^ integer.max, bits)

        keys = fold(lax.bitcast_convert_type(x, integer.dtype))
        keys = jnp.where(jnp.isnan(x), integer.max if largest else integer.min, keys)
        winners = in_lax(keys.astype(np.promote_types(integer.dtype, np.int32)))
        return lax.bitcast_convert_type(fold(winners.astype(integer.dtype)), x.dtype)

    if options.obstacle:  # other ranks may be in a call of lax's own
        return [in_lax(x) for x in xs]
    return [of_floats(x) if jnp.issubdtype(x.dtype, jnp.floating) else in_lax(x) for x in xs]


def barrier(xs: Arrays, groups: ReplicaGroups) -> Arrays:
    # XLA keeps only the order that data imposes. So each rank's vote depends on its operands, and
    # the results depend on the count of votes.
    vote = jnp.int32(1)
    for x in lax.optimization_barrier(tuple(xs)):
        if x.size:
            first = x[(0,) * x.ndim]
            vote |= first.astype(bool).astype(jnp.int32) << 1
    everyone = lax.psum(vote, groups.axes) > 0
    return [lax.select(everyone, x, jnp.zeros_like(x)) for x in xs]


def _needs_order(x: Any, options: Options) -> bool:
    """Whether to spell out the algorithm. Sums of integers are the same in any order."""
    return options.requirements.ordered and jnp.issubdtype(x.dtype, jnp.inexact)


def _ordered_all_reduce(
    x: jax.Array, groups: ReplicaGroups, options: Options, divisor: int | jax.Array
) -> jax.Array:
    if len(groups.sizes) > 1:  # -0.0 adds nothing, and a narrow type may not have it
        wide = rounding.widen(x) if x.dtype.itemsize == 1 else x
        return _sum(_gather_uneven(wide, groups, -np.zeros((), wide.dtype)), divisor).astype(
            x.dtype
        )
    (ranks,) = groups.sizes
    # Two-shot flattens, which would gather an operand that is also sharded automatically.
    whole = jax.sharding.get_abstract_mesh().are_all_axes_manual
    if (options.algorithm or _default_algorithm(x, ranks, whole)) == "one_shot":
        return _sum(gather(x, groups), divisor)
    chunks = packing.pad(x.ravel(), ranks).reshape(ranks, -1)
    sums = gather(_sum(all_to_all(chunks, groups), divisor), groups)
    return sums.ravel()[: x.size].reshape(x.shape)


def _compressed_all_reduce(
    flat: jax.Array, groups: ReplicaGroups, codec: Codec, divisor: int | jax.Array
) -> jax.Array:
    def reduce(packed: jax.Array) -> jax.Array:
        return codec.encode(codec.sum_in_order(packed, flat.dtype, divisor))

    if len(groups.sizes) > 1:  # zero bytes add nothing
        packed = reduce(_gather_uneven(encode(flat, codec), groups, np.uint8(0)))
    else:
        (ranks,) = groups.sizes
        chunks = packing.pad(flat, ranks * codec.block).reshape(ranks, -1)
        packed = gather(reduce(all_to_all(encode(chunks, codec), groups)), groups)
    return rounding.force_rounding(codec.decode(packed, flat.dtype).ravel().astype(flat.dtype))


def encode(x: jax.Array, codec: Codec) -> jax.Array:
    return codec.encode(rounding.force_rounding(x).reshape(*x.shape[:-1], -1, codec.block))


def _sum(rows: jax.Array, divisor: int | jax.Array) -> jax.Array:
    return rounding.force_rounding(
        rounding.divide(rounding.sum_in_order(rows), divisor).astype(rows.dtype)
    )


def gather(x: jax.Array, groups: ReplicaGroups) -> jax.Array:
    """Every rank's `x`, stacked in rank order."""
    if not _mixes_vmap_and_mesh(groups):
        return lax.all_gather(x[None], tiled=True, **groups.lax_arguments)
    rows = x[None]
    for axis in reversed(groups.axes):
        rows = lax.all_gather(rows, axis, tiled=True)
    return rows


def all_to_all(chunks: jax.Array, groups: ReplicaGroups) -> jax.Array:
    """Sends `chunks[r]` to rank r, and returns what each rank sent, stacked in rank order."""
    if _mixes_vmap_and_mesh(groups):
        return gather(chunks, groups)[:, lax.axis_index(groups.axes)]
    return lax.all_to_all(chunks, split_axis=0, concat_axis=0, **groups.lax_arguments)


def _mixes_vmap_and_mesh(groups: ReplicaGroups) -> bool:
    """JAX moves data along only one of the two kinds of axis at a time."""
    manual = jax.sharding.get_abstract_mesh().manual_axes
    return groups.indices is None and len(groups.axes) > 1 and not set(groups.axes) <= set(manual)


def _gather_uneven(x: jax.Array, groups: ReplicaGroups, filler: ArrayLike) -> jax.Array:
    """XLA gathers only within groups of one size. So gather all, and fill up the short groups."""
    longest = max(groups.sizes)
    members = groups.look_up([[*g, *[-1] * (longest - len(g))] for g in groups.members])
    rows = gather(x, ReplicaGroups(groups.axes, groups.size))[members]
    return jnp.where(jnp.expand_dims(members >= 0, range(1, rows.ndim)), rows, filler)


def algorithm(
    spec: CollectiveSpec, x: Any, groups: ReplicaGroups, options: Options, *, whole: bool
) -> str | None:
    """The algorithm that is spelled out for an operand. None if it gets one of `lax`'s calls.

    `whole` says that the operand is not also sharded along automatic axes.
    """
    codec = codecs.lossy(options.compression)
    if not spec.is_sum or not (codec or _needs_order(x, options)):
        return None
    if len(groups.sizes) > 1:
        return "one_shot"
    if codec or "one_shot" not in spec.algorithms:
        return "two_shot"
    if options.algorithm in ("direct", "pairwise"):  # they have the chunks of two-shot
        return "two_shot"
    return options.algorithm or _default_algorithm(x, max(groups.sizes), whole)


def _default_algorithm(x: Any, ranks: int, whole: bool) -> Algorithm:
    is_small = packing.nbytes([x]) * ranks <= _ONE_SHOT_BYTES
    return "one_shot" if ranks == 2 or is_small or not whole else "two_shot"
