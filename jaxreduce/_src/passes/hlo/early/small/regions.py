"""Finds the instructions that work on each row of a value by itself, and translates them.

Nothing here knows what a norm or an activation is. Every instruction keeps its own arithmetic and
its own rounding, so any spelling of either is translated right, or not at all.
"""

import enum
import heapq
import math
from collections.abc import Callable, Container, Sequence

import numpy as np

from jaxreduce._src.core.constants import MAX_ROW_INSTRUCTIONS
from jaxreduce._src.passes.hlo.early import views
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.small.assembling import fits
from jaxreduce._src.passes.hlo.early.small.expressions import Array, Expression, Stores, load, walk
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

FLOATS = (schema.F32, *schema.HALVES)
_EXACT = ("maximum", "minimum", "negate", "abs")
_ROUNDED = ("add", "subtract", "multiply", "divide", "exponential", "sqrt", "rsqrt", "tanh", "erf")
_COMPARISONS = {"LT": "less", "LE": "less_equal", "EQ": "equal", "NE": "not_equal"}
_MIRRORED = {"GT": "LT", "GE": "LE"}
_REDUCTIONS = {("add", 0.0): "row_sum", ("maximum", -math.inf): "row_max"}  # by reducer and start
_DEPTH_OF_A_VECTOR = 3  # as in `(1 + weight).astype(float32)`, which XLA would give a kernel


class Spread(enum.Enum):
    """What a value differs by. Its elements are in row-major order, whatever its shape."""

    BOTH, ROW, COLUMN, NEITHER = (True, True), (True, False), (False, True), (False, False)


