"""What the pass does to one program, and what it remembers of that."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any

from jax.extend.mlir import ir

from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import divergence
from jaxreduce._src.passes.hlo.late.deciding import Decision, Operand, Planner, Request
from jaxreduce._src.passes.hlo.late.rewriting import Rewriter
from jaxreduce._src.passes.hlo.schedule import guards, overlapping, streams, work


@dataclasses.dataclass(eq=False)
class Compilation:
    planner: Planner | None  # None if jaxreduce is not enabled, and only its own calls are moved
    source: ir.Module
    devices: Sequence[int]
    needs_guards: bool
    has_streams: bool
    has_one_stream: bool  # for all collectives
    can_overlap: bool
    requests: list[Request] = dataclasses.field(default_factory=list)
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    error: Exception | None = None  # for the user; XLA would turn it into one of its own
    failure: str | None = "XLA did not run jaxreduce's pass"  # why the program is unchanged

    def rewrite(self, module: Module) -> None:
        ranks_part = divergence.is_possible(module, self.devices, self.source)
        if self.planner:
            self.requests, self.decisions = [], []
            obstacle = divergence.REASON if ranks_part else None
            needs_roles = bool(self.planner.settings.options.compression)
            Rewriter(module, len(self.devices), obstacle, needs_roles=needs_roles).run(self._decide)
        if self.has_streams:
            if self.can_overlap:
                overlapping.overlap_api_calls(module)
            streams.arrange(
                module, can_overlap=self.can_overlap, has_one_stream=self.has_one_stream
            )
        if self.needs_guards:
            guards.add(module, can_meet=not (ranks_part or work.has_receives(module)))

    def transform(self, module: Module) -> bytes | None:
        """The new program. If the pass fails, XLA keeps the old one, which is still right."""
        try:
            self.rewrite(module)
            serialized = module.serialize()
        except Exception as error:
            self.failure = f"jaxreduce's pass failed with {error!r}"
            return None
        self.failure = None
        return serialized

    def note(self) -> bytes:
        """What the persistent cache stores under JAX's own key."""
        return json.dumps(self.requests).encode()

    def replay(self, note: bytes) -> None:
        """Decides again for a stored program, which also sets up its communicators."""
        self.requests, self.decisions = [], []
        for operation, groups, operands, obstacle in json.loads(note):
            self._decide(Request(operation, groups, [Operand(*x) for x in operands], obstacle))

    def key_suffix(self) -> str:
        """Tells apart the executables that one program has under different decisions."""
        return digest(self.decisions)

    def _decide(self, request: Request) -> Decision:
        assert self.planner
        self.requests.append(request)
        try:
            self.decisions.append(self.planner.decide(request))
        except Exception as error:
            self.error = error
            raise
        return self.decisions[-1]


def digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
