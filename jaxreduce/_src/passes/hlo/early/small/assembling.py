"""Turns expressions over rows into the instructions of cpp/gpu/fused/row_program.h."""

import collections
import struct
from typing import Any, NamedTuple

from jaxreduce._src.core.constants import (
    MAX_ROW_ARRAYS,
    MAX_ROW_INSTRUCTIONS,
    ROW_OPERATIONS,
    ROW_SCALARS,
)
from jaxreduce._src.passes.hlo.early.small import tables
from jaxreduce._src.passes.hlo.early.small.expressions import (
    REDUCTIONS,
    Array,
    Expression,
    Memory,
    Place,
    Stores,
    load,
    walk,
)

ROW_TYPES = ("float32", "float16", "bfloat16")
NO_ARRAY, THE_SUM, THE_KEPT, THE_ROW = -1, -2, -3, -1
_ON_ROWS = ("add", "subtract", "multiply", "divide", "maximum", "minimum", "convert", "negate")
_STEPS_IN_A_LOOK_UP = 2  # which take about as long as it does


class Instruction(NamedTuple):
    operation: str
    rounding: str = "float32"
    target: int = THE_ROW
    left: int = 0
    right: int = 0
    array: int = NO_ARRAY
    array_rounding: str = "float32"
    offset: float = -0.0

    @property
    def words(self) -> tuple[int, ...]:
        operation, rounding, *places, array_rounding, offset = self
        first = ROW_OPERATIONS.index(operation), ROW_TYPES.index(rounding)
        fields = *first, *places, ROW_TYPES.index(array_rounding), offset
        return struct.unpack("3i", struct.pack("7bf", *fields))


class _Operand(NamedTuple):
    """What one instruction can combine with the row: rounding(array + offset) * scalar."""

    array: Array | None = None
    scalar: Expression | None = None
    offset: float = -0.0
    rounding: str = "float32"


class _NoProgram(Exception):
    """The machine lacks an operation, or room."""


def fits(*steps: Stores) -> bool:
    """Whether one program can compute them, one after the other."""
    assembler = Assembler()
    try:
        for stores in steps:
            assembler.add(stores)
    except _NoProgram:
        return False
    return True