class Region:
    """`is_input` tells which other values it may read, and `taken` has the ids of other regions."""

    def __init__(
        self,
        graph: Graph,
        rows: int,
        width: int,
        is_input: Callable[[Message], bool],
        taken: Container[int],
    ) -> None:
        self.graph, self.rows, self.width = graph, rows, width
        self._is_input, self._taken = is_input, taken
        self._values: dict[int, tuple[Expression, Spread]] = {}  # each comes after its operands
        self._inputs: dict[tuple[int, Spread], Expression | None] = {}
        self.seeds: list[int] = []
        self.refused: list[Message] = []  # users that it could not take
        self.dropped: list[Message] = []  # former members, which did not fit or could not be stored

    def __contains__(self, x: Message) -> bool:
        return x.id in self._values

    def __getitem__(self, x: Message) -> Expression:
        return self._values[x.id][0]

    @property
    def members(self) -> list[Message]:
        return [self.graph.computation[id] for id in self._values]

    @property
    def results(self) -> list[Message]:
        """The members that anything else needs."""
        root = self.graph.computation.root
        return [
            x
            for x in self.members
            if x.id == root.id or not all(map(self.__contains__, self.graph.users[x.id]))
        ]

    @property
    def stores(self) -> Stores:
        """An array's buffer is the id of its instruction."""
        return [(self[x], self._array(x, self._values[x.id][1])) for x in self.results]

    def seed(self, x: Message, value: Expression) -> None:
        self._values[x.id] = value, Spread.BOTH
        self.seeds.append(x.id)

    def add(self, x: Message, *, reduces: bool = False) -> bool:
        """Takes a user of its members, if it can."""
        if x.id in self._taken or not self.graph.is_free(x):
            return False
        spreads = {self.rows: Spread.ROW, self.rows * self.width: Spread.BOTH}
        if not (spread := spreads.get(shapes.size(x.shape))):
            return False
        if x.opcode == "reduce" and reduces:
            value = self._reduction(x)
        else:
            value = self._translate(x, spread, _DEPTH_OF_A_VECTOR)
        if value:
            self._values[x.id] = value, spread
        return bool(value)

    def grow(self, earlier: Stores = (), *, reduces: bool) -> None:
        """Takes all that it can, and that fits in one program with the `earlier` stores."""
        graph = self.graph
        waiting = sorted(graph.position[x.id] for id in self._values for x in graph.users[id])
        while waiting and len(self._values) < 2 * MAX_ROW_INSTRUCTIONS:
            if (x := graph.instructions[heapq.heappop(waiting)]) in self:
                continue
            if not self.add(x, reduces=reduces):
                self.refused.append(x)
                continue
            for user in graph.users[x.id]:
                heapq.heappush(waiting, graph.position[user.id])
        while needless := self._needless(earlier):
            if self._is_repeated(needless):  # XLA spreads it again, and its users here can stay
                del self._values[needless.id]
            else:
                self._remove(needless)

    def _needless(self, earlier: Stores) -> Message | None:
        results = [x for x in self.results if x.id not in self.seeds]
        for x in results:
            is_last = not any(map(self.__contains__, self.graph.users[x.id]))
            is_storable = x.shape.element_type in FLOATS or (
                x.shape.element_type == schema.E4M3 and self._values[x.id][1] is Spread.BOTH
            )
            if not is_storable or self._is_repeated(x) or (is_last and _is_view(x)):
                return x
        if not results or fits(earlier, self.stores):
            return None
        stores = dict(zip((x.id for x in self.results), self.stores, strict=True))
        impossible = (x for x in reversed(results) if not fits(earlier, [stores[x.id]]))
        return next(impossible, None) or self._least_useful()

    def _least_useful(self) -> Message:
        """The last member that has no part in a norm, or else the last of all."""
        members = self.members
        normed = (x for x in map(self.__getitem__, members) if _has_a_sum(x))
        useful = {*walk(normed), *(self._values[id][0] for id in self.seeds)}
        return next((x for x in reversed(members) if self[x] not in useful), members[-1])

    def _is_repeated(self, x: Message) -> bool:
        """Whether it spreads a scalar over a row, which the machine can't store."""
        value, spread = self._values[x.id]
        return spread is Spread.BOTH and not value.has_columns

    def _remove(self, x: Message) -> None:
        gone = {x.id}
        for member in self.members:
            if member.id in gone or not gone.isdisjoint(member.operand_ids):
                gone.add(member.id)
                del self._values[member.id]
                self.dropped.append(member)

    def _operand(self, x: Message, spread: Spread, depth: int) -> Expression | None:
        if x.shape.element_type not in (*FLOATS, schema.PRED):
            return None
        if x in self:
            value, own = self._values[x.id]
            return value if own is spread or shapes.size(x.shape) == 1 else None
        if (x.id, spread) not in self._inputs:
            self._inputs[x.id, spread] = self._input(x, spread, depth)
        return self._inputs[x.id, spread]

    def _input(self, x: Message, spread: Spread, depth: int) -> Expression | None:
        if not self._is_input(x) or shapes.why_not_plain(x.shape):
            return None
        if (constant := _constant(x)) is not None:
            return load(constant)
        graph = self.graph
        is_vector = spread is not Spread.BOTH or (self.rows == 1 and graph.only_user(x))
        is_cheap = _is_view(x) or (depth and is_vector)
        is_wanted = is_cheap and x.id not in self._taken and can_look_through(graph, x)
        if is_wanted and (value := self._translate(x, spread, depth - (not _is_view(x)))):
            return value
        return load(self._array(x, spread)) if x.shape.element_type in FLOATS else None

    def _array(self, x: Message, spread: Spread) -> Array:
        has_rows, has_columns = spread.value
        return Array(x.id, 0, has_rows * (self.width if has_columns else 1), has_columns)

    def _translate(self, x: Message, spread: Spread, depth: int) -> Expression | None:
        known = x.opcode in (*_EXACT, *_ROUNDED, "convert", "compare", "select", "clamp")
        before = self._before_broadcast(x, spread) if x.opcode == "broadcast" else spread
        if not (known or x.opcode in ("reshape", "broadcast")) or not before or x.result_accuracy:
            return None
        if x.shape.element_type not in (*FLOATS, schema.PRED, schema.E4M3):
            return None
        operands = [
            self._operand(y, before if y.shape.dimensions else Spread.NEITHER, depth)
            for y in self.graph.operands(x)
        ]
        if len(values := [*filter(None, operands)]) < len(operands):
            return None
        return values[0] if _is_view(x) else _elementwise(x, values)

    def _before_broadcast(self, x: Message, spread: Spread) -> Spread | None:
        lengths = x.shape.dimensions
        long, kept = shapes.long_dimensions(x.shape), [d for d in x.dimensions if lengths[d] > 1]
        size = math.prod(lengths[d] for d in kept)
        if kept == long or not kept:
            return spread if kept else Spread.NEITHER
        if spread is Spread.BOTH and (kept, size) == (long[: len(kept)], self.rows):
            return Spread.ROW
        if spread is Spread.BOTH and (kept, size) == (long[-len(kept) :], self.width):
            return Spread.COLUMN
        return None

    def _reduction(self, x: Message) -> Expression | None:
        if len(x.operand_ids) != 2 or x.shape.element_type not in FLOATS:
            return None
        operand, start = self.graph.operands(x)
        key = finding.reducer_of(self.graph.computation.module, x), _constant(start)
        value = self._operand(operand, Spread.BOTH, 0)
        if not (value and key in _REDUCTIONS and reduces_rows(x, operand, self.rows)):
            return None
        return Expression(_REDUCTIONS[key], [value], name_of(x))


