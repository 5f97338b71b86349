"""Starts a large call before an earlier matmul, where XLA's scheduler has left it none to hide behind.

A gather of weights is such a call, and so is the scatter of their gradient, whose matmul goes along.
"""

from collections.abc import Callable

from jaxreduce._src.core import packing
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import moving, work

_LEAST_BYTES = 4 << 20  # of operands and results; a smaller call gains less than its stream costs
_MOST_MATMULS = 12  # that a call moves past, while its result takes up memory
_LIBRARIES = ("__cublas", "__cudnn", f"{PREFIX}ragged_dot")


def hide(computation: Computation, can_span: Callable[[Message, Message], bool]) -> None:
    """`can_span` says whether an async-start may run beside a call of ours."""
    order, dones = computation.instructions, work.dones_by_start(computation)
    starts = [x for x in order if work.is_our_start(computation, x)]
    large = [x for x in starts if _bytes(x) >= _LEAST_BYTES]
    if not large:
        return
    matmuls = {x.id for x in order if _is_matmul(computation, x)}
    ours = {x.id for x in order if finding.communicates(x)} | {x.id for x in starts}
    schedule = moving.Schedule(computation, passing=ours)
    position = {x.id: i for i, x in enumerate(order)}

    def hiding(start: Message) -> set[int]:
        window = order[position[start.id] : position[dones[start.id].id]]
        return {
            x.id for x in window if x.id in matmuls and (x.id not in ours or can_span(start, x))
        }

    covers = {x.id: hiding(x) for x in large}
    taken = {id for ids in covers.values() for id in ids}
    for start in (x for x in large if not covers[x.id]):
        earlier = [x for x in order[: position[start.id]] if x.id in matmuls]
        for matmul in earlier[: -_MOST_MATMULS - 1 : -1]:
            if matmul.id in taken or (matmul.id in ours and not can_span(start, matmul)):
                continue
            limit = schedule.slot_of[matmul.id] - 1
            move = schedule.way_up(start.id, schedule.is_needed_only_by, limit)
            if move.slot == limit and matmul.id not in move.ids and taken.isdisjoint(move.ids):
                schedule.move_up(move)
                taken |= {matmul.id, *move.ids}
                break
    computation.arrange(schedule.order)


def _bytes(start: Message) -> int:
    sides = start.shape.tuple_shapes[:2]
    return packing.nbytes(shapes.type_of(x) for side in sides for x in shapes.parts(side))


def _is_matmul(computation: Computation, x: Message) -> bool:
    if x.opcode == "fusion":
        return any(_is_matmul(c, y) for c in computation.module.callees(x) for y in c.instructions)
    return (
        x.opcode == "dot" or x.custom_call_target.startswith(_LIBRARIES) or finding.has_a_matmul(x)
    )
