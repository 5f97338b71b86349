"""The stage before the scheduler. It makes one call of a collective and its neighbours."""

import functools
import math
import re
from collections.abc import Callable, Container, Iterator, Sequence

from jaxreduce._src.core import packing
from jaxreduce._src.core.constants import MAX_SKINNY_ROWS
from jaxreduce._src.passes.hlo.early import exposure, gathers, repeats, signature, sums
from jaxreduce._src.passes.hlo.early import graph as graphs
from jaxreduce._src.passes.hlo.early.calling import Caller
from jaxreduce._src.passes.hlo.early.deciding import Candidate
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.matches import Match
from jaxreduce._src.passes.hlo.early.small.calls import SmallSum
from jaxreduce._src.passes.hlo.early.small.matching import Matcher
from jaxreduce._src.passes.hlo.ir import groups, shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding, rewriting
from jaxreduce._src.passes.hlo.late.deciding import Collective, Decider
from jaxreduce._src.passes.hlo.late.provenance import Provenance
from jaxreduce._src.planning.plans import Fallback, Launch

# A near miss has its reason at the end of its name, which XLA keeps and none of its passes reads.
_NOTE = re.compile(r"/?not_fused<(.*?)>")
LEAST_BYTES = 1 << 20  # of the whole array; a smaller one's time is all latency
_MOST_SMALL_BYTES = 1 << 20  # of a sum that can run with its norm


class Fuser:
    def __init__(self, module: Module, decider: Decider) -> None:
        self._module, self._decider = module, decider
        self._partitions, self._codec = len(decider.devices), decider.settings.options.compression

    def run(self, decide: Callable[[Sequence[Candidate]], Sequence[Launch]]) -> None:
        found: list[tuple[Graph, Match | SmallSum]] = []
        plain = signature.has_row_major_arguments(self._module)
        for computation in graphs.computations(self._module):
            if any(x.opcode in finding.OPCODES for x in computation.instructions):
                repeats.merge(Graph(computation, self._partitions))
                graph = Graph(computation, self._partitions)
                matcher = Matcher(graph, has_plain_weights=plain)
                found += [(graph, x) for x in self._small_sums(graph, matcher)]
                found += [(graph, x) for x in self._exposed(graph, matcher.taken)]
        # What is measured first is what runs in a loop, and then what is large.
        found.sort(key=lambda x: (x[0].computation is self._module.entry, -shapes.size(x[1].sent)))
        launches = decide([self._describe(*pair) for pair in found])
        for number, ((graph, match), launch) in enumerate(zip(found, launches, strict=True)):
            if isinstance(launch.selection, Fallback):
                for collective in match.collectives:
                    _note(collective, launch.selection.reason, match.neighbour)
                continue
            builder = Builder(graph.computation, match.collectives[0].metadata)
            caller = Caller(builder, launch, self._decider.sms, match.collectives[0].opcode, number)
            graph.computation.replace_values(match.replace(caller), builder.made)

    def _small_sums(self, graph: Graph, matcher: Matcher) -> Iterator[SmallSum]:
        for total in graph.collectives:
            if total.opcode != "all-reduce" or not self._is_plain(graph, total):
                continue
            size, rows = packing.nbytes([shapes.type_of(total.shape)]), total.shape.dimensions[:-1]
            is_small = size < LEAST_BYTES or math.prod(rows) <= MAX_SKINNY_ROWS
            if is_small and size <= _MOST_SMALL_BYTES and (match := matcher.match(total)):
                for what, reason in match.misses:
                    _note(total, reason, what, is_only=False)
                yield from [match] * match.is_worth_a_call

    def _is_plain(self, graph: Graph, collective: Message) -> bool:
        spec = finding.spec_of(self._module, collective)
        return (
            spec is not None
            and not finding.why_not_global(collective, spec, self._partitions)
            and len(collective.operand_ids) == 1
            and len({len(group) for group in groups.members(collective)}) == 1
            and graph.is_free(collective)
        )

    def _exposed(self, graph: Graph, taken: Container[int]) -> list[Match]:
        transfers = [
            x
            for collective in graph.collectives
            if collective.id not in taken and (x := self._transfer(graph, collective, taken))
        ]
        chosen = exposure.choose(graph, transfers) if any(x.matches for x in transfers) else {}
        for id, outcome in chosen.items():
            _note(graph.computation[id], outcome if isinstance(outcome, str) else "")
        return [x for id, x in chosen.items() if isinstance(x, Match) and x.collectives[0].id == id]

    def _transfer(
        self, graph: Graph, collective: Message, taken: Container[int]
    ) -> exposure.Transfer | None:
        """None for a small collective."""
        spec = finding.spec_of(self._module, collective)
        if not spec or finding.why_not_global(collective, spec, self._partitions):
            return None
        members = sorted(finding.groups_of(collective, self._partitions))
        size = packing.nbytes(shapes.type_of(x.shape) for x in graph.operands(collective))
        if size * spec.growth(len(members[0])) < LEAST_BYTES:
            return None
        outcomes = [*self._match(graph, collective)]
        if outcomes and isinstance(outcomes[0], str):
            _note(collective, outcomes[0])
        matches = [x for x in outcomes if isinstance(x, Match) and x.dot.id not in taken]
        return exposure.Transfer(
            collective, members, spec.bytes_sent(size, len(members[0])), matches
        )

    def _match(self, graph: Graph, collective: Message) -> Iterator[Match | str]:
        if collective.opcode == "all-gather" and self._is_plain(graph, collective):
            yield from gathers.match(graph, collective, len(groups.members(collective)[0]))
        elif collective.opcode in sums.OPCODES and self._is_plain(graph, collective):
            ranks = len(groups.members(collective)[0])
            yield from sums.match(graph, collective, ranks, self._codec)

    @functools.cached_property
    def _in_loops(self) -> list[Computation]:
        every = (x for c in graphs.computations(self._module) for x in c.instructions)
        bodies = [c for x in every if x.opcode == "while" for c in self._module.callees(x)]
        return finding.own_computations(self._module, bodies)

    @functools.cached_property
    def _provenance(self) -> Provenance | None:
        return Provenance(self._module) if self._decider.settings.options.compressions else None

    def _describe(self, graph: Graph, match: Match | SmallSum) -> Candidate:
        collective = match.collectives[0]
        (value,) = graph.operands(collective)
        sent = shapes.type_of(match.sent)
        operand = rewriting.describe_operand(sent, value, collective.metadata, self._provenance)
        described = Collective(match.spec.function, groups.members(collective), [operand])
        return match.candidate(described, is_in_a_loop=graph.computation in self._in_loops)


def near_misses(instruction: Message) -> list[str]:
    """Why it is not fused. A collective that XLA has combined has the reasons of its parts."""
    return [*dict.fromkeys(_NOTE.findall(instruction.metadata.op_name))]


def note_on_large_calls(module: Module, reason: str) -> None:
    """After the scheduler, for a program that this stage has left alone."""
    for site in finding.sites(module):
        arrays = [x.shape for x in site.operands], site.results
        size = max(packing.nbytes(map(shapes.type_of, x)) for x in arrays)
        if site.spec in finding.WITH_A_MATMUL and size >= LEAST_BYTES:
            _note(site.collective, reason)


def _note(collective: Message, reason: str, what: str = "matmul", *, is_only: bool = True) -> None:
    name = _NOTE.sub("", collective.metadata.op_name) if is_only else collective.metadata.op_name
    note = f"/not_fused<no {what} fused: {reason}>"
    collective.metadata.op_name = name + note * bool(reason)
