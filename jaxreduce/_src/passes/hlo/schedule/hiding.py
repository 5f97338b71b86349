"""Moves a large call beside a nearby matmul, if XLA's scheduler has left it none to hide behind.

That suits a gather of weights, and the scatter of their gradient, whose own matmul goes along.
"""

import collections
from collections.abc import Callable, Iterator

from jaxreduce._src.core import packing
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import moving, ordering, work
from jaxreduce._src.passes.hlo.schedule.movable import is_movable

LEAST_BYTES = 4 << 20  # of operands and results; a smaller call gains less than its stream costs
_MOST_MATMULS = 12  # that a call moves past, while its operand or its result takes up memory
_LIBRARIES = ("__cublas", "__cudnn", f"{PREFIX}ragged_dot")


class Hider:
    """`can_span` says whether an async-start may run beside a fused call."""

    def __init__(
        self, computation: Computation, can_span: Callable[[Message, Message], bool]
    ) -> None:
        self._computation, self._can_span = computation, can_span
        order = computation.instructions
        starts = [x for x in order if work.is_our_start(computation, x)]
        self._dones = work.dones_by_start(computation)
        self._calls = {x.id for x in order if finding.communicates(x)} | {x.id for x in starts}
        self._large = [x for x in starts if _bytes(x) >= LEAST_BYTES]
        self._matmuls = {x.id for x in order if self._large and is_matmul(computation, x)}
        self._taken: set[int] = set()  # each by the first call that it hides

    def run(self) -> None:
        order = self._computation.instructions
        position = {x.id: i for i, x in enumerate(order)}
        windows = [
            (x, order[position[x.id] + 1 : position[self._dones[x.id].id]]) for x in self._large
        ]
        exposed = [start for start, window in windows if not self._take_from(start, window)]
        if exposed and self._matmuls:
            self._start_earlier(self._start_later(exposed))

    def _take_from(self, start: Message, window: list[Message]) -> bool:
        first = next((x for x in window if x.id in self._matmuls or x.id in self._calls), None)
        if not (first and self._can_hide(first, start)):
            return False
        self._taken.add(first.id)
        return True

    def _can_hide(self, x: Message, start: Message) -> bool:
        is_free = x.id in self._matmuls and x.id not in self._taken
        return is_free and (x.id not in self._calls or self._can_span(start, x))

    def _start_later(self, starts: list[Message]) -> list[Message]:
        """Returns those that are needed before any matmul could hide them."""
        before, left = ordering.predecessors(self._computation), []
        for start in starts:
            order = self._computation.instructions
            first = next(i for i, x in enumerate(order) if x.id == start.id)
            waiting, passed, matmuls = {start.id: start}, list[Message](), 0
            for x in order[first + 1 :]:
                matmuls += x.id in self._matmuls
                waits = not before[x.id].isdisjoint(waiting)
                if waits and (x.opcode in work.FREE or x.id == self._dones[start.id].id):
                    waiting[x.id] = x
                elif waits or matmuls > _MOST_MATMULS or not self._can_pass(x):
                    break
                elif self._can_hide(x, start):
                    moved = [*passed, start, x, *[*waiting.values()][1:]]
                    order[first : first + len(moved)] = moved
                    self._computation.arrange(order)
                    self._taken.add(x.id)
                    waiting.clear()
                    break
                else:
                    passed.append(x)
            left += [start] if waiting else []
        return left

    def _can_pass(self, x: Message) -> bool:
        return x.id in self._calls or is_movable(self._computation, x)

    def _start_earlier(self, starts: list[Message]) -> None:
        order = self._computation.instructions
        schedule = moving.Schedule(self._computation, passing=self._calls)
        recent, wanted = collections.deque[Message](maxlen=_MOST_MATMULS), {x.id for x in starts}
        for x in order:
            if x.id in self._matmuls:
                recent.appendleft(x)
            elif x.id in wanted and (found := next(self._ways_up(schedule, x, recent), None)):
                matmul, move = found
                schedule.move_up(move)
                self._taken |= {matmul.id, *move.ids}
        self._computation.arrange(schedule.order)

    def _ways_up(
        self, schedule: moving.Schedule, start: Message, matmuls: collections.deque[Message]
    ) -> Iterator[tuple[Message, moving.Move]]:
        for matmul in (x for x in matmuls if self._can_hide(x, start)):
            limit = schedule.slot_of[matmul.id] - 1
            move = schedule.way_up(start.id, schedule.is_needed_only_by, limit)
            if move.slot == limit and not {matmul.id, *self._taken} & {*move.ids}:
                yield matmul, move


def _bytes(start: Message) -> int:
    sides = start.shape.tuple_shapes[:2]
    return packing.nbytes(shapes.type_of(x) for side in sides for x in shapes.parts(side))


def is_matmul(computation: Computation, x: Message) -> bool:
    if x.opcode == "fusion":
        return any(is_matmul(c, y) for c in computation.module.callees(x) for y in c.instructions)
    is_library = x.custom_call_target.startswith(_LIBRARIES)
    return x.opcode == "dot" or is_library or finding.has_a_matmul(x)
