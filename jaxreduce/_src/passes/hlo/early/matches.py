"""What a pattern finds: a collective and a matmul that one call could replace."""

import abc
import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.constants import MAX_PROGRESS_COUNTS
from jaxreduce._src.passes.hlo.early.calling import Caller
from jaxreduce._src.passes.hlo.early.deciding import Candidate
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.deciding import Collective
from jaxreduce._src.planning import fusions
from jaxreduce._src.planning.fusions import Matmul


@dataclasses.dataclass(frozen=True)
class Match(abc.ABC):
    spec: CollectiveSpec
    collectives: Sequence[Message]
    dot: Message
    sent: Message  # the shape of a rank's operand in the collective
    matmul: Matmul
    neighbour = "matmul"

    def candidate(self, collective: Collective, *, is_in_a_loop: bool) -> Candidate:
        return Candidate(collective, self.matmul)

    def claim(self, graph: Graph) -> bool:
        """Notes what the call makes wait for what. False if it would wait for itself."""
        return True

    @abc.abstractmethod
    def replace(self, caller: Caller) -> dict[int, Message | None]:
        """By id, the values that take the place of old instructions. None removes one."""

    def _call(
        self, caller: Caller, operands: Sequence[Message], results: Sequence[Message]
    ) -> list[Message]:
        attributes = {
            "run": np.int64(self.matmul.run),
            "column_major_a": self.matmul.column_major_a,
            "column_major_b": self.matmul.column_major_b,
        }
        return caller.call(
            finding.WITH_A_MATMUL[self.spec],
            operands,
            results,
            attributes,
            scratch=[shapes.row_major(schema.U32, [MAX_PROGRESS_COUNTS])],
            # XLA's scheduler can then count on it to hide other collectives.
            latency_metadata=str(round(1000 * self.matmul.flops / fusions.FLOPS)),
        )
