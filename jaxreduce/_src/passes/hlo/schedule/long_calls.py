"""Calls over PCIe that take far longer than XLA's scheduler expects.

It gives each sum about one matmul to hide behind, and delays the gradients to that end. A slow link
would then idle for most of the backward pass.
"""

from collections.abc import Mapping
from typing import NamedTuple

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import COLLECTIVES
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.schedule import moving, work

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
        if not (work.is_our_start(computation, start) and work.calls_of(computation, start)):
            continue
        body, call = work.body_of(computation, start), work.calls_of(computation, start)[0]
        size = max(
            packing.nbytes(map(shapes.type_of, side))
            for side in ([x.shape for x in body.operands(call)], shapes.parts(call.shape))
        )
        if size >= _LONG_BYTES and module.attributes(call).get("over_pcie"):
            is_sum = call.custom_call_target.endswith(_SUMS)
            found[start.id] = LongCall(body, module.config(call), size, is_sum)
    return found


def widen_windows(computation: Computation, calls: Mapping[int, LongCall]) -> None:
    """Starts each sum as early as its operand allows, and ends it as late as is of use."""
    sums = {id: call for id, call in calls.items() if call.is_sum}
    if not sums:
        return
    schedule, dones = moving.Schedule(computation, passing=sums), work.dones_by_start(computation)
    moves = [schedule.way_up(id, schedule.is_needed_only_by) for id in sorted(sums)]
    for move in sorted(moves, key=lambda move: (move.slot, len(move.ids))):
        schedule.move_up(move)
    delays = {dones[id].id: _SLOWDOWN * call.size for id, call in sums.items()}
    computation.arrange(schedule.delaying(delays))
