"""Plans and emits the exchanges whose rows are found through tables on the device."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import RAGGED_ALL_TO_ALL
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import custom_calls, native, requests
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning import traffic, wire_formats
from jaxreduce._src.planning.plans import ONE_RANK, Fallback, Launch, Plan


def plan(
    context: LoweringContext,
    xs: Sequence[Any],
    groups: ReplicaGroups,
    options: Options,
    *,
    rows_sent: float | None,
    obstacle: Fallback | None = None,
) -> Plan:
    """`xs[0]` holds the rows. `rows_sent` is about how many of them a rank sends to its peers."""
    if groups.sizes == {1}:
        return Plan([Launch(ONE_RANK, options, codec=options.compression)])
    if obstacle := next(filter(None, [obstacle, *map(requests.check_shape, xs)]), None):
        launch = Launch(obstacle, options)
    else:
        launch = requests.for_collective(
            context, RAGGED_ALL_TO_ALL, groups, options, xs[:1], "bulk"
        )
    if isinstance(launch.selection, Fallback):
        codec, reason = wire_formats.for_xla(RAGGED_ALL_TO_ALL, options)
        launch = dataclasses.replace(launch, codec=codec, codec_reason=reason)
    sent = None
    if rows_sent is not None and isinstance(xs[0].size, int):
        width = xs[0].size // xs[0].shape[0]
        padded = packing.round_up(width, codecs.block_size(launch.codec))
        row = jax.ShapeDtypeStruct((padded,), xs[0].dtype)
        sent = round(rows_sent * traffic.encoded_bytes([row], launch.codec))
    return Plan([dataclasses.replace(launch, bytes_sent=sent)])


def emit(
    name: str,
    context: LoweringContext,
    launch: Launch,
    values: Sequence[jax.Array],
    tables: Sequence[jax.Array],
    *,
    rows: int,
    in_vectors: bool,
    **attributes: Any,
) -> jax.Array:
    """A call whose result has `rows` rows like those of `values[0]`.

    If there is a second of `values`, the result takes its place. `in_vectors` pads the rows for a
    kernel that moves only whole vectors.
    """
    like, selected, codec = values[0], launch.native, launch.codec
    matrices = [native.in_whole_bytes(x).reshape(len(x), -1) for x in values]
    width, dtype = matrices[0].shape[1], matrices[0].dtype
    vector = custom_calls.vector_length(selected, dtype) if in_vectors else 1
    multiple = math.lcm(codecs.block_size(codec), vector)
    operands = [*(packing.pad(x, multiple) for x in matrices), *tables]
    result = jax.ShapeDtypeStruct((rows, operands[0].shape[1]), dtype)
    attributes["has_nan"] = custom_calls.has_nan(dtype)
    call = custom_calls.describe_launch(
        name, launch, operands, [result], context.origin, **attributes
    )
    (y,) = call.emit(*operands, input_output_aliases={1: 0} if len(values) > 1 else {})
    return y[:, :width].reshape(rows, *like.shape[1:]).astype(like.dtype)
