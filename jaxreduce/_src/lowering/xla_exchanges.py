"""The exchanges in plain JAX, for whatever the native kernels do not cover."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core import packing
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import wrong_indices, xla_fallback
from jaxreduce._src.numerics import codecs, rounding

# In the order of `_faults`, about the sender and the receiver.
_FAULTS = (
    "{} gave ragged_all_to_all a negative size, or a slice that does not lie within the operand "
    "and the output",
    "{} gave ragged_all_to_all send_sizes that differ from the recv_sizes of {}",
    "{} sent {} a slice of ragged_all_to_all that overlaps another one there",
)


def all_to_all(xs: Arrays, groups: ReplicaGroups, options: Options) -> Arrays:
    """From `[ranks, ...]` to `[ranks, ...]`."""
    return [encoded(lambda y: xla_fallback.all_to_all(y, groups), x, options) for x in xs]


def permute(
    xs: Arrays, groups: ReplicaGroups, options: Options, *, sources: Sequence[int]
) -> Arrays:
    # lax takes the axes only in the mesh's order, so the ranks are numbered in that order too.
    in_mesh = [axis for axis in jax.sharding.get_abstract_mesh().axis_names if axis in groups.axes]
    if len(groups.axes) > max(len(in_mesh), 1):
        raise ValueError(f"jaxreduce.ppermute takes an axis of vmap only alone, got {groups.axes}.")
    axes = tuple(in_mesh) or groups.axes
    grid = np.arange(groups.size).reshape([lax.axis_size(axis) for axis in axes])
    index = grid.transpose([*map(axes.index, groups.axes)]).ravel().tolist()
    pairs = [(index[source], index[target]) for target, source in enumerate(sources) if source >= 0]

    def move(x: jax.Array) -> jax.Array:
        return with_zero_bytes(lambda y: lax.ppermute(y, axes, pairs), x)

    return [encoded(move, x[None], options)[0] for x in xs]


def with_zero_bytes(move: Callable[[jax.Array], jax.Array], x: jax.Array) -> jax.Array:
    """Calls `move`, which fills in zeros. JAX would make them NaN in a type that has no zero."""
    if x.dtype != jnp.float8_e8m0fnu:
        return move(x)
    return move(x.view(jnp.uint8)).view(x.dtype)


def encoded(move: Callable[[jax.Array], jax.Array], x: jax.Array, options: Options) -> jax.Array:
    """Calls `move` on the rows of `x`, each encoded on its own. It may add leading dimensions."""
    if not (codec := codecs.lossy(options.compression)):
        return move(x)
    packed = move(xla_fallback.encode(packing.pad(x.reshape(len(x), -1), codec.block), codec))
    rows = codec.decode(packed, x.dtype).reshape(*packed.shape[:-2], -1)[..., : x[0].size]
    return rounding.force_rounding(rows.astype(x.dtype)).reshape(rows.shape[:-1] + x.shape[1:])


def ragged_all_to_all(
    xs: Arrays, groups: ReplicaGroups, options: Options, *, context: LoweringContext | None = None
) -> Arrays:
    """XLA has a ragged exchange only on GPUs. Elsewhere, every rank gathers all operands."""
    operand, output, *tables = xs
    on_gpu = context and context.is_for_gpus and groups.sizes != {1}
    ranks, rank = max(groups.sizes), groups.own_rank()
    # Each is indexed by the rank that has it, the rank that it is about, and the slice.
    all_tables = xla_fallback.gather(jnp.stack(tables).reshape(4, ranks, -1), groups)
    input_offsets, sizes, output_offsets, recv_sizes = all_tables.swapaxes(0, 1)
    faults = _faults(len(operand), len(output), input_offsets, sizes, output_offsets, recv_sizes)
    failed = faults.any()

    starts, lengths = output_offsets[:, rank].ravel(), sizes[:, rank].ravel()
    keys = jnp.where(lengths > 0, starts, len(output))
    order, rows = jnp.argsort(keys), jnp.arange(len(output), dtype=starts.dtype)
    slice_of = order[jnp.searchsorted(keys[order], rows, "right") - 1]  # the last to start before
    within = rows - starts[slice_of]
    is_written = jnp.expand_dims(
        (within >= 0) & (within < lengths[slice_of]), range(1, output.ndim)
    )

    def move(x: jax.Array, base: jax.Array | None = None) -> jax.Array:
        if not on_gpu:
            senders = slice_of // sizes.shape[-1]
            return xla_fallback.gather(x, groups)[
                senders, input_offsets[:, rank].ravel()[slice_of] + within
            ]
        base = jnp.zeros((len(output), *x.shape[1:]), x.dtype) if base is None else base
        safe = [jnp.where(failed, 0, table) for table in tables]
        return lax.ragged_all_to_all(x, base, *safe, **groups.lax_arguments)

    if on_gpu and not codecs.lossy(options.compression):
        result = move(operand, output)
    else:
        result = jnp.where(is_written, encoded(move, operand, options), output)
    return [wrong_indices.unless_failed(result, faults, _FAULTS, context)]


def ragged_without_rows(
    output: jax.Array, tables: Arrays, groups: ReplicaGroups, context: LoweringContext
) -> jax.Array:
    """No rank has a row to send, so each can tell alone whether its sizes are right."""
    is_ours = lax.iota(jnp.int32, max(groups.sizes)) == groups.own_rank()
    faults = is_ours & (tables[1].any() | tables[3].any())
    message = "{} gave ragged_all_to_all a size that is not 0, and an operand without rows"
    return wrong_indices.unless_failed(output, faults[None], [message], context)


def _faults(
    input_rows: int,
    output_rows: int,
    input_offsets: jax.Array,
    sizes: jax.Array,
    output_offsets: jax.Array,
    recv_sizes: jax.Array,
) -> jax.Array:
    """Booleans by the kind of fault, the sender and the receiver."""

    def fits(offsets: jax.Array, rows: int) -> jax.Array:
        return (sizes == 0) | ((sizes > 0) & (offsets >= 0) & (offsets <= rows - sizes))

    def overlaps(starts: jax.Array, lengths: jax.Array) -> jax.Array:
        keys = jnp.where(lengths > 0, starts, output_rows).ravel()
        order = jnp.argsort(keys)
        early = keys[order][1:] < (keys + lengths.ravel())[order][:-1]
        return jnp.zeros(keys.shape, bool).at[order[1:]].set(early).reshape(starts.shape)

    out_of_range = ~(fits(input_offsets, input_rows) & fits(output_offsets, output_rows))
    overlapping = jax.vmap(overlaps, 1, 1)(output_offsets, sizes)
    return jnp.stack([out_of_range, sizes != recv_sizes.swapaxes(0, 1), overlapping]).any(-1)
