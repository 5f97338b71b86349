"""Finds the sums that only move values, as those do that XLA makes of `x[indices]`.

Each rank puts its own values among zeros, at places that depend on which rank it is.
"""

import enum
from collections.abc import Sequence

from jaxreduce._src.passes.hlo.ir import schema
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late.dataflow import Dataflow, Value

_KEEPING_MASKS = {
    *("add", "subtract", "negate", "multiply", "select", "convert", "reduce-precision"),
    *("bitcast", "reshape", "transpose", "reverse", "slice", "concatenate", "pad", "broadcast"),
    "dynamic-update-slice",
}


class Source(enum.Flag):
    """What a value is made from. A constant has none."""

    DATA = enum.auto()
    RANK = enum.auto()  # only for indices and predicates
    MASKED = enum.auto()


class Masks(Dataflow[Source]):
    def only_moves(self, operand: Message) -> bool:
        """Whether a sum of it does."""
        return Source.MASKED in self[operand]

    def of_argument(self, number: int) -> Source:
        return Source.DATA

    def join(self, first: Source, second: Source) -> Source:
        return first | second

    def of_collective(self, collective: Message, operand: Source) -> Source:
        return Source.DATA

    def chosen_by(self, value: Value, predicate: Source) -> Value:
        return self.join_values(value, Source.MASKED) if Source.RANK in predicate else value

    def of_arithmetic(
        self, computation: Computation, instruction: Message, operands: Sequence[Source]
    ) -> Source:
        opcode, sources = instruction.opcode, Source(0)
        for operand in operands:
            sources |= operand
        if opcode == "partition-id":
            return Source.RANK
        if instruction.shape.element_type not in schema.INEXACT:
            return sources & ~Source.MASKED
        has_zeros = _has_zeros(computation, instruction, operands)
        if (has_zeros and Source.RANK in sources) or (
            Source.MASKED in sources and opcode in _KEEPING_MASKS
        ):
            return Source.MASKED
        return Source.DATA if sources else sources


def _has_zeros(computation: Computation, instruction: Message, operands: Sequence[Source]) -> bool:
    """Whether its indices or predicates say where it has a constant instead of data."""
    match instruction.opcode:
        case "select":
            return not all(operands[1:])
        case "dynamic-update-slice":
            return not operands[0]
        case "convert":
            return computation.operands(instruction)[0].shape.element_type == schema.PRED
    return False
