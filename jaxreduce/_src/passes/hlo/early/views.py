"""Follows the ranks' parts of an array through reshapes and transposes.

The parts take turns in the array's row-major order, each with `run` values.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message

OPCODES = ("reshape", "transpose", "convert")  # a cast commutes with the other two

Lengths = tuple[int, ...]


class Builder:
    """Makes row-major instructions, and keeps them in order."""

    def __init__(self, computation: Computation, metadata: Message) -> None:
        self.computation, self._metadata = computation, metadata
        self.made: list[Message] = []

    def make(self, opcode: str, shape: Message, *operands: Message, **fields: Any) -> Message:
        ids = [x.id for x in operands]
        made = self.computation.make(
            opcode, shape, operand_ids=ids, metadata=self._metadata, **fields
        )
        self.made.append(made)
        return made

    def cast(self, x: Message, element_type: int) -> Message:
        if x.shape.element_type == element_type:
            return x
        return self.make("convert", shapes.row_major(element_type, x.shape.dimensions), x)

    def reshape(self, x: Message, lengths: Sequence[int]) -> Message:
        if [*x.shape.dimensions] == [*lengths]:
            return x
        return self.make("reshape", shapes.row_major(x.shape.element_type, lengths), x)

    def transpose(self, x: Message, order: Sequence[int]) -> Message:
        shape = shapes.row_major(x.shape.element_type, [x.shape.dimensions[d] for d in order])
        return self.make("transpose", shape, x, dimensions=order)

    def slice(self, x: Message, spans: Sequence[range]) -> Message:
        shape = shapes.row_major(x.shape.element_type, [*map(len, spans)])
        fields = [{"start": span.start, "limit": span.stop, "stride": span.step} for span in spans]
        return self.make("slice", shape, x, slice_dimensions=fields)

    def constant(self, value: np.ndarray | np.generic) -> Message:
        """Of int32 or float32."""
        element_type, field = (
            (schema.S32, "s32s") if value.dtype == np.int32 else (schema.F32, "f32s")
        )
        shape = shapes.row_major(element_type, value.shape)
        literal = schema.Literal(shape=shape, **{field: value.ravel().tolist()})
        return self.make("constant", shape, literal=literal.SerializeToString())

    def sum_of_parts(self, x: Message) -> Message:
        """Over the first dimension of a float32 array."""
        zero, thread = self.constant(np.float32(0)), self.computation.proto.execution_thread
        adder = self.computation.module.new_computation([zero.shape] * 2, zero.shape, thread)
        ids = [parameter.id for parameter in adder.instructions]
        adder.complete([adder.make("add", zero.shape, operand_ids=ids)])
        shape, called = shapes.row_major(schema.F32, x.shape.dimensions[1:]), [adder.proto.id]
        return self.make("reduce", shape, x, zero, dimensions=[0], called_computation_ids=called)

    def stack(self, matrices: Sequence[Message]) -> Message:
        first, rows = matrices[0].shape, sum(x.shape.dimensions[0] for x in matrices)
        shape = shapes.row_major(first.element_type, (rows, first.dimensions[1]))
        return (
            self.make("concatenate", shape, *matrices, dimensions=[0])
            if matrices[1:]
            else matrices[0]
        )

    def unstack(self, matrix: Message, counts: Sequence[int]) -> Iterator[Message]:
        columns = range(matrix.shape.dimensions[1])
        for start, limit in itertools.pairwise(itertools.accumulate(counts, initial=0)):
            yield self.slice(matrix, [range(start, limit), columns]) if counts[1:] else matrix


class Step(NamedTuple):
    source: Lengths
    target: Lengths
    permutation: Sequence[int] = ()  # a reshape has none


@dataclasses.dataclass(frozen=True)
class View:
    steps: tuple[Step, ...] = ()

    @classmethod
    def along(cls, path: Sequence[Message]) -> "View":
        """From the first instruction to the last. Each is the operand of the next."""
        lengths = [tuple(x.shape.dimensions) for x in path]
        permutations = (tuple(x.dimensions) * (x.opcode == "transpose") for x in path[1:])
        return cls(tuple(map(Step, lengths, lengths[1:], permutations)))

    def then_transposed(self, matrix: Message) -> "View":
        lengths = tuple(matrix.shape.dimensions)
        return View((*self.steps, Step(lengths, lengths[::-1], (1, 0))))

    @property
    def inverse(self) -> "View":
        steps = (Step(to, of, np.argsort(order).tolist()) for of, to, order in self.steps[::-1])
        return View(tuple(steps))

    def of_a_part(self, run: int, ranks: int) -> tuple["View", int] | None:
        """The same for one rank's part, and the run at its end. None if a part is no array."""
        steps = []
        for source, target, permutation in self.steps:
            if (d := _divided_dimension(source, run, ranks)) is None:
                return None
            if permutation:
                rows = run // math.prod(source[d + 1 :])
                run = rows * math.prod(target[permutation.index(d) + 1 :])
            if (e := _divided_dimension(target, run, ranks)) is None:
                return None
            steps.append(Step(divided(source, d, ranks), divided(target, e, ranks), permutation))
        return View(tuple(steps)), run

    def apply(self, builder: Builder, x: Message) -> Message:
        for _, target, permutation in self.steps:
            x = builder.transpose(x, permutation) if permutation else builder.reshape(x, target)
        return x


def run_along(whole: Message, dimension: int, ranks: int) -> int:
    """Of an array that the ranks divide along that dimension."""
    return math.prod(whole.shape.dimensions[dimension:]) // ranks


def part_of_matrix(matrix: Lengths, run: int, ranks: int) -> Lengths:
    return divided(matrix, int(run < matrix[1]), ranks)


def divided(lengths: Lengths, dimension: int, ranks: int) -> Lengths:
    return (*lengths[:dimension], lengths[dimension] // ranks, *lengths[dimension + 1 :])


def _divided_dimension(lengths: Lengths, run: int, ranks: int) -> int | None:
    for d in range(len(lengths)):
        if run % math.prod(lengths[d + 1 :]) == 0 and math.prod(lengths[d:]) % (run * ranks) == 0:
            return d
    return None
