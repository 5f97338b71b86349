"""What the passes that move instructions need to know about them."""

from collections.abc import Sequence

from jaxreduce._src.core import packing
from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo import finding, shapes
from jaxreduce._src.passes.hlo.module import Computation
from jaxreduce._src.passes.hlo.schema import Message

FREE = ("parameter", "constant", "bitcast", "get-tuple-element")  # these only name a value
_NO_WORK = {*FREE, "tuple", "opt-barrier", "after-all", "add-dependency", "async-done"}
_FIXED = {*finding.CONTROL_FLOW, *finding.OPCODES, "async-start"}


def has_work(instructions: Sequence[Message]) -> bool:
    return any(x.opcode not in _NO_WORK and x.custom_call_target != PROLOGUE for x in instructions)


def is_fixed(instruction: Message) -> bool:
    """Whether it may communicate or have a side effect, so that a move stops there."""
    target = instruction.custom_call_target
    is_ours = target.startswith(PREFIX) and target not in finding.LOCAL_TARGETS
    return is_ours or instruction.opcode in _FIXED or instruction.custom_call_has_side_effect


def traffic(computation: Computation, instruction: Message) -> int:
    """The bytes that it reads and writes. An async-start's are touched on another stream."""
    if not has_work([instruction]) or instruction.opcode == "async-start":
        return 0
    touched = [x.shape for x in (instruction, *computation.operands(instruction))]
    return packing.nbytes(shapes.type_of(part) for shape in touched for part in shapes.parts(shape))


def dones_by_start(computation: Computation) -> dict[int, Message]:
    return {x.operand_ids[0]: x for x in computation.instructions if x.opcode == "async-done"}
