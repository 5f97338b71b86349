"""Plans and emits the exchanges whose rows are found through tables on the device."""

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
from jaxreduce._src.planning import plans, wire_formats
from jaxreduce._src.planning.plans import Launch, Plan
from jaxreduce._src.planning.selection import Fallback, Native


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
    obstacles = [obstacle, *map(requests.check_shape, xs)]
    if groups.sizes == {1}:
        return Plan([Launch(requests.ONE_RANK, options, codec=options.compression)])
    selected = next(filter(None, obstacles), None) or requests.for_fused_kernel(
        context, groups, options
    )
    codec, reason = wire_formats.choose(RAGGED_ALL_TO_ALL, selected, xs[0].dtype, options)
    algorithm, sent = None, None
    if isinstance(selected, Native):
        algorithm = "two_shot" if codec else requests.bulk_algorithm(context.devices, selected)
    if rows_sent is not None and isinstance(xs[0].size, int):
        width = xs[0].size // xs[0].shape[0]
        row = jax.ShapeDtypeStruct((width + -width % codecs.block_size(codec),), xs[0].dtype)
        sent = round(rows_sent * plans.encoded_bytes([row], codec))
    return Plan([Launch(selected, options, (0,), algorithm, codec, sent, reason)])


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
    like, selected, codec = values[0], launch.selection, launch.codec
    assert isinstance(selected, Native)
    matrices = [native.in_whole_bytes(x).reshape(len(x), -1) for x in values]
    width, dtype = matrices[0].shape[1], matrices[0].dtype
    vector = custom_calls.vector_length(selected, dtype) if in_vectors else 1
    multiple = math.lcm(codecs.block_size(codec), vector)
    operands = [*(packing.pad(x, multiple) for x in matrices), *tables]
    result = jax.ShapeDtypeStruct((rows, operands[0].shape[1]), dtype)
    attributes |= custom_calls.exchange_attributes(selected, [result], codec)
    call = custom_calls.describe(name, selected, operands, [result], context.origin, **attributes)
    (y,) = call.emit(*operands, input_output_aliases={1: 0} if len(values) > 1 else {})
    return y[:, :width].reshape(rows, *like.shape[1:]).astype(like.dtype)
