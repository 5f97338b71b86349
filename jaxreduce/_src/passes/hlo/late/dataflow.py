"""Follows some fact about each value through a program's tuples, calls, branches and loops."""

import abc
import functools
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

Fact = TypeVar("Fact", bound=Hashable)
Value = Any  # a fact, or a tuple of values. One fact can stand for a whole tuple.


class Dataflow(abc.ABC, Generic[Fact]):
    """A fact is no tuple, and repeated joins must stop changing it."""

    def __init__(self, module: Module) -> None:
        self.module = module
        self._values: dict[int, Value] = {}  # by instruction, over all the calls that reach it
        self._run = functools.cache(self._run_uncached)
        arguments = range(len(module.entry.proto.program_shape.parameters))
        self._run(module.entry, tuple(map(self.of_argument, arguments)))

    @abc.abstractmethod
    def of_argument(self, number: int) -> Fact: ...

    @abc.abstractmethod
    def of_arithmetic(
        self, computation: Computation, instruction: Message, operands: Sequence[Fact]
    ) -> Fact: ...

    @abc.abstractmethod
    def join(self, first: Fact, second: Fact) -> Fact:
        """Of a value that may be either."""

    def of_collective(self, collective: Message, operand: Fact) -> Fact:
        """Of the result that it makes of one operand."""
        return operand

    def chosen_by(self, value: Value, predicate: Fact) -> Value:
        """Of the result of a branch or a loop."""
        return value

    def __getitem__(self, instruction: Message) -> Fact:
        return self._flat(self._values[instruction.id])

    def join_values(self, first: Value, second: Value) -> Value:
        lengths = [len(value) for value in (first, second) if isinstance(value, tuple)]
        if not lengths:
            return self.join(first, second)
        pairs = ((_element(first, i), _element(second, i)) for i in range(lengths[0]))
        return tuple(self.join_values(*pair) for pair in pairs)

    def _flat(self, value: Value) -> Fact:
        if not isinstance(value, tuple):
            return value
        return functools.reduce(self.join, map(self._flat, value))

    def _run_uncached(self, computation: Computation, inputs: tuple[Value, ...]) -> Value:
        values: dict[int, Value] = {}
        for instruction in computation.instructions:
            if instruction.opcode == "parameter":
                value = inputs[instruction.parameter_number]
            else:
                operands = tuple(values[id] for id in instruction.operand_ids)
                value = self._evaluate(computation, instruction, operands)
            values[instruction.id] = value
            known = self._values.setdefault(instruction.id, value)
            self._values[instruction.id] = (
                value if known is value else self.join_values(known, value)
            )
        return values[computation.proto.root_id]

    def _evaluate(
        self, computation: Computation, instruction: Message, operands: tuple[Value, ...]
    ) -> Value:
        opcode, callees = instruction.opcode, self.module.callees(instruction)
        if opcode == "tuple" and operands:
            return operands
        if opcode == "get-tuple-element":
            return _element(operands[0], instruction.tuple_index)
        if opcode in ("async-done", "async-update", "copy", "opt-barrier"):
            return operands[0]
        if opcode in ("fusion", "call", "async-start"):
            return self._run(callees[0], operands)
        if opcode == "conditional":
            results = (self._run(c, (x,)) for c, x in zip(callees, operands[1:], strict=True))
            return self.chosen_by(functools.reduce(self.join_values, results), operands[0])
        if opcode == "while":
            return self._loop(*callees, *operands)
        if opcode in finding.OPCODES and len(operands) == len(shapes.parts(instruction.shape)):
            results = (self.of_collective(instruction, self._flat(x)) for x in operands)
            return next(results) if len(operands) == 1 else tuple(results)
        return self.of_arithmetic(computation, instruction, [*map(self._flat, operands)])

    def _loop(self, body: Computation, condition: Computation, carry: Value) -> Value:
        while True:
            following = self.chosen_by(self._run(body, (carry,)), self._run(condition, (carry,)))
            if carry == (carry := self.join_values(carry, following)):
                return carry


def _element(value: Value, index: int) -> Value:
    return value[index] if isinstance(value, tuple) else value
