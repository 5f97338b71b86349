"""For each value of a partitioned program, the devices that are sure to hold the same."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreduce._src.core.collectives import ALL_GATHER, ALL_REDUCE, PERMUTE
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo.ir import groups, indices, schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.dataflow import Dataflow, Value
from jaxreduce._src.passes.hlo.schedule import work

_OWN_TO_A_DEVICE = ("rng", "rng-get-and-update-state", "infeed", "recv", "recv-done")
_SHARING_TARGETS = {PREFIX + spec.name for spec in (ALL_REDUCE, ALL_GATHER)}


@dataclasses.dataclass(frozen=True)
class _Classes:
    """The devices that are sure to hold the same value have the same label."""

    encoded: bytes
    is_index: bool = False  # the labels are the values
    table: tuple[int, ...] = ()  # the entries of a constant that can take part in an index

    @classmethod
    def of(cls, labels: Any, *, is_index: bool = False) -> "_Classes":
        return cls(np.asarray(labels, np.int64).tobytes(), is_index)

    @classmethod
    def of_keys(cls, keys: Sequence[Any]) -> "_Classes":
        """From any keys, one for each device. Equal classes get equal labels."""
        numbers: dict[Any, int] = {}
        return cls.of([numbers.setdefault(key, len(numbers)) for key in keys])

    @property
    def labels(self) -> np.ndarray:
        return np.frombuffer(self.encoded, np.int64)


class Equality(Dataflow[_Classes]):
    def __init__(self, module: Module, devices: Sequence[int]) -> None:
        self._partitions = {device: partition for partition, device in enumerate(devices)}
        self.everywhere = _Classes.of([0] * len(devices))
        self._nowhere = _Classes.of(range(len(devices)))
        self._join = functools.cache(
            lambda a, b: _Classes.of_keys([*zip(a.labels.tolist(), b.labels.tolist(), strict=True)])
        )
        super().__init__(module)

    def of_choice(self, computation: Computation, instruction: Message) -> _Classes:
        """Of what decides how a loop, a branch or a call goes on."""
        if instruction.opcode == "while":
            return self[self.module.callees(instruction)[1].root]
        is_call = instruction.opcode == "call"
        return self.everywhere if is_call else self[computation.operands(instruction)[0]]

    def join(self, first: _Classes, second: _Classes) -> _Classes:
        return self._join(first, second)

    def chosen_by(self, value: Value, predicate: _Classes) -> Value:
        return self.join_values(value, predicate)

    def of_argument(self, number: int) -> _Classes:
        shardings = self.module.proto.spmd_parameters_shardings
        if number >= len(shardings):
            return self._nowhere
        return _Classes.of(groups.shards(shardings[number], len(self._partitions)))

    def of_collective(self, collective: Message, operand: _Classes) -> _Classes:
        spec = finding.SPECS.get(collective.opcode)
        if spec is PERMUTE:
            labels = np.full(len(self._partitions), -1)
            for pair in collective.source_target_pairs:
                labels[pair.target] = operand.labels[pair.source]
            return _Classes.of(labels)
        if not spec or finding.why_not_global(collective, spec, len(self._partitions)):
            return self._nowhere
        if len(collective.operand_ids) > 1 and spec.is_exchange:  # it mixes its operands
            return self._nowhere
        members = groups.members(collective)
        return self._mixed(operand, members, shares=spec in (ALL_REDUCE, ALL_GATHER))

    def of_arithmetic(
        self, computation: Computation, instruction: Message, operands: Sequence[_Classes]
    ) -> _Classes:
        opcode, target = instruction.opcode, instruction.custom_call_target
        if opcode == "partition-id":
            return dataclasses.replace(self._nowhere, is_index=True)
        if opcode == "constant":
            return dataclasses.replace(self.everywhere, table=indices.in_constant(instruction))
        if index := _index(instruction, operands):
            return index
        joined = functools.reduce(self.join, operands, self.everywhere)
        if target in _SHARING_TARGETS:
            return self._mixed(joined, self._groups_of_call(instruction), shares=True)
        is_own = (
            opcode in _OWN_TO_A_DEVICE
            or opcode.removesuffix("-start") in finding.OPCODES
            or instruction.custom_call_has_side_effect
            or "callback" in target
            or finding.communicates(instruction)
        )
        return self._nowhere if is_own else joined

    def _groups_of_call(self, call: Message) -> list[list[int]]:
        members = work.groups_of(self.module.attributes(call))
        return [[self._partitions[device] for device in group] for group in members]

    def _mixed(self, operand: _Classes, members: list[list[int]], *, shares: bool) -> _Classes:
        """A result follows from the group's operands, and from the rank unless all share it."""
        keys: list[Any] = [*range(len(self._partitions))]
        inputs = _Classes.of_keys([operand.labels[group].tobytes() for group in members]).labels
        for group, label in zip(members, inputs.tolist(), strict=True):
            for rank, partition in enumerate(group):
                keys[partition] = label, None if shares else rank
        return _Classes.of_keys(keys)


def _index(instruction: Message, operands: Sequence[_Classes]) -> _Classes | None:
    """Its values, if it computes one integer from the device's number and from constants."""
    if instruction.shape.element_type not in schema.INDICES or shapes.size(instruction.shape) != 1:
        return None
    match instruction.opcode, operands:
        case opcode, [x] if opcode in indices.COPYING and (x.is_index or x.table):
            return x
        case "dynamic-slice", [x, start] if x.table and start.is_index:
            return _Classes.of(np.take(x.table, start.labels, mode="clip"), is_index=True)
        case opcode, [x, y] if opcode in indices.TO_A_PLACE and x.is_index and any(y.table):
            return _Classes.of(indices.TO_A_PLACE[opcode](x.labels, y.table[0]), is_index=True)
    return None
