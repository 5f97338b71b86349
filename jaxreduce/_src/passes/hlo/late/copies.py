"""Recognizes the kernels of XLA's that only copy a slice out of an array or into one.

They may cast between float32, in the array, and another type.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxreduce._src.passes.hlo.ir import indices, schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.ir.uses import Uses


class Slice(NamedTuple):
    """As in cpp/gpu/fused/sliced.h. The array and the counter are given as operand numbers."""

    array: int
    run: int
    slices: int = 1
    counter: int | None = None
    first: int = 0
    step: int = 0


def read_by(body: Computation) -> Slice | None:
    """What a fusion's result is a copy of."""
    path = Uses(body).path_to(body.root, ("bitcast", "convert", "dynamic-slice"))
    if not _only_moves(path, wide=path[0], narrow=path[-1]):
        return None
    match [x for x in path if x.opcode == "dynamic-slice"]:
        case [] if path[0].shape.element_type != path[-1].shape.element_type:
            return Slice(path[0].parameter_number, shapes.size(body.root.shape))
        case [cut]:
            whole, *starts = body.operands(cut)
            return _slice(body, path[0], whole.shape, cut.shape, starts)
    return None


def written_by(body: Computation) -> tuple[Slice, int] | None:
    """The part of a float32 array that a fusion updates, and the operand that it casts for that."""
    uses = Uses(body)
    update = uses.path_to(body.root, ("bitcast",))[0]
    if update.opcode != "dynamic-update-slice" or not shapes.is_row_major(update.shape):
        return None
    whole, values, *starts = body.operands(update)
    target, source = uses.path_to(whole, ("bitcast",)), uses.path_to(values, ("bitcast", "convert"))
    if not (
        _only_moves(target, whole, whole) and _only_moves(source, wide=values, narrow=source[0])
    ):
        return None
    found = _slice(body, target[0], whole.shape, values.shape, starts)
    casts = values.shape.element_type != source[0].shape.element_type
    return (found, source[0].parameter_number) if found and casts else None


def _only_moves(path: Sequence[Message], wide: Message, narrow: Message) -> bool:
    """Whether it keeps a parameter's values in their order in memory, with at most one cast."""
    casts = wide.shape.element_type != narrow.shape.element_type
    return (
        path[0].opcode == "parameter"
        and not any(shapes.why_not_plain(x.shape) for x in path)
        and sum(x.opcode == "convert" for x in path) == casts
        and (not casts or wide.shape.element_type == schema.F32)
        and all(
            x.shape.element_type == y.shape.element_type
            if y.opcode == "bitcast"
            else shapes.is_row_major(x.shape) and shapes.is_row_major(y.shape)
            for x, y in itertools.pairwise(path)
        )
    )


def _slice(
    body: Computation, array: Message, whole: Message, part: Message, starts: Sequence[Message]
) -> Slice | None:
    cut = [d for d, length in enumerate(whole.dimensions) if part.dimensions[d] != length]
    if (
        len(cut) != 1
        or part.dimensions[cut[0]] != 1
        or not all(map(shapes.is_row_major, (whole, part)))
    ):
        return None
    count, *inner = whole.dimensions[cut[0] :]
    index = indices.of_a_parameter(body, starts[cut[0]])
    return Slice(array.parameter_number, math.prod(inner), count, *index) if index else None
