"""What needs what in a computation that has not been scheduled, and what its matmuls are like."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence

from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.ir.uses import Uses
from jaxreduce._src.passes.hlo.late import finding

_HARMLESS_ATTRIBUTES = {"is_spmd_generated"}
_DEPTH_OF_A_LIBRARY_CALL = 1024  # an attention's or a convolution's, taken for a matmul


class Graph(Uses):
    def __init__(self, computation: Computation, partitions: int) -> None:
        super().__init__(computation)
        self.partitions = partitions
        waiting = [x for x in self.instructions if x.control_predecessor_ids]
        self._ordered = {id for x in waiting for id in (x.id, *x.control_predecessor_ids)}
        self.collectives = [x for x in self.instructions if x.opcode in finding.OPCODES]
        self._added: list[tuple[int, int]] = []  # whatever needs the first bit needs the others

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

    def is_ready_for(self, collective: Message, x: Message) -> bool:
        """Whether it follows no collective and no work that this one does not wait for anyway."""
        return not self._needed[x.id] & ~(self._needed[collective.id] ^ self._bits[collective.id])

    def waiting_for_no_more(
        self, values: Sequence[Message], than: Message, among: Sequence[Message]
    ) -> list[Message]:
        """Those that follow none of these collectives, unless the other instruction does too."""
        more = sum(self._bits[x.id] for x in among) & ~self._needed[than.id]
        return [x for x in values if not self._needed[x.id] & more]

    def add_need(self, collective: Message, value: Message) -> None:
        self._added.append((self._bits[collective.id], self._needed[value.id]))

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