def _has_a_sum(x: Expression) -> bool:
    return any(y.operation == "row_sum" for y in walk([x]))


def is_widening(x: Message) -> bool:
    return x.opcode == "convert" and x.shape.element_type == schema.F32


def _is_view(x: Message) -> bool:
    """Whether XLA would do it on the way in its user, and read no more."""
    return x.opcode in ("reshape", "broadcast") or is_widening(x)


def can_look_through(graph: Graph, x: Message) -> bool:
    """Not the cast of a matmul that may run with a gather. That call leaves no uncast product."""
    dots = (y for y in graph.operands(x) if y.opcode == "dot" and x.opcode == "convert")
    moves = *views.OPCODES, "concatenate"
    sources = (graph.path_to(y, moves)[0] for dot in dots for y in graph.operands(dot))
    return graph.is_free(x) and not any(y.opcode == "all-gather" for y in sources)


def reduces_rows(x: Message, operand: Message, rows: int) -> bool:
    """Whether a reduction removes the last dimensions, and leaves that many values."""
    long = shapes.long_dimensions(operand.shape)
    kept = [d for d in long if d not in x.dimensions]
    return kept == long[: len(kept)] != long and shapes.size(x.shape) == rows


def name_of(x: Message) -> str:
    """Of its element type."""
    return schema.DTYPES[x.shape.element_type].name


def _elementwise(x: Message, operands: Sequence[Expression]) -> Expression | None:
    if x.opcode == "compare":
        direction = x.comparison_direction
        if x.comparison_type == "TOTALORDER" or x.comparison_order == "TOTAL":
            return None
        operands = operands[::-1] if direction in _MIRRORED else operands
        return Expression(_COMPARISONS[_MIRRORED.get(direction, direction)], operands)
    if x.shape.element_type not in FLOATS:  # the store rounds to FP8
        is_stored = (x.opcode, x.shape.element_type) == ("convert", schema.E4M3)
        return operands[0] if is_stored else None
    if x.opcode == "select":
        condition, *choices = operands
        pairs = zip(("where", "unless"), choices, strict=True)
        return Expression("add", [Expression(name, [y, condition]) for name, y in pairs])
    if x.opcode == "divide" and operands[0].has_columns and _may_be_tiny(operands[1]):
        operands = _lifted(*operands)
    if x.opcode == "clamp":
        low, value, high = operands
        return Expression("minimum", [Expression("maximum", [value, low]), high])
    return Expression(x.opcode, operands, "float32" if x.opcode in _EXACT else name_of(x))


def _may_be_tiny(x: Expression) -> bool:
    """The kernel multiplies a row by a scalar's reciprocal, which could overflow."""
    while x.operation == "convert":
        (x,) = x.operands
    return not (x.has_columns or x.operation == "sqrt" or isinstance(x.source, float))


def _lifted(row: Expression, divisor: Expression) -> list[Expression]:
    """Both times a power of two, which is 1 unless the divisor is tiny."""
    is_tiny = Expression("less", [Expression("multiply", [divisor, divisor]), load(2.0**-126)])
    lift = Expression("maximum", [Expression("multiply", [is_tiny, load(2.0**24)]), load(1.0)])
    return [Expression("multiply", [x, lift]) for x in (row, divisor)]


def _constant(x: Message) -> float | None:
    if x.opcode != "constant" or x.shape.element_type not in FLOATS or shapes.size(x.shape) != 1:
        return None
    literal = schema.Literal.FromString(x.literal)
    halves = literal.f16s or literal.bf16s
    return float((np.frombuffer(halves, name_of(x)) if halves else literal.f32s)[0])
