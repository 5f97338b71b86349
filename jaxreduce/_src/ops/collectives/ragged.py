"""`ragged_all_to_all`."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.interpreters import ad

from jaxreduce._src.core import checkpointing, primitives
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import ChunkedAlgorithm, Compression, Implementation, Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.replica_groups import AxisName, IndexGroups, ReplicaGroups
from jaxreduce._src.lowering import row_exchanges, xla_exchanges
from jaxreduce._src.ops.collectives import exchanges, vmap_rules
from jaxreduce._src.ops.collectives.all_reduce import vary_alike
from jaxreduce._src.ops.collectives.gather_scatter import validate
from jaxreduce._src.planning.plans import Plan


def ragged_all_to_all(
    operand: jax.Array,
    output: jax.Array,
    input_offsets: jax.Array,
    send_sizes: jax.Array,
    output_offsets: jax.Array,
    recv_sizes: jax.Array,
    *,
    axis_name: AxisName,
    axis_index_groups: IndexGroups | None = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Sends slices of rows to other ranks, like `jax.lax.ragged_all_to_all`. It runs on CPUs too.

    The four tables have the same number of entries for each rank, in rank order. The call fails,
    and names a rank, if a slice is out of range, if two overlap in an output, or if two ranks
    disagree on a size. With `compression`, each row that is sent is quantized on its own.

    Args:
      operand: the rows to send, along its first dimension. It can have any dtype.
      output: what the result holds where no slice arrives.
      input_offsets: where each slice begins in `operand`.
      send_sizes: its number of rows.
      output_offsets: where it begins in the receiver's result.
      recv_sizes: the number of rows in each slice that arrives.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("ragged_all_to_all", axis_name, axis_index_groups)
    validate("ragged_all_to_all", [operand], groups, options)
    tables = input_offsets, send_sizes, output_offsets, recv_sizes
    xs = vary_alike([operand, output, *tables], groups, options)
    return ragged_p.bind(*xs, groups=groups, options=options)[0]


def _types(operand: Any, output: Any, *tables: Any, groups: ReplicaGroups, **_: Any) -> Arrays:
    if not operand.ndim or (operand.dtype, operand.ndim, operand.shape[1:]) != (
        output.dtype,
        output.ndim,
        output.shape[1:],
    ):
        raise ValueError(
            "jaxreduce.ragged_all_to_all: operand and output must differ only in their number of "
            f"rows, got {jax.typeof(operand)} and {jax.typeof(output)}."
        )
    ranks, shape = max(groups.sizes), tables[0].shape
    alike = all(x.shape == shape and jnp.issubdtype(x.dtype, jnp.integer) for x in tables)
    if not alike or len(shape) != 1 or shape[0] == 0 or shape[0] % ranks:
        raise ValueError(
            "jaxreduce.ragged_all_to_all: the offsets and sizes must be vectors of integers, all "
            f"with the same multiple of the group's size, {ranks}, for their length. "
            f"Got {', '.join(str(jax.typeof(x)) for x in tables)}."
        )
    return [output]


def _plan(
    context: LoweringContext, xs: Sequence[Any], *, groups: ReplicaGroups, options: Options
) -> Plan:
    values = [primitives.data_type(x) for x in xs[:2]]
    if 0 in (*values[0].shape, *values[1].shape):
        return Plan([])
    rows = values[0].shape[0]
    sent = rows * (1 - 1 / max(groups.sizes)) if isinstance(rows, int) else None
    return row_exchanges.plan(context, values, groups, options, rows_sent=sent)


def _lower(
    context: LoweringContext, plan: Plan, xs: Arrays, *, groups: ReplicaGroups, options: Options
) -> Arrays:
    tables = _as_indices(xs[2:])
    if not plan.launches:
        return [
            xs[1]
            if len(xs[0])
            else xla_exchanges.ragged_without_rows(xs[1], tables, groups, context)
        ]

    def move(values: Arrays) -> Arrays:
        if plan.fused_kernel:
            call = "ragged_all_to_all", context, plan.launches[0]
            y = row_exchanges.emit(*call, values, tables, rows=len(values[1]), in_vectors=False)
        else:
            (y,) = xla_exchanges.ragged_all_to_all(
                [*values, *tables], groups, options, context=context
            )
        return [y, y]

    return primitives.on_key_data(move, xs[:2])[:1]


def _as_indices(tables: Arrays) -> Arrays:
    dtype = jnp.int64 if any(x.dtype.itemsize > 4 for x in tables) else jnp.int32
    return [x.astype(dtype) for x in tables]


def _jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Arrays, Arrays]:
    values = [ad.instantiate_zeros(tangent) for tangent in tangents[:2]]
    return ragged_p.bind(*primals, **params), ragged_p.bind(*values, *primals[2:], **params)


def _transpose(
    cts: Sequence[Any],
    operand: Any,
    output: Any,
    *tables: jax.Array,
    groups: ReplicaGroups,
    options: Options,
) -> list[Any]:
    ct, gradients = ad.instantiate_zeros(cts[0]), [None, None]
    exact = options.exact()
    zeros = ad.zeros_like_aval(
        operand.aval if ad.is_undefined_primal(operand) else jax.typeof(operand)
    )
    if ad.is_undefined_primal(operand):
        input_offsets, send_sizes, output_offsets, recv_sizes = tables
        by_rank = [x.reshape(max(groups.sizes), -1) for x in (output_offsets, input_offsets)]
        arrived_at, came_from = (x.ravel() for x in exchanges.exchange(by_rank, groups, exact))
        back = arrived_at, recv_sizes, came_from, send_sizes
        (gradients[0],) = ragged_p.bind(
            ct, zeros, *back, groups=groups, options=options.transposed()
        )
    if ad.is_undefined_primal(output):  # the rows that were overwritten get zeros
        (gradients[1],) = ragged_p.bind(zeros, ct, *tables, groups=groups, options=exact)
    return [*gradients, *[None] * len(tables)]


def _batch(
    axis: Any, xs: Arrays, dims: Dims, *, groups: ReplicaGroups, options: Options
) -> tuple[Arrays, Dims]:
    if axis.name not in groups.axes:
        return vmap_rules.in_turn(
            axis, functools.partial(ragged_p.bind, groups=groups, options=options), xs, dims
        )

    def fallback(ys: Arrays) -> Arrays:
        return xla_exchanges.ragged_all_to_all([*ys[:2], *_as_indices(ys[2:])], groups, options)

    return vmap_rules.over_vmap_axis(axis, xs, dims, options, fallback), [0]


ragged_p = primitives.define_fused(
    "ragged_all_to_all",
    typed_as=_types,
    batch=_batch,
    plan=_plan,
    lower=_lower,
    jvp=_jvp,
    transpose=_transpose,
)
checkpointing.follow_policies(
    ragged_p, in_lax=lambda *xs, groups, **_: [lax.ragged_all_to_all(*xs, **groups.lax_arguments)]
)
