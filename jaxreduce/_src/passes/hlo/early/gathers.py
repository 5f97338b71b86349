"""A gather that feeds a matmul. The gathered operand becomes the kernel's A, whichever it is.

XLA joins the matmuls of one input by concatenating their weights. Those are then gathered together.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxreduce._src.core.collectives import ALL_GATHER
from jaxreduce._src.passes.hlo.early import graph as graphs
from jaxreduce._src.passes.hlo.early import views
from jaxreduce._src.passes.hlo.early.calling import Caller
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.matches import Match
from jaxreduce._src.passes.hlo.early.views import View
from jaxreduce._src.passes.hlo.ir import groups, shapes
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.planning.fusions import Matmul

Path = Sequence[Message]  # each is the operand of the next


class _Rows(NamedTuple):
    """Those of A that come from one gather."""

    gather: Message
    whole: View  # from its result
    part: View  # the same from its operand
    run: int

    @property
    def length(self) -> int:
        return self.whole.steps[-1].target[0]


@dataclasses.dataclass(frozen=True)
class GatherMatch(Match):
    rows: Sequence[_Rows]
    other: Message  # the matmul's other operand
    product: Message  # the matmul, or the cast that rounds its result
    is_swapped: bool  # whether A is the right operand, so that the kernel's product is transposed

    def claim(self, graph: Graph) -> bool:
        """The gathers' other users get their values from the call."""
        operands = [self.other, *(graph.operands(x)[0] for x in self.collectives)]
        pairs = [*itertools.product(operands, self.collectives)]
        if any(graph.needs(operand, gather) for operand, gather in pairs):
            return False
        for operand, gather in pairs:
            graph.add_need(gather, operand)
        return True

    def replace(self, caller: Caller) -> dict[int, Message | None]:
        (m, k, n, *_), half, builder = self.matmul, self.sent.element_type, caller.builder
        shards = (builder.computation.operands(x)[0] for x in self.collectives)
        parts = [
            x.part.apply(builder, builder.cast(y, half))
            for x, y in zip(self.rows, shards, strict=True)
        ]
        product, gathered = self._call(
            caller,
            [builder.stack(parts), self.other],
            [shapes.row_major(half, (m, n)), shapes.row_major(half, (m, k))],
        )
        if self.is_swapped:
            product = View().then_transposed(product).apply(builder, product)
        values: dict[int, Message | None] = {self.dot.id: None, self.product.id: product}
        for x, whole in zip(
            self.rows, builder.unstack(gathered, [x.length for x in self.rows]), strict=True
        ):
            whole = x.whole.inverse.apply(builder, whole)
            values[x.gather.id] = builder.cast(whole, x.gather.shape.element_type)
        return values


def match(graph: Graph, gather: Message, ranks: int) -> Iterator[Match | str]:
    """One for each matmul that it feeds, or why there is none."""
    for *path, user in _paths_from(graph, [gather]):
        if user.opcode == "dot":
            yield _match(graph, [path], user, path[-1], ranks)
        elif (
            user.opcode == "concatenate" and (dot := graph.only_user(user)) and dot.opcode == "dot"
        ):
            paths = [graph.path_to(x, views.OPCODES) for x in graph.operands(user)]
            yield _why_not_together(graph, paths, gather) or _match(graph, paths, dot, user, ranks)


def _paths_from(graph: Graph, path: Path) -> Iterator[Path]:
    for user in graph.users[path[-1].id]:
        if user.opcode in views.OPCODES:
            yield from _paths_from(graph, [*path, user])
        else:
            yield [*path, user]


def _why_not_together(graph: Graph, paths: Sequence[Path], gather: Message) -> str | None:
    sources = {path[0].id: path[0] for path in paths}
    are_alike = len(sources) == len(paths) and all(
        (x.opcode, len(x.operand_ids)) == ("all-gather", 1)
        and (x.use_global_device_ids, groups.members(x)) == (True, groups.members(gather))
        for x in sources.values()
    )
    return None if are_alike else "it is concatenated with a value that is not gathered alike"


def _match(
    graph: Graph, paths: Sequence[Path], dot: Message, operand: Message, ranks: int
) -> Match | str:
    half, steps = operand.shape.element_type, [operand, *itertools.chain(*paths)]
    if reason := graphs.why_not_for_the_gemm(
        graph, dot, {x.shape.element_type for x in (*steps, dot)}
    ):
        return reason
    wide = (itertools.takewhile(lambda x: x.shape.element_type != half, path) for path in paths)
    if not all(map(graph.only_user, itertools.chain(*wide))):
        return "it is also used in float32"
    product = dot if dot.shape.element_type == half else graph.only_user(dot)
    if (
        not product
        or product.shape.element_type != half
        or product.opcode not in ("dot", "convert")
    ):
        return "its matmul's result is not rounded to the operands' type"
    if not all(map(graph.is_free, (*steps, product))):
        return "a step between it and its matmul is annotated"

    side = dot.operand_ids[:].index(operand.id)
    other, contracted = graph.operands(dot)[1 - side], graphs.contracted(dot)
    is_transposed = contracted[side] == 0
    rows = [x for path in paths if (x := _rows(path, ranks, is_transposed=is_transposed))]
    if len(rows) < len(paths):
        return "a reshape mixes the ranks' parts"
    m, k, n = (
        dot.shape.dimensions[side],
        other.shape.dimensions[contracted[1 - side]],
        dot.shape.dimensions[1 - side],
    )
    run = rows[0].run
    is_stack = sum(x.length for x in rows) == m and all(x.run == run < k for x in rows)
    if len(rows) > 1 and not is_stack:
        return "it is concatenated along the matmul's depth, or gathered along another dimension"
    transposed = m * k // ranks * is_transposed + m * n * side
    matmul = Matmul(m, k, n, run, False, contracted[1 - side] == 1, transposed)
    sent = shapes.row_major(half, views.part_of_matrix((m, k), run, ranks))
    gathers = [x.gather for x in rows]
    return GatherMatch(ALL_GATHER, gathers, dot, sent, matmul, rows, other, product, side == 1)


def _rows(path: Path, ranks: int, *, is_transposed: bool) -> _Rows | None:
    gather, whole = path[0], View.along([*path, path[-1]])
    whole = whole.then_transposed(path[-1]) if is_transposed else whole
    followed = whole.of_a_part(views.run_along(gather, gather.dimensions[0], ranks), ranks)
    return _Rows(gather, whole, *followed) if followed else None
