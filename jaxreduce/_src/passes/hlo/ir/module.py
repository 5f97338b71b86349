"""A compiled program as a graph that can be read and edited."""

import functools
import graphlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from jax.extend.mlir import ir

from jaxreduce._src import compat
from jaxreduce._src.passes.hlo.ir import schema
from jaxreduce._src.passes.hlo.ir.schema import Message

_LOCAL_BITS = 32  # an instruction's id is its computation's, followed by its own


class Computation:
    """`instructions` are in the order of the schedule, if there is one."""

    def __init__(self, module: "Module", proto: Message, *, is_new: bool = False) -> None:
        self.module, self.proto, self.is_new, self.is_edited = module, proto, is_new, False
        self._is_unordered = False

    @functools.cached_property
    def _by_id(self) -> dict[int, Message]:
        by_id = {instruction.id: instruction for instruction in self.proto.instructions}
        sequence = self.module.proto.schedule.sequences.get(self.proto.id)
        return {id: by_id[id] for id in sequence.instruction_ids} if sequence else by_id

    @functools.cached_property
    def _unused_ids(self) -> Iterator[int]:
        first = max((id % 2**_LOCAL_BITS + 1 for id in self._by_id), default=0)
        return itertools.count(self.proto.id << _LOCAL_BITS | first)

    @property
    def instructions(self) -> list[Message]:
        return list(self._by_id.values())

    @property
    def root(self) -> Message:
        return self._by_id[self.proto.root_id]

    def __getitem__(self, id: int) -> Message:
        return self._by_id[id]

    def operands(self, instruction: Message) -> list[Message]:
        return [self._by_id[id] for id in instruction.operand_ids]

    def make(self, opcode: str, shape: Message, **fields: Any) -> Message:
        """An instruction that can be added to this computation."""
        return self.adopt(schema.Instruction(opcode=opcode, shape=shape, **fields))

    def adopt(self, instruction: Message) -> Message:
        """Gives it an id here, and a name of its own."""
        instruction.id = next(self._unused_ids)
        instruction.name = self.module.new_name(
            instruction.custom_call_target or instruction.opcode
        )
        instruction.metadata.ClearField("scheduling_name")
        return instruction

    def complete(self, instructions: Sequence[Message]) -> None:
        """Adds these after a new computation's parameters. The last one is its root."""
        self.arrange([*self.instructions, *instructions])
        self.proto.root_id = instructions[-1].id

    def splice(self, replacements: Mapping[int, Sequence[Message]]) -> None:
        """Puts a list of instructions in the place of each of these ids."""
        if replacements:
            self.arrange(
                new for old in self.instructions for new in replacements.get(old.id, [old])
            )

    def arrange(self, instructions: Iterable[Message]) -> None:
        """Sets the schedule. That order takes the place of any control edges that contradict it."""
        placed: dict[int, Message] = {}
        for instruction in instructions:
            if predecessors := instruction.control_predecessor_ids:
                predecessors[:] = [id for id in predecessors if id in placed]
            placed[instruction.id] = instruction
        self._by_id, self.is_edited = placed, True

    def redirect(self, moves: Mapping[int, int]) -> None:
        """Removes the instructions with the first ids. Their users get the second instead."""
        for x in self.instructions if moves else ():
            for ids in (x.operand_ids, x.control_predecessor_ids):
                ids[:] = [moves.get(id, id) for id in ids]
        self.proto.root_id = moves.get(self.proto.root_id, self.proto.root_id)
        self.splice(dict.fromkeys(moves, ()))

    def replace_values(self, values: Mapping[int, Message | None], new: Sequence[Message]) -> None:
        """Before there is a schedule. Each of `values` is among `new`, and takes over an old id.

        None removes an instruction.
        """
        ids = {x.id: id for id, x in values.items() if x}
        for id in values:
            del self._by_id[id]
        for x in new:
            x.id, x.operand_ids[:] = ids.get(x.id, x.id), [ids.get(id, id) for id in x.operand_ids]
            self._by_id[x.id] = x
        self.is_edited = self._is_unordered = True

    def store(self) -> None:
        """Writes the edits to the proto."""
        if self._is_unordered:
            needs = {x.id: [*x.operand_ids, *x.control_predecessor_ids] for x in self.instructions}
            self.arrange(
                map(self._by_id.__getitem__, graphlib.TopologicalSorter(needs).static_order())
            )
        instructions = self.instructions
        self.proto.ClearField("instructions")
        self.proto.instructions.extend(instructions)
        if self.module.proto.HasField("schedule"):
            self.module.proto.schedule.sequences[self.proto.id].instruction_ids[:] = self._by_id


