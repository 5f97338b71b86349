"""A matmul that feeds a sum. Each rank gets the whole sum, or its own part."""

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from jaxreduce._src.core.collectives import ALL_REDUCE, REDUCE_SCATTER
from jaxreduce._src.passes.hlo.early import graph as graphs
from jaxreduce._src.passes.hlo.early import views
from jaxreduce._src.passes.hlo.early.calling import Caller
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.matches import Match
from jaxreduce._src.passes.hlo.early.views import View
from jaxreduce._src.passes.hlo.ir import groups, indices, shapes
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.planning import fusions
from jaxreduce._src.planning.fusions import Matmul

OPCODES = ("all-reduce", "reduce-scatter")
_MOVES = (*views.OPCODES, "pad", "slice")  # XLA moves a sum past these


@dataclasses.dataclass(frozen=True)
class SumMatch(Match):
    path: Sequence[Message]  # from the matmul to the value that the call replaces
    view: View  # from the kernel's result to that value

    def replace(self, caller: Caller) -> dict[int, Message | None]:
        half, builder = self.sent.element_type, caller.builder
        results = self.view.steps[0].source, self.dot.shape.dimensions
        total, _ = self._call(
            caller,
            builder.computation.operands(self.dot),
            [shapes.row_major(half, x) for x in results],
        )
        removed = dict.fromkeys(x.id for x in self.path)
        return {**removed, self.path[-1].id: self.view.apply(builder, total)}


def match(graph: Graph, total: Message, ranks: int, codec: str | None) -> Iterator[Match | str]:
    """At most one, or why there is none."""
    path = [*graph.path_to(graph.operands(total)[0], views.OPCODES), total]
    if path[0].opcode == "dot":
        yield _why_not(graph, path) or _match(graph, path, ranks, codec)
    elif graph.path_to(path[0], _MOVES)[0].opcode == "dot":
        yield "it sums only a part of its matmul's product, or a padded one"


def is_merged_by_xla(graph: Graph, total: Message) -> bool:
    """XLA adds sums' operands instead of their results, and sums an accumulator after its loop."""
    x = total
    while (user := graph.only_user(x)) and user.opcode in (*_MOVES, "dynamic-slice", "select"):
        x = user
    if not user or user.opcode not in ("add", *OPCODES):
        return False
    has_one_use = not graph.users[user.id][1:]
    return user.opcode in OPCODES or any(
        _is_sum(graph, y) or (graph.only_user(y) and graph.carried(y) is user and has_one_use)
        for y in graph.operands(user)
        if y is not x
    )


def _is_sum(graph: Graph, x: Message) -> bool:
    """Or a total of sums, that nothing else uses."""
    if not graph.only_user(x):
        return False
    if x.opcode in (*_MOVES, "dynamic-slice"):
        return _is_sum(graph, graph.operands(x)[0])
    return x.opcode in OPCODES or (
        x.opcode == "add" and all(_is_sum(graph, y) for y in graph.operands(x))
    )


def _why_not(graph: Graph, path: Sequence[Message]) -> str | None:
    dot, total = path[0], path[-1]
    if reason := graphs.why_not_for_the_gemm(graph, dot, {x.shape.element_type for x in path}):
        return reason
    if finding.reducer_of(graph.computation.module, total) != "add":
        return "it is no sum"
    if total.shape.element_type != graph.operands(dot)[0].shape.element_type:
        return "it adds in float32"
    if not all(graph.only_user(x) and graph.is_free(x) for x in path[:-1]):
        return "the product has another user, or is annotated"
    return "XLA may merge it with another sum" if is_merged_by_xla(graph, total) else None


def _match(graph: Graph, path: Sequence[Message], ranks: int, codec: str | None) -> Match | str:
    dot, total, operand = path[0], path[-1], path[-2]
    lhs, contracted = graph.operands(dot)[0], graphs.contracted(dot)
    (m, n), k = dot.shape.dimensions, lhs.shape.dimensions[contracted[0]]
    view = View.along([dot, *path[:-1]])
    scatter = total if total.opcode == "reduce-scatter" else graph.only_user(total)
    if (dimension := _scattered_dimension(graph, total, scatter)) is not None:
        spec, path = REDUCE_SCATTER, [*path, scatter]
        run = views.run_along(operand, dimension, ranks)
        if not (followed := view.inverse.of_a_part(run, ranks)):
            return "a reshape mixes the ranks' parts"
        view, run = followed[0].inverse, followed[1]
    elif is_sliced(graph, total):
        return "each rank takes a slice that is not known to be its equal part"
    elif n % ranks == 0 and not fusions.why_not_in_runs(n // ranks, n, ranks, codec):
        spec, run = ALL_REDUCE, n // ranks  # then every finished row can leave at once
    elif m % ranks == 0:
        spec, run = ALL_REDUCE, m // ranks * n
    else:
        return f"{ranks} ranks can't divide the product's {m} rows or {n} columns"
    matmul = Matmul(m, k, n, run, contracted[0] == 0, contracted[1] == 1)
    return SumMatch(spec, [total], dot, operand.shape, matmul, path, view)


def _scattered_dimension(graph: Graph, total: Message, scatter: Message | None) -> int | None:
    """XLA has yet to make a scatter of an all-reduce whose ranks each take their own slice."""
    if total.opcode == "reduce-scatter":
        return total.dimensions[0]
    if not scatter or scatter.opcode != "dynamic-slice" or not graph.is_free(scatter):
        return None
    members, lengths = np.array(groups.members(total)), tuple(total.shape.dimensions)
    ranks, taken = members.shape[1], scatter.shape.dimensions
    cut = [d for d, length in enumerate(lengths) if taken[d] != length]
    if len(cut) != 1 or taken[cut[0]] * ranks != lengths[cut[0]]:
        return None
    start = graph.operands(scatter)[1 + cut[0]]  # along a whole dimension, any start is clamped
    starts = indices.on_each_device(graph.computation, start, graph.partitions)
    is_own = starts is not None and (starts[members] == np.arange(ranks) * taken[cut[0]]).all()
    return cut[0] if is_own else None


def is_sliced(graph: Graph, x: Message) -> bool:
    """XLA might make a scatter of it, which sends half as much as an all-reduce."""
    return any(
        user.opcode == "dynamic-slice" or (user.opcode in _MOVES and is_sliced(graph, user))
        for user in graph.users[x.id]
    )
