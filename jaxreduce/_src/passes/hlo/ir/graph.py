"""Who uses and who needs each value of a computation that has not been scheduled."""

import collections
import functools
import itertools
import math
import operator
from collections.abc import Container, Iterator, Sequence

from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

_HARMLESS_ATTRIBUTES = {"is_spmd_generated"}
_DEPTH_OF_A_LIBRARY_CALL = 1024  # an attention's or a convolution's, taken for a matmul


class Graph:
    def __init__(self, computation: Computation, partitions: int) -> None:
        self.computation, self.partitions = computation, partitions
        self.instructions = computation.instructions
        self.users = collections.defaultdict[int, list[Message]](list)  # once for each use
        self._ordered: set[int] = set()  # by control edges
        for x in self.instructions:
            for id in x.operand_ids:
                self.users[id].append(x)
            if x.control_predecessor_ids:
                self._ordered |= {x.id, *x.control_predecessor_ids}
        self.position = {x.id: i for i, x in enumerate(self.instructions)}
        self.collectives = [x for x in self.instructions if x.opcode in finding.OPCODES]
        self._added: list[tuple[int, int]] = []  # whatever needs the first bit needs the others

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

    def is_free(self, x: Message) -> bool:
        """Whether the user has left it to XLA when and where it runs."""
        is_marked = not _HARMLESS_ATTRIBUTES.issuperset(x.frontend_attributes.map)
        return not (is_marked or x.id in self._ordered or shapes.why_not_plain(x.shape))

    def flops(self, x: Message) -> int:
        """Roughly, and 0 unless it is a long computation such as a matmul."""
        values = sum(map(shapes.size, shapes.parts(x.shape)))
        if x.opcode == "dot":
            lengths = self.operands(x)[0].shape.dimensions
            contracted = x.dot_dimension_numbers.lhs_contracting_dimensions
            return 2 * values * math.prod(lengths[d] for d in contracted)
        is_long = x.opcode in ("convolution", "ragged-dot") or (
            x.opcode == "custom-call" and not finding.communicates(x)
        )
        return 2 * values * _DEPTH_OF_A_LIBRARY_CALL * is_long

    @functools.cached_property
    def work(self) -> list[Message]:
        return [*filter(self.flops, self.instructions)]

    def needs(self, later: Message, earlier: Message) -> bool:
        """`earlier` is a collective or is among `work`. Each of those needs itself."""
        found = self._needed[later.id]
        while True:
            added = (others for bit, others in self._added if found & bit)
            if found == (found := functools.reduce(operator.or_, added, found)):
                return bool(found & self._bits[earlier.id])

    def follows(self, later: Message, earlier: Message) -> bool:
        """The same for the program as it was given."""
        return bool(self._needed[later.id] & self._bits[earlier.id])

    def waiting_for_no_more(
        self, values: Sequence[Message], than: Message, among: Sequence[Message]
    ) -> list[Message]:
        """Those that follow none of these collectives, unless the other instruction does too."""
        more = sum(self._bits[x.id] for x in among) & ~self._needed[than.id]
        return [x for x in values if not self._needed[x.id] & more]

    def add_need(self, collective: Message, value: Message) -> None:
        self._added.append((self._bits[collective.id], self._needed[value.id]))

    def carried(self, x: Message) -> Message | None:
        """If it is a part of a loop's state: what takes its place in the next turn."""
        root = self.computation.root
        if x.opcode != "get-tuple-element" or root.opcode != "tuple":
            return None
        (state,) = self.operands(x)
        if state.opcode != "parameter" or x.tuple_index >= len(root.operand_ids):
            return None
        return self.computation[root.operand_ids[x.tuple_index]]

    @functools.cached_property
    def _bits(self) -> dict[int, int]:
        return {x.id: 1 << i for i, x in enumerate([*self.collectives, *self.work])}

    @functools.cached_property
    def _needed(self) -> dict[int, int]:
        needed: dict[int, int] = {}
        for x in self.instructions:
            before = (
                needed[id] for id in itertools.chain(x.operand_ids, x.control_predecessor_ids)
            )
            needed[x.id] = functools.reduce(operator.or_, before, self._bits.get(x.id, 0))
        return needed


def computations(module: Module) -> Iterator[Computation]:
    """The entry, its loops and its branches. A function that is still there runs somewhere else."""
    found = [module.entry]
    for computation in found:
        yield computation
        for x in computation.instructions:
            if x.opcode in ("while", "conditional") and not x.frontend_attributes.map:
                found += [callee for callee in module.callees(x) if callee not in found]


def is_matrix_product(x: Message) -> bool:
    """By now XLA has reshaped the operands of every matmul without a batch into matrices."""
    numbers = x.dot_dimension_numbers
    return (
        x.opcode == "dot"
        and len(x.shape.dimensions) == 2
        and len(numbers.lhs_contracting_dimensions) == 1
        and not numbers.lhs_batch_dimensions
    )


def contracted(dot: Message) -> tuple[int, int]:
    """The dimension of each matrix."""
    numbers = dot.dot_dimension_numbers
    return numbers.lhs_contracting_dimensions[0], numbers.rhs_contracting_dimensions[0]


def why_not_for_the_gemm(graph: Graph, dot: Message, types: set[int]) -> str | None:
    """`types` are those that its product or its gathered operand passes through."""
    operands = graph.operands(dot)
    if not is_matrix_product(dot) or any(len(x.shape.dimensions) != 2 for x in operands):
        return "its matmul has a batch, or multiplies a vector"
    half = operands[0].shape.element_type
    if half not in schema.HALVES or operands[1].shape.element_type != half:
        return "its matmul's operands are not both bfloat16 or both float16"
    if not types <= {half, schema.F32}:
        return "it is cast through a type that the kernel does not compute in"
    if dot.precision_config.algorithm:
        return "its matmul's precision names an algorithm"
    if not graph.is_free(dot) or any(shapes.why_not_plain(x.shape) for x in operands):
        return "its matmul is annotated, or is not in the device's memory"
    return None
