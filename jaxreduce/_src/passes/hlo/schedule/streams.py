"""Puts a call on a stream of its own where it can overlap other work, and only there.

XLA schedules an async-start early and its async-done late. The instructions in between are the
call's window.
"""

import functools
from collections.abc import Callable, Container, Sequence

from jaxreduce._src.passes.hlo.ir import schema
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import graphs, hiding, long_calls, work

_STREAM = "_xla_stream_annotation"
_LONGEST_QUEUE = 3  # of long calls, each of which keeps its operand alive


def new_body(computation: Computation, start: Message) -> Computation:
    """Makes an async-start run a new computation on the collectives' stream, and returns that."""
    operands, result = start.shape.tuple_shapes[:2]
    signature = operands.tuple_shapes, result, start.async_execution_thread
    wrapper, body = (computation.module.new_computation(*signature) for _ in range(2))
    call = wrapper.make(
        "call",
        result,
        operand_ids=[parameter.id for parameter in wrapper.instructions],
        called_computation_ids=[body.proto.id],
    )
    wrapper.complete([call])
    start.called_computation_ids[:] = [wrapper.proto.id]
    for instruction in (start, call):
        _put_on_collective_stream(instruction)
    return body


def arrange(
    module: Module, *, can_overlap: bool, has_one_stream: bool, shares_gpus: bool, hides: bool
) -> None:
    """After scheduling. Two of our calls must not run at once, because they can share channels.

    The exception is a call beside a fused matmul of other groups, if both have room on the GPU.
    If XLA has one stream for all collectives, long calls can queue up there.
    """
    can_overlap = can_overlap and not work.has_receives(module)
    with_calls: set[int] = set()  # computations

    def communicates(instruction: Message) -> bool:
        callees = instruction.called_computation_ids if instruction.opcode != "async-done" else ()
        return finding.communicates(instruction) or not with_calls.isdisjoint(callees)

    def can_span(computation: Computation, start: Message, call: Message) -> bool:
        if not (finding.has_a_matmul(call) and work.is_our_start(computation, start)):
            return False
        theirs = module.attributes(call)
        return all(
            set(work.groups_of(ours)).isdisjoint(work.groups_of(theirs))
            and (not shares_gpus or ours["over_pcie"])
            for ours in map(module.attributes, work.calls_of(computation, start))
        )

    for computation in module.reachable():
        if any(map(communicates, computation.instructions)):
            with_calls.add(computation.proto.id)
        if any(
            communicates(x) or work.is_our_start(computation, x) for x in computation.instructions
        ):
            spans = functools.partial(can_span, computation)
            if hides and can_overlap:
                hiding.Hider(computation, spans).run()
            _arrange(computation, communicates, spans, can_overlap, can_overlap and has_one_stream)
    _remove_barriers_on_other_streams(module)


def _arrange(
    computation: Computation,
    communicates: Callable[[Message], bool],
    can_span: Callable[[Message, Message], bool],
    can_overlap: bool,
    can_queue: bool,
) -> None:
    if not (dones := work.dones_by_start(computation)):
        return
    long = long_calls.find(computation)
    queued = long if can_queue else {}
    long_calls.widen_windows(computation, queued)
    replacements: dict[int, Sequence[Message]] = {}
    overlaps = _close_windows(computation, communicates, can_span, queued)
    for id, done in dones.items():
        if not work.is_our_start(computation, start := computation[id]):
            continue
        if overlaps.get(id, True) and can_overlap:  # without a call, it keeps XLA's window
            done.ClearField("called_computation_ids")
            _put_on_collective_stream(done)
            if id in long:  # within a CUDA graph, XLA runs a call and its window in turn
                graphs.exclude(long[id].body, long[id].config.encode())
        else:
            replacements |= {start.id: _inlined(computation, start, done.id), done.id: []}
    computation.splice(replacements)


def _close_windows(
    computation: Computation,
    communicates: Callable[[Message], bool],
    can_span: Callable[[Message, Message], bool],
    queued: Container[int],
) -> dict[int, bool]:
    """Ends each window before the next call. Only the starts in `queued` can wait for each other.

    Returns, by the id of each start, whether its call runs beside anything or has to queue.
    """
    dones = work.dones_by_start(computation)
    order: dict[int, Message] = {}
    overlaps: dict[int, bool] = {}
    running: list[int] = []
    for instruction in computation.instructions:
        if instruction.id in order:
            continue
        if communicates(instruction):
            joins = all(id in queued for id in (instruction.id, *running))
            ending = running[: 1 - _LONGEST_QUEUE] if joins else running
            order |= {
                dones[id].id: dones[id]
                for id in ending
                if not can_span(computation[id], instruction)
            }
        order[instruction.id] = instruction
        running = [id for id in running if dones[id].id not in order]
        overlaps |= dict.fromkeys(running if work.has_work([instruction]) else (), True)
        if communicates(instruction) and instruction.id in dones:
            overlaps[instruction.id] = bool(running)
            running.append(instruction.id)
    computation.arrange(order.values())
    return overlaps


def _inlined(computation: Computation, start: Message, result_id: int) -> list[Message]:
    """What an async-start runs, for the main stream. That saves two waits between streams."""
    (wrapper,) = computation.module.callees(start)
    (body,) = computation.module.callees(wrapper.root)
    arguments = [start.operand_ids[x.parameter_number] for x in wrapper.operands(wrapper.root)]
    ids, copies = {}, []
    for instruction in body.instructions:
        if instruction.opcode == "parameter":
            ids[instruction.id] = arguments[instruction.parameter_number]
            continue
        copy = schema.Instruction()
        copy.CopyFrom(instruction)
        computation.adopt(copy)
        copy.operand_ids[:] = [ids[id] for id in instruction.operand_ids]
        copy.control_predecessor_ids[:] = start.control_predecessor_ids
        if instruction.id == body.proto.root_id:
            copy.id = result_id
        ids[instruction.id] = copy.id
        copies.append(copy)
    return copies


def _remove_barriers_on_other_streams(module: Module) -> None:
    """They have done their job. XLA removes only the main thread's, and can't compile the rest."""
    for computation in module.reachable():
        if computation.proto.execution_thread in ("", "main"):
            continue
        sources: dict[int, int] = {}
        for x in computation.instructions:
            if x.opcode == "opt-barrier":
                sources[x.id] = sources.get(x.operand_ids[0], x.operand_ids[0])
        computation.redirect(sources)


def _put_on_collective_stream(instruction: Message) -> None:
    instruction.frontend_attributes.map.update({_STREAM: "collective", "inlineable": "false"})
    instruction.ClearField("backend_config")  # it described the collective that was there
    instruction.ClearField("backend_config_payload")
