"""Moves instructions up and down a schedule, in a time that does not depend on how far they go."""

import collections
import functools
import heapq
import itertools
import math
from collections.abc import Callable, Container, Iterator, Mapping
from typing import NamedTuple

from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.schedule import ordering, work
from jaxreduce._src.passes.hlo.schedule.movable import is_movable


class Move(NamedTuple):
    slot: int
    ids: list[int]  # which go to its end, in this order


class Schedule:
    """A row of slots. At first each holds one instruction, but for slot 0, which is empty.

    Nothing passes an instruction that is not movable, unless that is among the calls in `passing`.
    """

    def __init__(self, computation: Computation, passing: Container[int]) -> None:
        self._computation, self._passing = computation, passing
        order = computation.instructions
        self.before = ordering.predecessors(computation)
        self.slot_of = {x.id: slot for slot, x in enumerate(order, 1)}
        self._rank = dict(self.slot_of)  # each instruction has a higher one than its predecessors
        self._slots = [[], *([x.id] for x in order)]
        self._fixed = {x.id for x in order if not is_movable(computation, x)}
        fences = (self._rank[x.id] if self._is_fence(x.id) else 0 for x in order)
        self._last_fence = [*itertools.accumulate(fences, max, initial=0)]  # by slot

    def _is_fence(self, id: int) -> bool:
        return id in self._fixed and id not in self._passing

    @property
    def order(self) -> list[Message]:
        """An instruction that has moved up is in several slots, of which the first counts."""
        return [self._computation[id] for id in dict.fromkeys(itertools.chain(*self._slots))]

    def is_needed_only_by(self, x: Message, ids: set[int]) -> bool:
        """If such work goes along with a move, no shared value lives longer."""
        return x.opcode in work.FREE or (x.opcode != "async-done" and self._users[x.id] <= ids)

    @functools.cached_property
    def _users(self) -> Mapping[int, set[int]]:
        users = collections.defaultdict[int, set[int]](set)
        for user, ids in self.before.items():
            for id in ids:
                users[id].add(user)
        return users

    def way_up(
        self, id: int, goes_along: Callable[[Message, set[int]], bool], limit: int = 0
    ) -> Move:
        """The move to the first slot from `limit` on that follows all that has to stay before it.

        `goes_along` gets each predecessor on the way, and the ids that are moving already.
        """
        limit = max(limit, self._last_fence[self.slot_of[id] - 1])
        moving, needed = set[int](), list[tuple[int, int, int]]()
        while True:
            moving.add(id)
            for other in self.before[id]:
                heapq.heappush(needed, (-self.slot_of[other], -self._rank[other], other))
            while needed and id in moving:
                *_, id = heapq.heappop(needed)
            if id in moving or self.slot_of[id] <= limit:
                break
            if id in self._fixed or not goes_along(self._computation[id], moving):
                limit = self.slot_of[id]
                break
        return Move(limit, sorted(moving, key=self._rank.__getitem__))

    def move_up(self, move: Move) -> None:
        self._slots[move.slot] += move.ids
        self.slot_of |= {id: min(move.slot, self.slot_of[id]) for id in move.ids}

    def delaying(self, delays: Mapping[int, int]) -> Iterator[Message]:
        """The order in which these ids, and their users, wait for so many bytes of other work."""
        clock, due = 0, dict[int, int]()
        waiting: list[tuple[int, int, Message]] = []

        def release(until: float) -> Iterator[Message]:
            nonlocal clock
            while waiting and waiting[0][0] <= max(until, clock):
                *_, x = heapq.heappop(waiting)
                del due[x.id]
                clock += work.traffic(self._computation, x)
                yield x

        for position, x in enumerate(self.order):
            earliest = clock + delays.get(x.id, 0)
            time = max([earliest, *(due[id] for id in self.before[x.id] if id in due)])
            if x.id in self._fixed:
                yield from release(math.inf if self._is_fence(x.id) else time)
                yield x
            else:
                due[x.id] = time
                heapq.heappush(waiting, (time, position, x))
                yield from release(clock)
        yield from release(math.inf)