class Assembler:
    """The machine can keep only one row besides the current one. It computes any other again."""

    def __init__(self) -> None:
        self.code: list[Instruction] = []
        self.arrays: list[Array] = []
        self.scalars: list[float] = []  # their values at the start
        self._constants: dict[str, int] = {}

    def add(self, stores: Stores) -> None:
        """The last value comes first, because it passes through the others on its way."""
        self._stores, self._lanes, start = [*stores], dict[Expression, int](), len(self.code)
        self._current: Expression | None = None
        self._kept: Expression | None = None
        self._is_holding = False  # whether an instruction is waiting for what is kept
        self._uses = collections.Counter(y for x in walk(x for x, _ in stores) for y in x.operands)
        while self._stores:
            value, _ = self._stores[-1]
            self._row(value) if value.has_columns else self._scalar(value)
        self._drop_needless_keeps(start)

    def _row(self, x: Expression) -> None:
        """Makes it the current one."""
        if x is self._current:
            return
        if x is self._kept:
            self._emit("recall")
        elif isinstance(x.source, Memory):
            self._emit("load", array=self._number(x.source))
        elif (table := tables.longest(x)) and (
            len(table.steps) > _STEPS_IN_A_LOOK_UP or not _is_on_rows(x)
        ):
            self._row(table.argument)
            entries = self._number(Array(table, 0, 0, False))
            self._emit("look_up", array=entries, array_rounding=table.argument.rounding)
        else:
            self._elementwise(x)
        self._current = x
        self._store(x)
        if self._uses[x] > 1 and not (self._is_holding or x is self._kept):
            self._keep(x)

    def _elementwise(self, x: Expression) -> None:
        if not _is_on_rows(x):
            raise _NoProgram
        first, second, operation = x.operands[0], x.operands[-1], x.operation
        if operation == "convert":
            return self._round(first, x.rounding)
        if operation == "negate":
            operation, second = "multiply", load(-1.0)
        if not first.has_columns or (_as_operand(first) and not _as_operand(second)):
            first, second = second, first
            if operation == "subtract":
                operation, first = "add", Expression("negate", [first])
        operand = _as_operand(second)
        fields = self._fields(operand) if operand else self._hold(second)
        self._row(first)
        self._is_holding &= bool(operand)
        return self._emit(operation, x.rounding, **fields)

    def _round(self, x: Expression, rounding: str) -> None:
        """The instruction that computes it can do that too."""
        is_new = x is not self._current
        self._row(x)
        last = self.code[-1]
        if is_new and last.rounding == "float32" and last.operation not in ("store", "keep"):
            self.code[-1] = last._replace(rounding=rounding)
        else:
            self._emit("convert", rounding)

    def _fields(self, operand: _Operand) -> dict[str, Any]:
        return {
            "right": self._scalar(operand.scalar or load(1.0)),
            "array": self._number(operand.array) if operand.array else NO_ARRAY,
            "array_rounding": operand.rounding,
            "offset": operand.offset,
        }

    def _hold(self, x: Expression) -> dict[str, Any]:
        if self._is_holding:
            raise _NoProgram
        if x is not self._kept:
            self._row(x)
            self._keep(x)
        self._is_holding = True
        return {"right": self._scalar(load(1.0)), "array": THE_KEPT}

    def _keep(self, x: Expression) -> None:
        self._emit("keep")
        self._kept = x

    def _drop_needless_keeps(self, start: int) -> None:
        is_read = False
        for i in reversed(range(start, len(self.code))):
            x = self.code[i]
            if x.operation == "keep" and not is_read:
                del self.code[i]
            is_read &= x.operation != "keep"
            is_read |= x.operation == "recall" or x.array == THE_KEPT

    def _scalar(self, x: Expression) -> int:
        """Returns its number."""
        if x not in self._lanes:
            self._lanes[x] = (
                self._constant(x.source) if isinstance(x.source, float) else self._new(x)
            )
            self._store(x)
        return self._lanes[x]

    def _constant(self, value: float) -> int:
        if value.hex() not in self._constants:
            self._constants[value.hex()] = self._lane(value)
        return self._constants[value.hex()]

    def _new(self, x: Expression) -> int:
        operation, fields = x.operation, dict[str, Any]()
        if isinstance(x.source, Array):
            fields["array"] = self._number(x.source)
        elif operation in REDUCTIONS:
            operation, row, fields["array_rounding"] = _as_reduction(x)
            self._row(row)
        else:
            operands = [*x.operands, load(-1.0)] if operation == "negate" else x.operands
            operation = "multiply" if operation == "negate" else operation
            fields = dict(zip(("left", "right"), map(self._scalar, operands), strict=False))
        self._emit(operation, x.rounding, target := self._lane(0.0), **fields)
        return target

    def _lane(self, value: float) -> int:
        if len(self.scalars) == ROW_SCALARS:
            raise _NoProgram
        self.scalars.append(value)
        return len(self.scalars) - 1

    def _store(self, x: Expression) -> None:
        for store in [store for store in self._stores if store[0] is x]:
            memory = store[1]
            if x.has_columns != (not isinstance(memory, Array) or memory.has_columns):
                raise _NoProgram
            self._stores.remove(store)
            lanes = {} if x.has_columns else dict.fromkeys(("target", "left"), self._lanes[x])
            self._emit("store", array=self._number(memory), **lanes)

    def _number(self, memory: Memory) -> int:
        if isinstance(memory, Place):
            return THE_SUM
        self.arrays += [memory] * (memory not in self.arrays)
        if len(self.arrays) > MAX_ROW_ARRAYS:
            raise _NoProgram
        return self.arrays.index(memory)

    def _emit(self, operation: str, *values: Any, **fields: Any) -> None:
        self.code.append(Instruction(operation, *values, **fields))
        if operation not in ROW_OPERATIONS or len(self.code) > MAX_ROW_INSTRUCTIONS:
            raise _NoProgram


def _is_on_rows(x: Expression) -> bool:
    """Whether the machine has that operation for a row."""
    return x.operation in _ON_ROWS and not (x.operation == "divide" and x.operands[1].has_columns)


def _as_operand(x: Expression) -> _Operand | None:
    if not x.has_columns:
        return _Operand(scalar=x)
    if isinstance(x.source, Array):
        is_given = isinstance(x.source.buffer, int) and x.source.parts == 1
        return _Operand(x.source) if is_given else None
    if x.operation not in ("convert", "add", "multiply"):
        return None
    row, *others = sorted(x.operands, key=lambda y: not y.has_columns)
    if any(y.has_columns for y in others) or not (inner := _as_operand(row)):
        return None
    if x.operation == "multiply":
        is_exact = x.rounding == "float32" and not inner.scalar
        return inner._replace(scalar=others[0]) if is_exact else None
    offset = others[0].source if others else -0.0
    if row.source is None or not isinstance(offset, float):
        return None
    return inner._replace(offset=offset, rounding=x.rounding)


def _as_reduction(x: Expression) -> tuple[str, Expression, str]:
    """The operation, its row, and the rounding of its terms."""
    (terms,) = x.operands
    if x.operation == "row_max" and terms.operation == "abs" and terms.has_columns:
        return "largest_magnitude", terms.operands[0], "float32"
    if x.operation == "row_max" or not terms.has_columns:
        raise _NoProgram
    if terms.operation == "multiply" and terms.operands[0] is terms.operands[1]:
        return "sum_of_squares", terms.operands[0], terms.rounding
    return "row_sum", terms, "float32"
