"""Overlaps API calls, such as `jr.psum`'s, with the independent work around them.

XLA's scheduler hides its own collectives behind other work, but has no estimate of the time that a
custom call takes. So it puts a call right before its first user, even on another stream.
"""

import bisect
import collections
import itertools
from collections.abc import Iterable, Iterator

from jaxreduce._src.core.collectives import COLLECTIVES
from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import moving, ordering, streams, work
from jaxreduce._src.passes.hlo.schedule.movable import is_movable

# A call takes about as long as instructions that read and write this many times its bytes. It
# bounds every move that makes a buffer live longer.
_SLOWDOWN = 8
_SUMS = {PREFIX + spec.name for spec in COLLECTIVES if spec.is_sum}


def overlap_api_calls(module: Module) -> None:
    for computation in () if work.has_receives(module) else finding.own_computations(module):
        instructions = computation.instructions
        calls = {x.id for x in instructions if finding.is_api_call(x)}
        if not calls:
            continue
        starts = {x.id for x in instructions if work.is_our_start(computation, x)}
        schedule = moving.Schedule(computation, passing=calls | starts)
        _hoist_sums(computation, schedule)
        order, rest = list[Message](), collections.deque(schedule.order)
        while rest:
            if (x := rest.popleft()).id in calls:
                _overlap(computation, schedule.before, order, x, rest)
            else:
                order.append(x)
        if len(order) > len(instructions):
            computation.arrange(order)


def _hoist_sums(computation: Computation, schedule: moving.Schedule) -> None:
    """XLA lets sums pile up at the end. Each moves to where its operand is last touched.

    Its result then takes the operand's place in memory. If the operand lives on, the move is short.
    """
    order = computation.instructions
    clock = [*itertools.accumulate((work.traffic(computation, x) for x in order), initial=0)]
    readers = [x for x in order if x.opcode not in work.FREE]
    last_reader = {buffer: x.id for x in readers for buffer in _buffers(computation, x)}
    touched = collections.defaultdict[int, int](int)  # the last slot so far, by buffer

    def goes_along(x: Message, _: set[int]) -> bool:
        return x.opcode in work.FREE or x.custom_call_target == PROLOGUE

    for x in readers:
        if x.custom_call_target in _SUMS and finding.is_api_call(x):
            summed = [*_buffers(computation, x)][: len(shapes.parts(x.shape))]
            limit = max(touched[buffer] for buffer in summed)
            if any(
                last_reader[b] != x.id or _is_given(computation, computation[b]) for b in summed
            ):
                since = clock[schedule.slot_of[x.id] - 1] - _budget(computation, x)
                limit = max(limit, bisect.bisect_left(clock, since))
            schedule.move_up(schedule.way_up(x.id, goes_along, limit))
        for buffer in _buffers(computation, x):
            touched[buffer] = max(touched[buffer], schedule.slot_of[x.id])


def _buffers(computation: Computation, instruction: Message) -> Iterator[int]:
    """The ids of the instructions that wrote its operands."""
    for operand in computation.operands(instruction):
        yield from _buffers(computation, operand) if operand.opcode == "bitcast" else [operand.id]


def _is_given(computation: Computation, value: Message) -> bool:
    """Whether it is a part of a parameter or a constant, whose memory is never freed here."""
    operands = computation.operands(value)
    return value.opcode in work.FREE and all(_is_given(computation, x) for x in operands)


def _budget(computation: Computation, call: Message) -> int:
    return _SLOWDOWN * work.traffic(computation, call)


def _overlap(
    computation: Computation,
    before: ordering.Predecessors,
    order: list[Message],
    call: Message,
    rest: collections.deque[Message],
) -> None:
    """Adds the call to `order`, with the part of `rest` that it overlaps or that waits for it.

    It moves its users later, and then, if that is too little, what it needs earlier.
    """
    budget = _budget(computation, call)

    later, users = _nearby(computation, rest, budget), {call.id}
    for instruction in later:
        if not users.isdisjoint(before[instruction.id]):
            users.add(instruction.id)
    budget -= sum(work.traffic(computation, x) for x in later if x.id not in users)

    earlier = _nearby(computation, reversed(order), budget)[::-1]
    needed = set(before[call.id])
    for instruction in reversed(earlier):
        if instruction.id in needed:
            needed |= before[instruction.id]

    window = [x for x in earlier if x.id not in needed] + [x for x in later if x.id not in users]
    if not work.has_work(window):
        order.append(call)
        return
    start, done = _made_async(computation, call)
    first, last = [x for x in earlier if x.id in needed], [x for x in later if x.id in users]
    order[len(order) - len(earlier) :] = [*first, start, *window, done, *last]
    for _ in later:
        rest.popleft()


def _nearby(
    computation: Computation, instructions: Iterable[Message], budget: int
) -> list[Message]:
    found = []
    for instruction in instructions:
        is_ours = (
            instruction.custom_call_target.startswith(PREFIX) or instruction.opcode == "async-done"
        )
        if budget <= 0 or is_ours or not is_movable(computation, instruction):
            break
        found.append(instruction)
        budget -= work.traffic(computation, instruction)
    return found


def _made_async(computation: Computation, call: Message) -> tuple[Message, Message]:
    """An async-start that runs the call, and an async-done that takes its place for its users."""
    operands = shapes.as_tuple([operand.shape for operand in computation.operands(call)])
    start = computation.make(
        "async-start",
        shapes.as_tuple([operands, call.shape]),
        operand_ids=call.operand_ids,
        control_predecessor_ids=call.control_predecessor_ids,
        metadata=call.metadata,
    )
    done = computation.make(
        "async-done", call.shape, operand_ids=[start.id], metadata=call.metadata
    )
    done.id = call.id

    body, inner = streams.new_body(computation, start), schema.Instruction()
    inner.CopyFrom(call)
    inner.operand_ids[:] = [parameter.id for parameter in body.instructions]
    inner.ClearField("control_predecessor_ids")
    body.complete([body.adopt(inner)])
    return start, done