class Module:
    def __init__(self, serialized: bytes) -> None:
        self.proto = schema.Module.FromString(serialized)
        self._computations = {c.id: Computation(self, c) for c in self.proto.computations}
        self._new_ids = itertools.count(max(self._computations) + 1)
        self._new_names = itertools.count()
        self._stage = "jr" if self.proto.HasField("schedule") else "jre"  # each has its own names
        self.entry = self._computations[self.proto.entry_computation_id]

    def callees(self, instruction: Message) -> list[Computation]:
        return [self._computations[id] for id in instruction.called_computation_ids]

    def reachable(self) -> list[Computation]:
        """The entry and what it calls, directly or not. Each comes after those that it calls."""
        found: dict[Computation, None] = {}
        path = [(self.entry, self._all_callees(self.entry))]
        while path:
            if callee := next((c for c in path[-1][1] if c not in found), None):
                path.append((callee, self._all_callees(callee)))
            else:
                found[path.pop()[0]] = None
        return list(found)

    def _all_callees(self, computation: Computation) -> Iterator[Computation]:
        for instruction in computation.instructions:
            for id in instruction.called_computation_ids:
                yield self._computations[id]

    def new_name(self, stem: str) -> str:
        return f"{stem}.{self._stage}{next(self._new_names)}"

    def new_computation(
        self, parameters: Sequence[Message], result: Message, thread: str
    ) -> Computation:
        """From these shapes to that one. It has its parameters, and is yet to be completed."""
        id, name = next(self._new_ids), self.new_name("computation")
        proto = schema.Computation(id=id, name=name, execution_thread=thread)
        computation = self._computations[id] = Computation(self, proto, is_new=True)
        computation.arrange(
            [
                computation.make("parameter", shape, parameter_number=number)
                for number, shape in enumerate(parameters)
            ]
        )
        proto.program_shape.parameters.extend(parameters)
        proto.program_shape.parameter_names.extend(p.name for p in computation.instructions)
        proto.program_shape.result.CopyFrom(result)
        return computation

    def config(self, instruction: Message) -> str:
        """Its backend_config, which XLA may keep in a table."""
        payload = instruction.backend_config_payload
        shared = self.proto.payloads[payload.id] if payload.HasField("id") else b""
        return (instruction.backend_config or payload.value or shared).decode()

    def trip_count(self, instruction: Message) -> int | None:
        """How often a loop runs its body, if XLA knows."""
        if instruction.opcode != "while":
            return None
        known = json.loads(self.config(instruction) or "{}").get("known_trip_count")
        return None if known is None else int(known.get("n", 0))

    def attributes(self, call: Message) -> dict[str, Any]:
        """Those of a call of ours, which XLA's FFI keeps in MLIR's syntax. An array is a list."""
        return dict(_plain(ir.Attribute.parse(self.config(call) or "{}", self._mlir_context)))

    @functools.cached_property
    def _mlir_context(self) -> ir.Context:
        return ir.Context()

    def source(self, metadata: Message) -> str:
        """The innermost line behind an instruction that is not in JAX or jaxreduce."""
        for file, line in self._frames(metadata):
            if file and compat.is_user_file(file):
                return f"{os.path.basename(file)}:{line}"
        return "?"

    def _frames(self, metadata: Message) -> Iterator[tuple[str, int]]:
        index, id = self.proto.stack_frame_index, metadata.stack_frame_id
        while 0 < id <= len(index.stack_frames):
            frame = index.stack_frames[id - 1]
            location = index.file_locations[frame.file_location_id - 1]
            yield index.file_names[location.file_name_id - 1], location.line
            id = frame.parent_frame_id
        yield metadata.source_file, metadata.source_line

    def serialize(self) -> bytes:
        """Leaves out the computations that nothing calls any more. No edit may follow."""
        self._keep_memory_spaces()
        computations = [self._with_every_frame(), *self.reachable()]
        for computation in computations:
            if computation.is_edited:
                computation.store()
        for id in self._computations.keys() - {c.proto.id for c in computations}:
            if id in self.proto.schedule.sequences:
                del self.proto.schedule.sequences[id]
        self.proto.ClearField("computations")
        self.proto.computations.extend(computation.proto for computation in computations)
        return self.proto.SerializeToString()

    def _with_every_frame(self) -> Computation:
        """XLA renumbers the stack frames as it meets them, but keeps its old table of them.

        This computation makes it meet them in their old order. Nothing calls it, so XLA drops it.
        """
        nothing = schema.Shape(element_type=schema.TUPLE)
        unused = self.new_computation([], nothing, self.entry.proto.execution_thread)
        ids = range(len(self.proto.stack_frame_index.stack_frames) + 1)
        unused.complete(
            [unused.make("tuple", nothing, metadata={"stack_frame_id": id}) for id in ids]
        )
        return unused

    def _keep_memory_spaces(self) -> None:
        """XLA forgets the entry's layout, and takes it from the parameters and the root instead."""
        signature, entry = self.proto.host_program_shape, self.entry
        _copy_memory_spaces(signature.result, entry.root.shape)
        for x in entry.instructions:
            if x.opcode == "parameter":
                _copy_memory_spaces(signature.parameters[x.parameter_number], x.shape)


def _plain(attribute: Any) -> Any:
    fields = attribute  # whose stubs lack its iteration
    if isinstance(attribute, ir.DictAttr):
        return {x.name: _plain(x.attr) for x in fields}
    return attribute.value if hasattr(attribute, "value") else [*attribute]


def _copy_memory_spaces(source: Message, target: Message) -> None:
    if source.layout.memory_space:
        target.layout.memory_space = source.layout.memory_space
    for pair in zip(source.tuple_shapes, target.tuple_shapes, strict=True):
        _copy_memory_spaces(*pair)
