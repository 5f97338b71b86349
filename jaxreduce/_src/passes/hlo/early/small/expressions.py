"""The arithmetic on a row, as a graph. Each operation is in float32, and is then rounded."""

import dataclasses
import enum
import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

REDUCTIONS = ("row_sum", "row_max")


class Place(enum.Enum):
    SUM = enum.auto()  # a rank's term before the exchange, and the total after it


class Array(NamedTuple):
    """Value [row, column] is at first + row * row_stride + column in each part of the buffer."""

    buffer: Hashable  # an instruction's id, unless the call makes it
    first: int
    row_stride: int
    has_columns: bool
    parts: int = 1  # which are added up


Memory = Array | Place


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    operation: str
    operands: Sequence["Expression"] = ()
    rounding: str = "float32"
    source: Memory | float | None = None  # of a load

    @functools.cached_property
    def has_columns(self) -> bool:
        """Or else a row has one value of it."""
        if isinstance(self.source, Array):
            return self.source.has_columns
        is_elementwise = self.operation not in REDUCTIONS
        return self.source is Place.SUM or any(
            is_elementwise and x.has_columns for x in self.operands
        )

    @functools.cached_property
    def is_constant(self) -> bool:
        if self.source is None:
            return self.operation not in REDUCTIONS and all(x.is_constant for x in self.operands)
        return isinstance(self.source, float)

    @functools.cached_property
    def depth(self) -> int:
        return max((x.depth + 1 for x in self.operands), default=0)


Stores = Sequence[tuple[Expression, Memory]]


def load(source: Memory | float) -> Expression:
    return Expression("load", source=source)


def walk(roots: Iterable[Expression]) -> Iterator[Expression]:
    """Each of them and all that they need, once."""
    found = [*dict.fromkeys(roots)]
    seen = {*found}
    for x in found:
        yield x
        found += [y for y in dict.fromkeys(x.operands) if y not in seen]
        seen.update(x.operands)
