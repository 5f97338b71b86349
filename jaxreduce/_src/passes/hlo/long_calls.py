"""Calls through host memory that take far longer than XLA's scheduler expects.

It gives each sum about one matmul to hide behind, and delays the gradients to that end. A slow link
would then idle for most of the backward pass.
"""

import collections
from collections.abc import Mapping
from typing import NamedTuple

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import COLLECTIVES
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo import ordering, shapes, work
from jaxreduce._src.passes.hlo.module import Computation

_LONG_BYTES = 256 << 10  # these take longer than leaving a CUDA graph does
# A call takes about as long as instructions that read and write this many times its bytes.
_SLOWDOWN = 200
_SUMS = tuple(spec.name for spec in COLLECTIVES if spec.is_sum)


class LongCall(NamedTuple):
    body: Computation  # which its async-start runs
    config: str
    size: int
    is_sum: bool


def find(computation: Computation) -> dict[int, LongCall]:
    """By the id of the async-start."""
    module, found = computation.module, {}
    for start in computation.instructions:
        if start.opcode != "async-start":
            continue
        (wrapper,) = module.callees(start)
        body = next(iter(module.callees(wrapper.root)), wrapper)
        call = next((x for x in body.instructions if x.custom_call_target.startswith(PREFIX)), None)
        if call is None or 'transport = "host"' not in module.config(call):
            continue
        size = max(
            packing.nbytes(map(shapes.type_of, side))
            for side in ([x.shape for x in body.operands(call)], shapes.parts(call.shape))
        )
        if size >= _LONG_BYTES:
            is_sum = call.custom_call_target.endswith(_SUMS)
            found[start.id] = LongCall(body, module.config(call), size, is_sum)
    return found


def widen_windows(computation: Computation, calls: Mapping[int, LongCall]) -> None:
    """Starts each sum as early as its operand allows, and ends it as late as is of use."""
    sums = {id for id, call in calls.items() if call.is_sum}
    if not sums:
        return
    schedule, dones = _Schedule(computation), work.dones_by_start(computation)

    def readiness(id: int) -> tuple[int, int]:
        stretch, moved = schedule.way_up(id, passing=sums)
        return stretch.start, len(moved)

    waiting = set(sums)
    for id in sorted(sorted(sums), key=readiness):
        schedule.put_first(*schedule.way_up(id, passing=waiting))
        waiting.remove(id)
    for id in sorted(sums, key=schedule.position):
        budget = _SLOWDOWN * calls[id].size
        schedule.put_first(*schedule.way_down(dones[id].id, budget, passing=sums))
    computation.arrange(schedule.order)


class _Schedule:
    """A move is a stretch of the schedule, and the ids of the instructions that go to its front."""

    def __init__(self, computation: Computation) -> None:
        self._computation, self.order = computation, computation.instructions
        self._before = ordering.predecessors(computation)
        self._users = collections.defaultdict[int, set[int]](set)
        for user, ids in self._before.items():
            for id in ids:
                self._users[id].add(user)

    def position(self, id: int) -> int:
        return next(position for position, x in enumerate(self.order) if x.id == id)

    def put_first(self, stretch: slice, ids: set[int]) -> None:
        self.order[stretch] = sorted(self.order[stretch], key=lambda x: x.id not in ids)

    def way_up(self, id: int, passing: set[int]) -> tuple[slice, set[int]]:
        """The work that nothing else needs goes along, so no shared value lives longer."""
        first = at = self.position(id)
        moved, needed = {id}, set(self._before[id])
        for x in reversed(self.order[:at]):
            if work.is_fixed(x) and x.id not in passing:
                break
            if x.id in needed:
                is_shared = x.opcode not in work.FREE and self._users[x.id] - moved
                if is_shared or x.opcode.startswith("async-"):
                    break
                moved.add(x.id)
                needed |= self._before[x.id]
            first -= 1
        return slice(first, at + 1), moved

    def way_down(self, id: int, budget: int, passing: set[int]) -> tuple[slice, set[int]]:
        """Its users go along, past work that reads and writes at most `budget` bytes."""
        last = at = self.position(id)
        users, passed = {id}, set[int]()
        for x in self.order[at + 1 :]:
            is_user = not users.isdisjoint(self._before[x.id])
            if budget <= 0 or (work.is_fixed(x) and (is_user or x.id not in passing)):
                break
            (users if is_user else passed).add(x.id)
            budget -= 0 if is_user else work.traffic(self._computation, x)
            last += 1
        return slice(at, last + 1), passed
