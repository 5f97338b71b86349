"""Follows each value of a compiled program back to what computed it, as the jaxpr pass does."""

from collections.abc import Sequence

from jaxreduce._src.passes import origins
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.dataflow import Dataflow
from jaxreduce._src.passes.hlo.late.masks import Masks
from jaxreduce._src.passes.origins import Origin
from jaxreduce._src.passes.where import Role

_STACKING = {"concatenate", "pad", "dynamic-update-slice", "scatter"}
_LINEAR = _STACKING | {
    *("add", "subtract", "multiply", "divide", "negate", "select", "convert", "reduce-precision"),
    *("bitcast", "reshape", "transpose", "reverse", "broadcast", "slice", "dynamic-slice"),
    *("gather", "reduce", "reduce-window", "select-and-scatter", "dot", "convolution"),
}
_MATMUL_LIBRARIES = ("__cublas", "__cudnn$conv", "__onednn$matmul", "__onednn$conv")


class Provenance(Dataflow[Origin]):
    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._masks = Masks(module)

    def role(self, operand: Message, metadata: Message) -> Role:
        """Of one operand of a sum."""
        origin, backward = self[operand], _is_backward(metadata)
        total = origins.of_result([origin], [origin], makes=None, is_linear=True, backward=backward)
        role = origins.role_of(total, backward=backward)
        return Role.MOVE if role is not Role.GRADIENT and self._masks.only_moves(operand) else role

    def of_argument(self, number: int) -> Origin:
        return Origin.UNKNOWN

    def join(self, first: Origin, second: Origin) -> Origin:
        return max(first, second)

    def of_arithmetic(
        self, computation: Computation, instruction: Message, operands: Sequence[Origin]
    ) -> Origin:
        if instruction.opcode in finding.OPCODES:  # a ragged exchange, with its tables
            return operands[0]
        given = computation.operands(instruction)
        pairs = [(x.shape, origin) for x, origin in zip(given, operands, strict=True)]
        data = [pair for pair in pairs if pair[0].element_type in schema.INEXACT] or pairs
        least = 0 if instruction.opcode in _STACKING else shapes.size(instruction.shape)
        makes = _makes(instruction, given)
        return origins.of_result(
            [origin for _, origin in data],
            [origin for shape, origin in data if shapes.size(shape) >= least],
            makes=makes,
            is_linear=instruction.opcode in _LINEAR
            or bool(makes)
            or finding.is_api_call(instruction),
            backward=_is_backward(instruction.metadata),
        )


def _makes(instruction: Message, operands: Sequence[Message]) -> Origin | None:
    opcode, name = instruction.opcode, instruction.metadata.op_name
    if opcode == "dot":  # unless it is an inner product, as in a sum of squares
        batch = instruction.dot_dimension_numbers.lhs_batch_dimensions
        return (
            Origin.REDUCTION if len(batch) == len(instruction.shape.dimensions) else Origin.MATMUL
        )
    if opcode == "reduce" and name.endswith("dot_general") and operands[0].opcode != "multiply":
        return Origin.MATMUL  # whose contraction XLA has split
    if opcode in ("reduce", "reduce-window") or name.endswith(("scatter-add", "scatter_add")):
        return Origin.REDUCTION
    target = instruction.custom_call_target
    is_matmul = target.startswith(_MATMUL_LIBRARIES) or target.endswith(("_matmul", "_ragged_dot"))
    is_matmul |= finding.has_a_matmul(instruction) or target == finding.FUSED_SUM
    return Origin.MATMUL if is_matmul or opcode in ("convolution", "ragged-dot") else None


def _is_backward(metadata: Message) -> bool:
    """Whether it is part of a backward pass, and not a recomputation within one."""
    return "transpose(" in metadata.op_name.rpartition("rematted_computation")[2]
