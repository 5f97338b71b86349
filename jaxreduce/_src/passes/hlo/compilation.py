"""What the pass does to one program, and what it remembers of that."""

import dataclasses
import json
from collections.abc import Callable, Sequence

from jax.extend.mlir import ir

from jaxreduce._src.core.digests import digest
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import divergence
from jaxreduce._src.passes.hlo.late.deciding import Collective, Decider, Decision, Operand
from jaxreduce._src.passes.hlo.late.rewriting import Rewriter
from jaxreduce._src.passes.hlo.schedule import guards, overlapping, streams, work


@dataclasses.dataclass(eq=False)
class Compilation:
    decider: Decider | None  # None if jaxreduce is not enabled, and only its own calls are moved
    source: ir.Module
    devices: Sequence[int]
    needs_guards: bool
    has_streams: bool
    has_one_stream: bool  # for all collectives
    can_overlap: bool
    collectives: list[Collective] = dataclasses.field(default_factory=list)
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    error: BaseException | None = None  # for the user; XLA would turn it into one of its own
    failure: str | None = "XLA did not run jaxreduce's pass"  # why the program is unchanged

    def edits(self) -> dict[str, Callable[[Module], None]]:
        """By the name of their stage in XLA's pipeline.

        After the scheduler, XLA has combined, laid out and ordered its collectives, and we keep
        all that. Before it, a collective's neighbours would still be plain instructions.
        """
        return {"POST_SCHEDULER": self.rewrite}

    def rewrite(self, module: Module) -> None:
        ranks_part = divergence.is_possible(module, self.devices, self.source)
        if self.decider:
            obstacle = divergence.REASON if ranks_part else None
            needs_roles = bool(self.decider.settings.options.compression)
            Rewriter(module, len(self.devices), obstacle, needs_roles=needs_roles).run(self._decide)
        if self.has_streams:
            if self.can_overlap:
                overlapping.overlap_api_calls(module)
            streams.arrange(
                module, can_overlap=self.can_overlap, has_one_stream=self.has_one_stream
            )
        if self.needs_guards:
            guards.add(module, can_meet=not (ranks_part or work.has_receives(module)))

    def transform(self, stage: str, module: Module) -> bytes | None:
        """The new program. If the pass fails, XLA keeps the old one, which is still right."""
        if not (edit := self.edits().get(stage)):
            return None
        try:
            edit(module)
            serialized = module.serialize()
        except Exception as error:
            self.failure = f"jaxreduce's pass failed with {error!r}"
            return None
        except BaseException as interruption:
            self.error = interruption
            return None
        if edit == self.rewrite:
            self.failure = None
        return serialized

    def note(self) -> bytes:
        """What the persistent cache stores under JAX's own key."""
        return json.dumps(self.collectives).encode()

    def replay(self, note: bytes) -> None:
        """Decides again for a stored program, which also sets up its communicators."""
        self.forget()
        self._decide(
            [
                Collective(operation, groups, [Operand(*x) for x in operands], obstacle)
                for operation, groups, operands, obstacle in json.loads(note)
            ]
        )

    def forget(self) -> None:
        self.collectives, self.decisions = [], []

    def key_suffix(self) -> str:
        """Tells apart the executables that one program has under different decisions."""
        return digest(self.decisions)

    def _decide(self, collectives: Sequence[Collective]) -> list[Decision]:
        if not self.decider:  # a stored program with only API calls
            return []
        try:
            decisions = self.decider.decide(collectives)
        except Exception as error:
            self.error = error
            raise
        self.collectives += collectives
        self.decisions += decisions
        return decisions
