"""Who uses each value of a computation."""

import collections
from collections.abc import Container

from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message


class Uses:
    """As they are when it is made."""

    def __init__(self, computation: Computation) -> None:
        self.computation, self.instructions = computation, computation.instructions
        self.position = {x.id: i for i, x in enumerate(self.instructions)}
        self.users = collections.defaultdict[int, list[Message]](list)  # once for each use
        for x in self.instructions:
            for id in x.operand_ids:
                self.users[id].append(x)

    def operands(self, x: Message) -> list[Message]:
        return self.computation.operands(x)

    def only_user(self, x: Message) -> Message | None:
        """None if the computation returns it, too."""
        users = self.users[x.id]
        return users[0] if len(users) == 1 and x.id != self.computation.proto.root_id else None

    def path_to(self, x: Message, opcodes: Container[str]) -> list[Message]:
        """From the nearest instruction with another opcode, along first operands."""
        path = [x]
        while path[0].opcode in opcodes:
            path.insert(0, self.operands(path[0])[0])
        return path

    def carried(self, x: Message) -> Message | None:
        """If it is a part of a loop's state: what takes its place in the next turn."""
        root = self.computation.root
        if x.opcode != "get-tuple-element" or root.opcode != "tuple":
            return None
        (state,) = self.operands(x)
        if state.opcode != "parameter" or x.tuple_index >= len(root.operand_ids):
            return None
        return self.computation[root.operand_ids[x.tuple_index]]
