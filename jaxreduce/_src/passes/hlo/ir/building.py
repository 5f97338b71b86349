"""Makes new instructions."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message


class Builder:
    """Makes row-major instructions, and keeps them in order."""

    def __init__(self, computation: Computation, metadata: Message) -> None:
        self.computation, self._metadata = computation, metadata
        self.made: list[Message] = []

    def make(self, opcode: str, shape: Message, *operands: Message, **fields: Any) -> Message:
        ids = [x.id for x in operands]
        made = self.computation.make(
            opcode, shape, operand_ids=ids, metadata=self._metadata, **fields
        )
        self.made.append(made)
        return made

    def cast(self, x: Message, element_type: int) -> Message:
        if x.shape.element_type == element_type:
            return x
        return self.make("convert", shapes.row_major(element_type, x.shape.dimensions), x)

    def reshape(self, x: Message, lengths: Sequence[int]) -> Message:
        if [*x.shape.dimensions] == [*lengths]:
            return x
        return self.make("reshape", shapes.row_major(x.shape.element_type, lengths), x)

    def transpose(self, x: Message, order: Sequence[int]) -> Message:
        shape = shapes.row_major(x.shape.element_type, [x.shape.dimensions[d] for d in order])
        return self.make("transpose", shape, x, dimensions=order)

    def slice(self, x: Message, spans: Sequence[range]) -> Message:
        shape = shapes.row_major(x.shape.element_type, [*map(len, spans)])
        fields = [{"start": span.start, "limit": span.stop, "stride": span.step} for span in spans]
        return self.make("slice", shape, x, slice_dimensions=fields)

    def constant(self, value: np.ndarray | np.generic) -> Message:
        """Of int32 or float32."""
        element_type, field = (
            (schema.S32, "s32s") if value.dtype == np.int32 else (schema.F32, "f32s")
        )
        shape = shapes.row_major(element_type, value.shape)
        literal = schema.Literal(shape=shape, **{field: value.ravel().tolist()})
        return self.make("constant", shape, literal=literal.SerializeToString())

    def sum_of_parts(self, x: Message) -> Message:
        """Over the first dimension of a float32 array."""
        zero, called = self.constant(np.float32(0)), [self.adder(schema.F32)]
        shape = shapes.row_major(schema.F32, x.shape.dimensions[1:])
        return self.make("reduce", shape, x, zero, dimensions=[0], called_computation_ids=called)

    def adder(self, element_type: int) -> int:
        """The id of a new computation that adds two values."""
        scalar, thread = shapes.row_major(element_type, ()), self.computation.proto.execution_thread
        adder = self.computation.module.new_computation([scalar] * 2, scalar, thread)
        ids = [parameter.id for parameter in adder.instructions]
        adder.complete([adder.make("add", scalar, operand_ids=ids)])
        return adder.proto.id

    def as_kernel(self, x: Message) -> Message:
        """Makes one of `made` a fusion, as XLA needs after its scheduler."""
        known = {y.id: y for y in self.made}
        given, thread = (
            [known[id].shape for id in x.operand_ids],
            self.computation.proto.execution_thread,
        )
        body, inner = self.computation.module.new_computation(given, x.shape, thread), copy.copy(x)
        inner.operand_ids[:] = [parameter.id for parameter in body.instructions]
        body.complete([body.adopt(inner)])
        called = [body.proto.id]
        fusion = {"opcode": "fusion", "fusion_kind": "kLoop", "called_computation_ids": called}
        x.CopyFrom(
            schema.Instruction(
                id=x.id, name=x.name, shape=x.shape, operand_ids=x.operand_ids, **fusion
            )
        )
        return x

    def elements(self, x: Message) -> Iterator[Message]:
        for i, shape in enumerate(x.shape.tuple_shapes):
            yield self.make("get-tuple-element", shape, x, tuple_index=i)

    def stack(self, matrices: Sequence[Message]) -> Message:
        first, rows = matrices[0].shape, sum(x.shape.dimensions[0] for x in matrices)
        shape = shapes.row_major(first.element_type, (rows, first.dimensions[1]))
        return (
            self.make("concatenate", shape, *matrices, dimensions=[0])
            if matrices[1:]
            else matrices[0]
        )

    def unstack(self, matrix: Message, counts: Sequence[int]) -> Iterator[Message]:
        columns = range(matrix.shape.dimensions[1])
        for start, limit in itertools.pairwise(itertools.accumulate(counts, initial=0)):
            yield self.slice(matrix, [range(start, limit), columns]) if counts[1:] else matrix
