"""What HLO's shapes say about the arrays in memory."""

import math
from collections.abc import Sequence

import jax
import numpy as np

from jaxreduce._src.passes.hlo.ir import schema
from jaxreduce._src.passes.hlo.ir.schema import Message

_DEVICE_MEMORY = (0, 1, 2)  # the default, the one for collectives, and the one for temporaries


def parts(shape: Message) -> Sequence[Message]:
    """A tuple's elements, or the array itself."""
    return shape.tuple_shapes if shape.element_type == schema.TUPLE else [shape]


def as_tuple(arrays: Sequence[Message]) -> Message:
    return schema.Shape(element_type=schema.TUPLE, tuple_shapes=arrays)


def row_major(element_type: int, lengths: Sequence[int]) -> Message:
    layout = {"minor_to_major": range(len(lengths))[::-1]}
    fixed = [False] * len(lengths)
    return schema.Shape(
        element_type=element_type, dimensions=lengths, is_dynamic_dimension=fixed, layout=layout
    )


def of_type(x: jax.ShapeDtypeStruct) -> Message:
    return row_major(next(n for n, dtype in schema.DTYPES.items() if dtype == x.dtype), x.shape)


def size(shape: Message) -> int:
    return math.prod(shape.dimensions)


def type_of(shape: Message) -> jax.ShapeDtypeStruct:
    """An element type that `why_not_plain` refuses is given as bytes."""
    dtype = schema.DTYPES.get(shape.element_type, np.uint8)
    return jax.ShapeDtypeStruct(tuple(shape.dimensions), dtype)


def why_not_plain(shape: Message) -> str | None:
    """Why a kernel cannot take it as consecutive values in the device's memory."""
    dtype = schema.DTYPES.get(shape.element_type)
    if dtype is None or (dtype.kind != "b" and jax.dtypes.itemsize_bits(dtype) < 8):
        return "its values are not whole bytes"
    if any(shape.is_dynamic_dimension):
        return "its shape is dynamic"
    if shape.layout.tiles or shape.layout.memory_space not in _DEVICE_MEMORY:
        return "it is tiled, or is not in the device's memory"
    return None if size(shape) else "it is empty"


def is_row_major(shape: Message) -> bool:
    return memory_order(shape) == sorted(memory_order(shape))


def long_dimensions(shape: Message) -> list[int]:
    return [d for d, length in enumerate(shape.dimensions) if length > 1]


def memory_order(shape: Message) -> list[int]:
    """The dimensions that are longer than 1, from the outermost in memory to the innermost."""
    return [d for d in reversed(shape.layout.minor_to_major) if shape.dimensions[d] > 1]
