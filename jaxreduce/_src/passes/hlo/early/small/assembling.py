"""Turns expressions over rows into the instructions of cpp/gpu/fused/row_program.h."""

import collections
import dataclasses
import enum
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxreduce._src.core.constants import (
    MAX_ROW_ARRAYS,
    MAX_ROW_INSTRUCTIONS,
    ROW_OPERATIONS,
    ROW_SLOTS,
)

ROW_TYPES = ("float32", "float16", "bfloat16")
_COMMUTATIVE = {"add", "multiply", "maximum", "minimum", "equal", "not_equal"}


class Place(enum.IntEnum):
    NONE, CONSTANT, SLOT, ARRAY, SUM = range(5)


class Array(NamedTuple):
    """Value [row, column] is at first + row * row_stride + column in each part of the buffer."""

    buffer: Hashable
    first: int
    row_stride: int
    has_columns: bool
    parts: int = 1  # which are added up


Memory = Array | Place  # the place is that of the sum


@dataclasses.dataclass(frozen=True, eq=False)
class Expression:
    operation: str
    operands: Sequence["Expression"] = ()
    rounding: str = "float32"
    source: Memory | float | None = None  # of a load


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


def fits(*steps: Stores) -> bool:
    """Whether one program has room for them, one after the other."""
    assembler = Assembler()
    for stores in steps:
        assembler.add(stores)
    return (
        len(assembler.code) <= MAX_ROW_INSTRUCTIONS
        and len(assembler.arrays) <= MAX_ROW_ARRAYS
        and assembler.slots <= ROW_SLOTS
    )


class Assembler:
    """The machine has a current value, and keeps those that are needed again in slots."""

    def __init__(self) -> None:
        self.code: list[tuple[int, ...]] = []
        self.arrays: list[Array] = []
        self.slots = 0  # how many it has used

    def add(self, stores: Stores) -> None:
        """The last value comes first, because it passes through the others on its way."""
        self._stores, self._kept = [*stores], dict[Expression, int]()
        self._current: Expression | None = None
        everything = walk(value for value, _ in stores)
        self._uses = collections.Counter(y for x in everything for y in x.operands)
        while self._stores:
            self._compute(self._stores[-1][0], uses_at_once=0)

    def _compute(self, x: Expression, uses_at_once: int) -> None:
        if x is not self._current:
            if self._is_in_memory(x):
                self._emit("load", self._address(x))
            else:
                self._apply(x)
        self._current = x
        for store in [store for store in self._stores if store[0] is x]:
            self._stores.remove(store)
            self._emit("store", self._address_of(store[1]))
        if self._uses[x] > uses_at_once and not self._is_in_memory(x):
            taken = self._kept.values()
            self._kept[x] = next(slot for slot in range(len(taken) + 1) if slot not in taken)
            self.slots = max(self.slots, self._kept[x] + 1)
            self._emit("store", self._address(x))

    def _apply(self, x: Expression) -> None:
        first, second = x.operands[0], x.operands[-1]
        address, swaps = (Place.NONE, 0), False
        if len(x.operands) == 1:
            self._compute(first, uses_at_once=1)
        else:
            if not (self._is_in_memory(first) or self._is_in_memory(second)):
                self._compute(second, uses_at_once=0)
            is_nearer = second is self._current or not self._is_in_memory(second)
            swaps = is_nearer and self._is_in_memory(first)
            first, second = (second, first) if swaps else (first, second)
            self._compute(first, uses_at_once=1)
            address = self._address(second)
        self._emit(x.operation, address, x.rounding, swaps and x.operation not in _COMMUTATIVE)
        self._uses.subtract(x.operands)
        self._kept = {y: slot for y, slot in self._kept.items() if self._uses[y]}

    def _is_in_memory(self, x: Expression) -> bool:
        return x.source is not None or x in self._kept

    def _address(self, x: Expression) -> tuple[Place, int]:
        return (Place.SLOT, self._kept[x]) if x.source is None else self._address_of(x.source)

    def _address_of(self, source: Memory | float) -> tuple[Place, int]:
        if isinstance(source, Place):
            return source, 0
        if isinstance(source, Array):
            self.arrays += [source] * (source not in self.arrays)
            return Place.ARRAY, self.arrays.index(source)
        return Place.CONSTANT, int(np.float32(source).view(np.int32))

    def _emit(
        self,
        operation: str,
        address: tuple[Place, int],
        rounding: str = "float32",
        swaps: bool = False,
    ) -> None:
        fields = ROW_OPERATIONS.index(operation), ROW_TYPES.index(rounding), swaps, *address
        self.code.append(fields)
