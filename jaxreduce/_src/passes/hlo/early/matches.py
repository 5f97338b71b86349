"""What a pattern finds: a collective and a matmul that one call could replace."""

import abc
import dataclasses
from collections.abc import Callable, Sequence

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.planning.fusions import Matmul

# Makes the call, from its operands, the shapes of its results and any attributes. Returns those.
Call = Callable[..., Sequence[Message]]


@dataclasses.dataclass(frozen=True)
class Match(abc.ABC):
    spec: CollectiveSpec
    collectives: Sequence[Message]
    dot: Message
    sent: Message  # the shape of a rank's operand in the collective
    matmul: Matmul

    def claim(self, graph: Graph) -> bool:
        """Notes what the call makes wait for what. False if it would wait for itself."""
        return True

    @abc.abstractmethod
    def replace(self, builder: Builder, call: Call) -> dict[int, Message | None]:
        """By id, the values that take the place of old instructions. None removes one."""
