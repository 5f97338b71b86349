"""The integers that a partitioned program computes from a device's number and from constants."""

import numpy as np

from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message

# With a constant, these take a device's number to its place on a mesh axis.
TO_A_PLACE: dict[str, np.ufunc] = {
    "divide": np.floor_divide,
    "remainder": np.remainder,
    "and": np.bitwise_and,
    "shift-right-logical": np.right_shift,
}
COPYING = ("convert", "bitcast", "reshape", "broadcast")  # of one integer
_ARITHMETIC = TO_A_PLACE | {"add": np.add, "multiply": np.multiply}


def in_constant(constant: Message) -> tuple[int, ...]:
    """Its entries, if they can take part in an index."""
    shape = constant.shape
    if constant.opcode != "constant" or shape.element_type not in schema.INDICES:
        return ()
    literal = schema.Literal.FromString(constant.literal)
    entries = (*literal.s32s, *literal.s64s, *literal.u32s, *literal.u64s)
    return entries if len(shape.dimensions) < 2 and all(0 <= x < 2**31 for x in entries) else ()


def on_each_device(computation: Computation, x: Message, partitions: int) -> np.ndarray | None:
    """The values of one integer. None if they are not known, or if 31 bits might not hold them."""
    if x.shape.element_type not in schema.INDICES or shapes.size(x.shape) != 1:
        return None
    if entries := in_constant(x):
        return np.full(partitions, entries[0])
    if x.opcode == "partition-id":
        return np.arange(partitions)
    if x.opcode not in (*COPYING, *_ARITHMETIC, "clamp", "dynamic-slice"):
        return None
    operands = computation.operands(x)
    if x.opcode == "dynamic-slice":
        table = in_constant(operands[0])
        starts = on_each_device(computation, operands[-1], partitions) if table else None
        return None if starts is None else np.take(table, starts, mode="clip")
    values = [
        y for y in (on_each_device(computation, y, partitions) for y in operands) if y is not None
    ]
    if len(values) < len(operands) or (x.opcode in ("divide", "remainder") and not values[1].all()):
        return None
    if x.opcode in COPYING:
        return values[0]
    if x.opcode == "clamp":
        return np.clip(values[1], values[0], values[2])
    result = _ARITHMETIC[x.opcode](*values)
    return result if result.max() < 2**31 else None


def of_a_parameter(body: Computation, x: Message) -> tuple[int, int, int] | None:
    """The number of an int32 parameter, and `first` and `step` if x is first + step * parameter."""
    if x.shape.element_type != schema.S32 or x.shape.dimensions:
        return None
    if x.opcode == "parameter":
        return x.parameter_number, 0, 1
    if x.opcode in ("add", "subtract"):
        sign, (left, right) = 1 if x.opcode == "add" else -1, body.operands(x)
        if (fixed := in_constant(left)) and (inner := of_a_parameter(body, right)):
            return inner[0], fixed[0] + sign * inner[1], sign * inner[2]
        if (fixed := in_constant(right)) and (inner := of_a_parameter(body, left)):
            return inner[0], inner[1] + sign * fixed[0], inner[2]
    return None
