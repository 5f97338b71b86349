"""What the pass does to one program, and what it remembers of that."""

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator, Sequence

from jax.extend.mlir import ir

from jaxreduce._src.core.digests import digest
from jaxreduce._src.passes.hlo.early import deciding, fusing, signature
from jaxreduce._src.passes.hlo.early.deciding import Candidate
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import divergence
from jaxreduce._src.passes.hlo.late.deciding import Collective, Decider, Decision
from jaxreduce._src.passes.hlo.late.rewriting import Rewriter
from jaxreduce._src.passes.hlo.schedule import guards, overlapping, streams, work
from jaxreduce._src.planning.plans import Launch

_NOT_RUN = "XLA did not run jaxreduce's pass"


@dataclasses.dataclass(eq=False)
class Compilation:
    decider: Decider | None  # None if jaxreduce is not enabled, and only its own calls are moved
    source: ir.Module
    devices: Sequence[int]
    is_for_gpus: bool
    has_streams: bool
    has_one_stream: bool  # for all collectives
    can_overlap: bool
    shares_gpus: bool
    fuses: bool
    collectives: list[Collective] = dataclasses.field(default_factory=list)
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    candidates: list[Candidate] = dataclasses.field(default_factory=list)
    fusions: list[Launch] = dataclasses.field(default_factory=list)  # one for each candidate
    fusing_obstacle: str | None = None  # why the earlier stage could not edit the program
    error: BaseException | None = None  # for the user; XLA would turn it into one of its own
    failure: str | None = _NOT_RUN  # why the program is unchanged

    def edits(self) -> dict[str, Callable[[Module], None]]:
        """By the name of their stage in XLA's pipeline.

        After the scheduler, XLA has combined, laid out and ordered its collectives, and we keep
        all that. Before it, a collective's neighbours are still plain instructions.
        """
        early = {"PRE_SCHEDULER": self.fuse} if self.fuses else {}
        return early | {"POST_SCHEDULER": self.rewrite}

    def fuse(self, module: Module) -> None:
        assert self.decider
        self.fusing_obstacle = signature.why_not_kept(module)
        if self.fusing_obstacle:
            return
        if not (self.decider.refusal or divergence.is_possible(module, self.devices, self.source)):
            fusing.Fuser(module, self.decider).run(self._decide_fusions)
        signature.keep(module)

    def rewrite(self, module: Module) -> None:
        # The early stage has ruled that out if it has fused, and could see into its calls.
        has_fused = any(launch.fused for launch in self.fusions)
        ranks_part = not has_fused and divergence.is_possible(module, self.devices, self.source)
        if self.fusing_obstacle:
            fusing.note_on_large_calls(module, self.fusing_obstacle)
        if self.decider:
            obstacle = divergence.REASON if ranks_part else None
            needs_roles = bool(self.decider.settings.options.compressions)
            Rewriter(
                module,
                len(self.devices),
                obstacle,
                needs_roles=needs_roles,
                fuses=self.fuses,
                is_for_gpus=self.is_for_gpus,
            ).run(self._decide)
        if self.has_streams:
            if self.can_overlap:
                overlapping.overlap_api_calls(module)
            streams.arrange(
                module,
                can_overlap=self.can_overlap,
                has_one_stream=self.has_one_stream,
                shares_gpus=self.shares_gpus,
                hides=self.fuses,
            )
        if self.is_for_gpus:
            guards.add(module, can_meet=not (ranks_part or work.has_receives(module)))

    def transform(self, stage: str, module: Module) -> bytes | None:
        """The new program. If a stage fails, XLA keeps the old one, and no later stage runs."""
        if (
            not (edit := self.edits().get(stage))
            or self.error
            or self.failure not in (None, _NOT_RUN)
        ):
            return None
        try:
            edit(module)
            if edit == self.fuse and self.fusing_obstacle:
                return None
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
        return json.dumps([self.candidates, self.collectives]).encode()

    def replay(self, note: bytes) -> None:
        """Decides again for a stored program, which also sets up its communicators."""
        self.forget()
        candidates, collectives = json.loads(note)
        self._decide_fusions([*map(Candidate.from_json, candidates)])
        self._decide([*map(Collective.from_json, collectives)])

    def forget(self) -> None:
        self.collectives, self.decisions, self.candidates, self.fusions = [], [], [], []

    def key_suffix(self) -> str:
        """Tells apart the executables that one program has under different decisions."""
        return digest(self.fusions, self.decisions)

    def _decide(self, collectives: Sequence[Collective]) -> list[Decision]:
        if not self.decider:  # a stored program with only API calls
            return []
        with self._keeping_errors():
            decisions = self.decider.decide(collectives)
        self.collectives += collectives
        self.decisions += decisions
        return decisions

    def _decide_fusions(self, candidates: Sequence[Candidate]) -> list[Launch]:
        if not (self.decider and candidates):
            return []
        with self._keeping_errors():
            self.candidates, self.fusions = [*candidates], deciding.decide(self.decider, candidates)
        return self.fusions

    @contextlib.contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.error = error
            raise
