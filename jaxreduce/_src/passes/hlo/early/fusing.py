"""The stage before the scheduler. It makes one call of an exposed collective and its matmul."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.constants import MAX_PROGRESS_COUNTS
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.passes.hlo.early import exposure, gathers, repeats, sums
from jaxreduce._src.passes.hlo.early import graph as graphs
from jaxreduce._src.passes.hlo.early.deciding import Candidate
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.matches import Match
from jaxreduce._src.passes.hlo.early.views import Builder
from jaxreduce._src.passes.hlo.ir import groups, schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding, rewriting
from jaxreduce._src.passes.hlo.late.deciding import Collective
from jaxreduce._src.passes.hlo.late.provenance import Provenance
from jaxreduce._src.planning import fusions
from jaxreduce._src.planning.plans import Fallback, Launch

# A near miss has its reason at the end of its name, which XLA keeps and none of its passes reads.
_NOTE = re.compile(r"/?not_fused<(.*?)>")
LEAST_BYTES = 1 << 20  # of the whole array; a smaller one's time is all latency


class Fuser:
    def __init__(self, module: Module, partitions: int, codec: str | None) -> None:
        self._module, self._partitions, self._codec = module, partitions, codec

    def run(self, decide: Callable[[Sequence[Candidate]], Sequence[Launch]]) -> None:
        found: list[tuple[Graph, Match]] = []
        for computation in graphs.computations(self._module):
            if any(x.opcode in finding.OPCODES for x in computation.instructions):
                repeats.merge(Graph(computation, self._partitions))
                graph = Graph(computation, self._partitions)
                found += [(graph, match) for match in self._exposed(graph)]
        # What is measured first is what runs in a loop, and then what is large.
        found.sort(key=lambda x: (x[0].computation is self._module.entry, -shapes.size(x[1].sent)))
        launches = decide([self._describe(*pair) for pair in found])
        for number, ((graph, match), launch) in enumerate(zip(found, launches, strict=True)):
            if isinstance(launch.selection, Fallback):
                for collective in match.collectives:
                    _note(collective, launch.selection.reason)
            else:
                builder = Builder(graph.computation, match.collectives[0].metadata)
                call = functools.partial(self._call, builder, match, launch, number)
                values = match.replace(builder, call)
                graph.computation.replace_values(values, builder.made)

    def _exposed(self, graph: Graph) -> list[Match]:
        transfers = [
            x for collective in graph.collectives if (x := self._transfer(graph, collective))
        ]
        chosen = exposure.choose(graph, transfers) if any(x.matches for x in transfers) else {}
        for id, outcome in chosen.items():
            _note(graph.computation[id], outcome if isinstance(outcome, str) else "")
        return [x for id, x in chosen.items() if isinstance(x, Match) and x.collectives[0].id == id]

    def _transfer(self, graph: Graph, collective: Message) -> exposure.Transfer | None:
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
        matches = [x for x in outcomes if isinstance(x, Match)]
        return exposure.Transfer(
            collective, members, spec.bytes_sent(size, len(members[0])), matches
        )

    def _match(self, graph: Graph, collective: Message) -> Iterator[Match | str]:
        sizes = {len(group) for group in groups.members(collective)}
        if len(collective.operand_ids) != 1 or len(sizes) != 1 or not graph.is_free(collective):
            return
        (ranks,) = sizes
        if collective.opcode == "all-gather":
            yield from gathers.match(graph, collective, ranks)
        elif collective.opcode in ("all-reduce", "reduce-scatter"):
            yield from sums.match(graph, collective, ranks, self._codec)

    @functools.cached_property
    def _provenance(self) -> Provenance | None:
        return Provenance(self._module) if self._codec else None

    def _describe(self, graph: Graph, match: Match) -> Candidate:
        collective = match.collectives[0]
        (value,) = graph.operands(collective)
        sent = shapes.type_of(match.sent)
        operand = rewriting.describe_operand(sent, value, collective.metadata, self._provenance)
        members = groups.members(collective)
        return Candidate(Collective(match.spec.function, members, [operand]), match.matmul)

    def _call(
        self,
        builder: Builder,
        match: Match,
        launch: Launch,
        number: int,
        operands: Sequence[Message],
        results: Sequence[Message],
    ) -> list[Message]:
        results = [*results, shapes.row_major(schema.U32, [MAX_PROGRESS_COUNTS])]
        layouts = [shapes.row_major(x.shape.element_type, x.shape.dimensions) for x in operands]
        described = custom_calls.describe_launch(
            finding.WITH_A_MATMUL[match.spec],
            launch,
            [*map(shapes.type_of, layouts)],
            [*map(shapes.type_of, results)],
            (self._module.proto.name, "fused", number),
            run=np.int64(match.matmul.run),
            column_major_a=match.matmul.column_major_a,
            column_major_b=match.matmul.column_major_b,
        )
        call = builder.make(
            "custom-call",
            shapes.as_tuple(results),
            *operands,
            constrain_layout=True,
            operand_shapes_with_layout=layouts,
            **rewriting.fields_of(described),
        )
        call.frontend_attributes.map.update(
            {
                finding.REPLACES: match.collectives[0].opcode,
                rewriting.NEEDS_PROLOGUE: rewriting.encode(described.prologue or {}).decode(),
                # XLA's scheduler can then count on it to hide other collectives.
                "latency_metadata": str(round(1000 * match.matmul.flops / fusions.FLOPS)),
            }
        )
        parts = [
            builder.make("get-tuple-element", shape, call, tuple_index=i)
            for i, shape in enumerate(results[:-1])
        ]
        # Without a barrier, XLA may have the call write into a slice that overlaps an operand.
        return [builder.make("opt-barrier", x.shape, x) for x in parts]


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


def _note(collective: Message, reason: str) -> None:
    name = _NOTE.sub("", collective.metadata.op_name)
    collective.metadata.op_name = f"{name}/not_fused<{reason}>" if reason else name
