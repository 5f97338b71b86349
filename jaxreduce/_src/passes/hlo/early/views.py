"""Follows the ranks' parts of an array through reshapes and transposes.

The parts take turns in the array's row-major order, each with `run` values.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.schema import Message

OPCODES = ("reshape", "transpose", "convert")  # a cast commutes with the other two

Lengths = tuple[int, ...]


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
