"""Error feedback: what a codec loses in one step is added to the next step's values."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src import compat
from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import ALL_GATHER
from jaxreduce._src.core.options import ChunkedAlgorithm, Compression, Implementation, Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import AxisName, IndexGroups, ReplicaGroups
from jaxreduce._src.lowering.partitioning import resharded, spec_of
from jaxreduce._src.numerics import codecs, rounding
from jaxreduce._src.ops.collectives import gather_scatter
from jaxreduce._src.ops.collectives.all_reduce import reduce, vary
from jaxreduce._src.ops.collectives.extrema import pmin
from jaxreduce._src.ops.quantize import straight_through

# With one outlier in each block, a steady residual comes close to its codec's tolerance.
_HEADROOM = 1.5
_NARROW = (jnp.float16, jnp.bfloat16)


class FeedbackState(NamedTuple):  # users' pickles hold the name of this module
    """The state of `error_feedback`.

    Attributes:
      residual: like the parameters, in float32, with a new first dimension for the ranks. It has
        plain arrays where they have Flax's variables or boxes.
    """

    residual: Any


def quantization_error(x: Any, compression: Compression | None) -> Any:
    """`x` less what a peer would decode if `psum` sent it with this `compression`.

    `x` is an array or a pytree of arrays. This sends nothing, and needs no mesh. A block with a
    value that is not finite gives NaN.
    """
    Options(compression=compression).check_operands("quantization_error", jax.tree.leaves(x))

    def error(leaf: jax.Array) -> jax.Array:
        if not (leaf.size and (codec := codecs.lossy(compression))):
            return jnp.zeros_like(leaf)
        flat = rounding.force_rounding(resharded(lax.stop_gradient(leaf))).ravel()
        blocks = packing.pad(flat, codec.block).reshape(-1, codec.block)
        errors = rounding.widen(blocks) - codec.round_trip(blocks)
        return _shaped_like(errors, leaf).astype(leaf.dtype)

    return jax.tree.map(lambda leaf: error(jnp.asarray(leaf)), x)


def psum_with_feedback(
    x: Any,
    residual: Any,
    axis_name: AxisName,
    *,
    compression: Compression | None,
    axis_index_groups: IndexGroups | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> tuple[Any, Any]:
    """Returns the compressed `psum` of `x + residual`, and the residual for the next call.

    The new residual holds what the sum lost in its two quantizations and its last rounding.
    Therefore the totals of many calls add up to the exact sum, less the last residuals. The values
    are encoded from float32, so `"lossless"` and None send that many bytes.

    A leaf's residual is dropped if it is larger than the error of values like `x` could be, as it
    is after a spike. It waits for a later call if the leaf is zero on all ranks. If any value of
    any total is not finite, every residual is returned unchanged.

    The ranks along the other manual axes must make the call too, to agree on whether it was
    finite. Under `check_vma=True`, only the axes along which an operand varies count.

    Args:
      x: an array or a pytree of arrays.
      residual: of the same structure and shapes, and zero at first. Each rank has its own. It keeps
        its dtype, and float32 loses least.

    The other arguments are those of `psum`.
    """
    function = "psum_with_feedback"
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over(function, axis_name, axis_index_groups)
    if (shapes := jax.tree.map(jnp.shape, x)) != (others := jax.tree.map(jnp.shape, residual)):
        raise ValueError(
            f"jaxreduce.{function}: x has the shapes {shapes}, and the residual has {others}. "
            "Start with jax.tree.map(jnp.zeros_like, x)."
        )
    leaves, tree = jax.tree.flatten(x)
    gather_scatter.validate(function, jax.tree.leaves((x, residual)), groups, options)
    if not groups.axes or not leaves:
        return x, residual
    xs, olds = (
        vary([*map(jnp.asarray, jax.tree.leaves(y))], groups, options) for y in (x, residual)
    )

    totals, residuals = _sum_with_feedback(xs, olds, groups, options)
    return jax.tree.unflatten(tree, totals), jax.tree.unflatten(tree, residuals)


def _sum_with_feedback(
    xs: Arrays, olds: Arrays, groups: ReplicaGroups, options: Options
) -> tuple[Arrays, Arrays]:
    """A scatter and a gather, so that each rank knows what its own sum lost."""
    mesh, ranks = jax.sharding.get_abstract_mesh(), max(groups.sizes)
    codec = options.compression if ranks > 1 else None  # one rank sends nothing
    lossy = codecs.lossy(codec)
    # However XLA shards a chunk along the other axes, the shards begin where blocks do.
    shards = math.prod(size for axis, size in mesh.shape.items() if axis not in mesh.manual_axes)

    def in_chunks(leaf: jax.Array) -> jax.Array:
        flat = rounding.widen(resharded(leaf)).ravel()
        padded = packing.pad(flat, ranks * shards * codecs.block_size(codec))
        return padded.reshape(ranks, padded.size // ranks)

    to: gather_scatter.To = "invarying" if groups.typed_axes() and not groups.indices else "varying"
    values, carried = [*map(in_chunks, xs)], [*map(in_chunks, olds)]
    tolerances = [_tolerance(x.dtype, lossy) if ranks > 1 else 0 for x in xs]
    fits, is_idle = _judge_residuals(values, carried, tolerances, groups, options)
    carried = [jnp.where(fit, chunks, 0) for fit, chunks in zip(fits, carried, strict=True)]
    sent = [*map(jnp.add, values, carried)]
    # Out of rank order, a scatter between hosts would quantize each host's sum instead.
    in_order = dataclasses.replace(options, deterministic=True) if lossy else options
    sums = gather_scatter.scatter(sent, groups, in_order, "varying")
    bounded = list(sums)
    if lossy and (halves := [i for i, x in enumerate(xs) if x.dtype == jnp.float16 and x.size]):
        errors = [_worst_error(sent[i], carried[i], lossy) for i in halves]
        slacks = reduce(errors, groups, options.exact().lenient(), mean=False)
        for i, slack in zip(halves, slacks, strict=True):
            bounded[i] = _in_range_of_float16(sums[i], slack)
    gathered = gather_scatter.gather(bounded, groups, options.compressing(ALL_GATHER, codec), to)
    totals = [
        rounding.force_rounding(saturated(y, x.dtype) if lossy else y.astype(x.dtype))
        for x, y in zip(xs, gathered, strict=True)
    ]
    is_finite = _are_finite(totals, groups, options)

    def renewed(
        chunks: jax.Array, own_sum: jax.Array, total: jax.Array, old: jax.Array, idle: jax.Array
    ) -> jax.Array:
        rank = groups.own_rank()
        lost_in_sum = lax.stop_gradient(own_sum - rounding.widen(total[rank]))
        lost = quantization_error(chunks, codec).at[rank].add(lost_in_sum)
        return jnp.where(is_finite & ~idle, _shaped_like(saturated(lost, old.dtype), old), old)

    return [*map(_shaped_like, totals, xs)], [*map(renewed, sent, sums, totals, olds, is_idle)]


def _tolerance(dtype: Any, codec: codecs.Codec | None) -> float:
    """The largest residual that a sum leaves, relative to its values, in the L2 norm."""
    of_rounding = float(jnp.finfo(dtype).eps) if dtype in _NARROW else 0
    return _HEADROOM * (of_rounding + (codec.tolerance if codec else 0))


def _judge_residuals(
    values: Arrays,
    residuals: Arrays,
    tolerances: list[float],
    groups: ReplicaGroups,
    options: Options,
) -> tuple[list[Any], list[Any]]:
    """For each leaf: whether its residuals fit its values, and whether those are all zero.

    What a spike has left would swamp the next values, however the spike itself was clipped. The
    ranks decide together, because one with small values can hold the error of a large sum.
    """
    fits, is_idle = [jnp.bool_(True)] * len(values), [jnp.bool_(False)] * len(values)
    if not (judged := [i for i, x in enumerate(values) if x.size and tolerances[i]]):
        return fits, is_idle
    rank = groups.own_rank()

    def norms(x: jax.Array, residual: jax.Array) -> jax.Array:
        by_chunk = _norm(residual)
        return jnp.stack([_norm(_norm(x)), _norm(by_chunk.at[rank].set(0)), by_chunk[rank]])

    own = [norms(*lax.stop_gradient((values[i], residuals[i]))) for i in judged]
    everyones = gather_scatter.gather(own, groups, options.exact().lenient(), "varying")
    for i, (of_values, of_other_chunks, of_own_chunk) in zip(
        judged, map(jnp.transpose, everyones), strict=True
    ):
        # The ranks' errors are independent. A rank's own chunk also has that of the sum.
        fits[i] = (_norm(of_other_chunks) <= tolerances[i] * _norm(of_values)) & (
            _norm(of_own_chunk) <= tolerances[i] * of_values.sum()
        )
        is_idle[i] = of_values.sum() == 0
    return fits, is_idle


def _norm(x: jax.Array) -> jax.Array:
    """The L2 norm along the last dimension. No square overflows, and none that matters is lost."""
    peak = abs(x).max(-1, initial=float(jnp.finfo(jnp.float32).tiny))
    return peak * jnp.linalg.norm(x / peak[..., None], axis=-1)


def _worst_error(sent: jax.Array, carried: jax.Array, codec: codecs.Codec) -> jax.Array:
    """How far what a peer decodes can be from this rank's own value."""
    sent, carried = lax.stop_gradient((sent, carried))
    _, steps = codec.levels_and_step(codec.quantize(sent.reshape(-1, codec.block)))
    return jnp.nanmax(abs(steps)) * codec.worst_error + abs(carried).max()


