"""Overlaps API calls, such as `jr.psum`'s, with the independent work around them.

XLA's scheduler hides its own collectives behind other work, but has no estimate of the time that a
custom call takes. So it puts a call right before its first user, even on another stream.
"""

from collections.abc import Iterable, Iterator

from jaxreduce._src.core.collectives import COLLECTIVES
from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo import finding, ordering, schema, shapes, streams, work
from jaxreduce._src.passes.hlo.module import Computation, Module
from jaxreduce._src.passes.hlo.schema import Message

# A call takes about as long as instructions that read and write this many times its bytes. It
# bounds how far anything moves, and so how much longer a buffer lives.
_SLOWDOWN = 8
_SUMS = {PREFIX + spec.name for spec in COLLECTIVES if spec.is_sum}


def overlap_api_calls(module: Module) -> None:
    for computation in finding.own_computations(module):
        order = computation.instructions
        if not any(x.custom_call_target in finding.API_TARGETS for x in order):
            continue
        before = ordering.predecessors(computation)
        for call in [x for x in order if x.custom_call_target in _SUMS]:
            _hoist(computation, order, before, call)
        for call in [x for x in order if x.custom_call_target in finding.API_TARGETS]:
            _overlap(computation, order, before, call)
        if len(order) > len(computation.instructions):
            computation.arrange(order)


def _hoist(
    computation: Computation, order: list[Message], before: ordering.Predecessors, call: Message
) -> None:
    """XLA lets sums pile up at the end. This one moves to where its operand is last touched.

    Its result then takes the operand's place in memory.
    """
    at = next(position for position, x in enumerate(order) if x is call)
    buffer = next(_buffers(computation, call))
    needed, moved, start = set(before[call.id]), [call], at
    for instruction in reversed(order[:at]):
        if instruction.opcode in work.FREE or instruction.custom_call_target == PROLOGUE:
            if instruction.id in needed:
                needed |= before[instruction.id]
                moved.insert(0, instruction)
        elif instruction.id in needed or buffer in _buffers(computation, instruction):
            break
        start -= 1
    ids = {x.id for x in moved}
    order[start : at + 1] = [*moved, *(x for x in order[start:at] if x.id not in ids)]


def _buffers(computation: Computation, instruction: Message) -> Iterator[int]:
    """The ids of the instructions that wrote its operands."""
    for operand in computation.operands(instruction):
        yield from _buffers(computation, operand) if operand.opcode == "bitcast" else [operand.id]


def _overlap(
    computation: Computation, order: list[Message], before: ordering.Predecessors, call: Message
) -> None:
    """Moves its users later, and then, if that is too little, what it needs earlier."""
    at = next(position for position, x in enumerate(order) if x is call)
    budget = _SLOWDOWN * work.traffic(computation, call)

    later, users = _nearby(computation, order[at + 1 :], budget), {call.id}
    for instruction in later:
        if not users.isdisjoint(before[instruction.id]):
            users.add(instruction.id)
    budget -= sum(work.traffic(computation, x) for x in later if x.id not in users)

    earlier = _nearby(computation, reversed(order[:at]), budget)[::-1]
    needed = set(before[call.id])
    for instruction in reversed(earlier):
        if instruction.id in needed:
            needed |= before[instruction.id]

    window = [x for x in earlier if x.id not in needed] + [x for x in later if x.id not in users]
    if work.has_work(window):
        start, done = _made_async(computation, call)
        first, last = [x for x in earlier if x.id in needed], [x for x in later if x.id in users]
        order[at - len(earlier) : at + 1 + len(later)] = [*first, start, *window, done, *last]


def _nearby(
    computation: Computation, instructions: Iterable[Message], budget: int
) -> list[Message]:
    found = []
    for instruction in instructions:
        is_ours = instruction.custom_call_target.startswith(PREFIX)
        is_fixed = work.is_fixed(instruction) or instruction.opcode == "async-done"
        if budget <= 0 or is_ours or is_fixed:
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
