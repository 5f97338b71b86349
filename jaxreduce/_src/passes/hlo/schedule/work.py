"""What the passes that move instructions need to know about them."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxreduce._src.core import packing
from jaxreduce._src.core.programs import PROLOGUE
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

FREE = ("parameter", "constant", "bitcast", "get-tuple-element")  # these only name a value
_NO_WORK = {*FREE, "tuple", "opt-barrier", "after-all", "add-dependency", "async-done"}


def has_work(instructions: Sequence[Message]) -> bool:
    return any(x.opcode not in _NO_WORK and x.custom_call_target != PROLOGUE for x in instructions)


def is_our_start(computation: Computation, instruction: Message) -> bool:
    """Whether the pass has made it run a call on another stream. A user can choose a stream too."""
    callees = computation.module.callees(instruction)
    return instruction.opcode == "async-start" and all(callee.is_new for callee in callees)


def body_of(computation: Computation, start: Message) -> Computation:
    """What an async-start of ours runs."""
    (wrapper,) = computation.module.callees(start)
    (body,) = computation.module.callees(wrapper.root)
    return body


def calls_of(computation: Computation, start: Message) -> list[Message]:
    """Those that involve other ranks. Between hosts, there may be none."""
    return [*filter(finding.communicates, body_of(computation, start).instructions)]


def groups_of(attributes: Mapping[str, Any]) -> list[tuple[int, ...]]:
    """The devices of a call with these attributes."""
    devices = iter(attributes["devices"])
    return [(*itertools.islice(devices, size),) for size in attributes["group_sizes"]]


def has_receives(module: Module) -> bool:
    """A receive holds up its stream. A call queued there could wait for a later send."""
    return any(x.opcode == "recv" for c in module.reachable() for x in c.instructions)


def traffic(computation: Computation, instruction: Message) -> int:
    """The bytes that it reads and writes. An async-start's are touched on another stream."""
    if not has_work([instruction]) or instruction.opcode == "async-start":
        return 0
    touched = [x.shape for x in (instruction, *computation.operands(instruction))]
    return packing.nbytes(shapes.type_of(part) for shape in touched for part in shapes.parts(shape))


def dones_by_start(computation: Computation) -> dict[int, Message]:
    return {x.operand_ids[0]: x for x in computation.instructions if x.opcode == "async-done"}