def _in_range_of_float16(total: jax.Array, slack: jax.Array) -> jax.Array:
    """As in `psum`: a sum is infinite, unless quantization can explain its excess."""
    value, largest = lax.stop_gradient(total), float(jnp.finfo(jnp.float16).max)
    overflows = abs(value) - largest > slack
    bounded = jnp.where(overflows, value * jnp.inf, jnp.clip(value, -largest, largest))
    return straight_through.like(bounded, total)


def _are_finite(totals: Arrays, groups: ReplicaGroups, options: Options) -> jax.Array:
    """Leaves that are sharded along other axes differ there, and the replicated ones must not."""
    is_finite = jnp.stack([jnp.isfinite(total).all() for total in totals]).all()
    mesh, varying = jax.sharding.get_abstract_mesh(), jax.typeof(is_finite).mat.varying
    others = tuple(
        axis
        for axis in mesh.manual_axes
        if axis not in groups.axes and (axis in varying or not compat.checks_vma())
    )
    implementation = options.lenient().implementation
    return pmin(is_finite.astype(jnp.int32), others, implementation=implementation) > 0


def _shaped_like(padded: jax.Array, like: jax.Array) -> jax.Array:
    return resharded(padded.ravel()[: like.size].reshape(like.shape), *spec_of(like))


def saturated(x: jax.Array, dtype: Any) -> jax.Array:
    """Rounds to `dtype`, and keeps a finite value finite."""
    if dtype in _NARROW:
        largest = float(jnp.finfo(dtype).max)
        x = straight_through.like(jnp.where(jnp.isfinite(x), jnp.clip(x, -largest, largest), x), x)
    return x.astype(dtype)
