"""Follows each value of a compiled program back to what computed it, as the jaxpr pass does."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxreduce._src.passes import origins
from jaxreduce._src.passes.hlo import finding, schema, shapes
from jaxreduce._src.passes.hlo.module import Computation, Module
from jaxreduce._src.passes.hlo.schema import Message
from jaxreduce._src.passes.origins import Origin
from jaxreduce._src.passes.where import Role

Value = Any  # an Origin, or a tuple of values. One Origin can stand for a whole tuple.

_STACKING = {"concatenate", "pad", "dynamic-update-slice", "scatter"}
_LINEAR = _STACKING | {
    *("add", "subtract", "multiply", "divide", "negate", "select", "convert", "reduce-precision"),
    *("bitcast", "reshape", "transpose", "reverse", "broadcast", "slice", "dynamic-slice"),
    *("gather", "reduce", "reduce-window", "select-and-scatter", "dot", "convolution"),
}
# Each result is made of the operand in its place.
_MOVES = {*finding.OPCODES, "copy", "opt-barrier"}
_MATMUL_LIBRARIES = ("__cublas", "__cudnn$conv", "__onednn$matmul", "__onednn$conv")
_INEXACT = {number for number, dtype in schema.DTYPES.items() if jnp.issubdtype(dtype, jnp.inexact)}


class Provenance:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._values: dict[int, Value] = {}  # by instruction, over all the calls that reach it
        self._run = functools.cache(self._run_uncached)
        self._run(module.entry, ())

    def role(self, operand: Message, metadata: Message) -> Role:
        """Of one operand of a sum."""
        origin, backward = _greatest(self._values[operand.id]), _is_backward(metadata)
        total = origins.of_result([origin], [origin], makes=None, is_linear=True, backward=backward)
        return origins.role_of(total, backward=backward)

    def _run_uncached(self, computation: Computation, inputs: tuple[Value, ...]) -> Value:
        values: dict[int, Value] = {}
        for instruction in computation.instructions:
            if instruction.opcode == "parameter":
                value = inputs[instruction.parameter_number] if inputs else Origin.UNKNOWN
            else:
                operands = tuple(values[id] for id in instruction.operand_ids)
                value = self._evaluate(computation, instruction, operands)
            values[instruction.id] = value
            self._values[instruction.id] = _join(self._values.get(instruction.id, value), value)
        return values[computation.proto.root_id]

    def _evaluate(
        self, computation: Computation, instruction: Message, operands: tuple[Value, ...]
    ) -> Value:
        opcode, callees = instruction.opcode, self._module.callees(instruction)
        if opcode == "tuple":
            return operands
        if opcode == "get-tuple-element":
            return _element(operands[0], instruction.tuple_index)
        if opcode in ("async-done", "async-update"):
            return operands[0]
        if opcode in ("fusion", "call", "async-start"):
            return self._run(callees[0], operands)
        if opcode == "conditional":
            branches = zip(callees, operands[1:], strict=True)
            return functools.reduce(_join, [self._run(branch, (x,)) for branch, x in branches])
        if opcode == "while":
            (body, condition), (carry,) = callees, operands
            while carry != (carry := _join(carry, self._run(body, (carry,)))):
                pass
            self._run(condition, (carry,))
            return carry
        if opcode in _MOVES and len(operands) == len(shapes.parts(instruction.shape)):
            return operands[0] if len(operands) == 1 else operands
        if opcode in _MOVES:
            return operands[0]
        return _of_arithmetic(instruction, computation.operands(instruction), operands)


def _of_arithmetic(
    instruction: Message, operands: Sequence[Message], values: Sequence[Value]
) -> Origin:
    pairs = [(x.shape, _greatest(value)) for x, value in zip(operands, values, strict=True)]
    data = [(shape, origin) for shape, origin in pairs if shape.element_type in _INEXACT] or pairs
    least = 0 if instruction.opcode in _STACKING else shapes.size(instruction.shape)
    makes = _makes(instruction, operands)
    return origins.of_result(
        [origin for _, origin in data],
        [origin for shape, origin in data if shapes.size(shape) >= least],
        makes=makes,
        is_linear=instruction.opcode in _LINEAR or bool(makes) or _is_collective(instruction),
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
    is_matmul = target.startswith(_MATMUL_LIBRARIES) or target.endswith("_matmul")
    return Origin.MATMUL if is_matmul or opcode in ("convolution", "ragged-dot") else None


def _is_collective(instruction: Message) -> bool:
    return instruction.custom_call_target in finding.API_TARGETS


def _is_backward(metadata: Message) -> bool:
    """Whether it is part of a backward pass, and not a recomputation within one."""
    return "transpose(" in metadata.op_name.rpartition("rematted_computation")[2]


def _element(value: Value, index: int) -> Value:
    return value[index] if isinstance(value, tuple) else value


def _greatest(value: Value) -> Origin:
    if isinstance(value, tuple):
        return max(map(_greatest, value), default=Origin.CONSTANT)
    return value


def _join(a: Value, b: Value) -> Value:
    lengths = [len(value) for value in (a, b) if isinstance(value, tuple)]
    if not lengths:
        return max(a, b)
    return tuple(_join(_element(a, i), _element(b, i)) for i in range(lengths[0]))
