"""Finds each small sum's neighbours: the arithmetic on its rows, and the matmuls on both sides."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence

from jaxreduce._src.core.constants import MAX_WEIGHTS, VECTOR_BYTES
from jaxreduce._src.passes.hlo.early import sums
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.small import products, regions
from jaxreduce._src.passes.hlo.early.small.assembling import fits
from jaxreduce._src.passes.hlo.early.small.calls import SmallSum
from jaxreduce._src.passes.hlo.early.small.expressions import Array, Expression, Place, load
from jaxreduce._src.passes.hlo.early.small.forms import AFTER, BEFORE, Form, Step
from jaxreduce._src.passes.hlo.early.small.products import Product, Weights
from jaxreduce._src.passes.hlo.early.small.regions import FLOATS, Region
from jaxreduce._src.passes.hlo.ir import groups, schema, shapes
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

_COMPUTED = "its matmul's weights are computed in the program, or have a layout of their own"
_MOST_PARTS = 16  # of a reduction that the program has before the sum
_LONGEST_TERM = 8  # instructions from a matmul to its sum
_LONGEST_NORM = 24  # instructions from a sum to the reduction of a norm that was missed
_ROOM_TO_PREFETCH = 12 << 20  # with fewer bytes of weights, those of a later matmul come too


class Matcher:
    """For one computation. No two of its matches have an instruction in common."""

    def __init__(self, graph: Graph, *, has_plain_weights: bool) -> None:
        self._graph, self._has_plain_weights = graph, has_plain_weights
        self.taken: set[int] = set()
        self._hidden: set[int] = set()  # those of them whose values no call gives out

    def match(self, total: Message) -> SmallSum | None:
        graph, lengths = self._graph, total.shape.dimensions
        if not (lengths and total.shape.element_type in FLOATS):
            return None
        if finding.reducer_of(graph.computation.module, total) != "add" or self._is_shared(total):
            return None
        rows = math.prod(lengths[:-1])
        before, term_of_matmul, why_not_before = self._before(total, rows)
        term = self._term(total, rows)
        region = self._region(total, rows, lengths[-1])
        region.seed(total, load(Place.SUM))
        if lengths[-1] % 8:
            reason = f"its rows of {lengths[-1]} values are no multiple of 8"
            misses = [("norm", reason)] * any(
                self._leads_to_a_norm(region, x) for x in graph.users[total.id]
            )
            return SmallSum(total, Form(term, Step(region, ())), None, misses)
        region.grow([(term_of_matmul or term, Place.SUM)], reduces=True)

        readers = [*self._readers(region)]
        alone = Form(term, Step(region, self._ready(total, readers)))
        after, why_not_after = self._after(total, region, readers)
        misses = [("matmul", x) for x in (why_not_before, why_not_after) if x]
        if "norm" not in alone.fused and (why_no_norm := self._why_no_norm(region)):
            misses.append(("norm", why_no_norm))
        with_matmuls = None
        if before or after:
            activation = self._activation(total, after)
            later = () if activation else self._later(total, after)
            others = [x for x in readers if all(x is not y for y in after)]  # those load their own
            step = Step(region, self._ready(total, [*others, *later]))
            with_matmuls = Form(term_of_matmul or term, step, before, after, activation)
            self.taken |= {x.root.id for x in filter(None, [before, *after])}
            if activation:
                self._take(activation.region)
        found = SmallSum(total, alone, with_matmuls, misses)
        if found.is_worth_a_call:
            self._take(region)
        return found

    def _take(self, region: Region) -> None:
        members = {x.id for x in region.members}
        self.taken |= members
        self._hidden |= members - {x.id for x in region.results}

    @functools.cached_property
    def _products(self) -> list[Product]:
        return products.find(self._graph) if self._has_plain_weights else []

    def _region(self, total: Message, rows: int, width: int) -> Region:
        is_input = functools.partial(self._graph.is_ready_for, total)
        return Region(self._graph, rows, width, is_input, self.taken)

    def _is_shared(self, total: Message) -> bool:
        """Whether XLA could send it together with another sum, as it does gradients."""
        graph = self._graph
        if sums.is_merged_by_xla(graph, total) or sums.is_sliced(graph, total):
            return True
        return not any(graph.follows(x, total) for x in graph.work) and any(
            x.opcode == "all-reduce"
            and not (graph.follows(x, total) or graph.follows(total, x))
            and groups.members(x) == groups.members(total)
            for x in graph.collectives
        )

    def _term(self, total: Message, rows: int) -> Expression:
        """It takes over a cast, and the sum of a split matmul's parts before that."""
        graph, width = self._graph, total.shape.dimensions[-1]
        (x,) = graph.operands(total)
        if x.opcode == "convert" and self._is_only_for_its_user(x):
            (wide,) = graph.operands(x)
            x = wide if wide.shape.element_type in FLOATS else x
        parts = 1
        if x.opcode == "reduce" and x.dimensions == [0] and self._is_only_for_its_user(x):
            whole = graph.operands(x)[0]
            if products.is_plain_sum(graph, x) and whole.shape.dimensions[0] <= _MOST_PARTS:
                x, parts = whole, whole.shape.dimensions[0]
        term = load(Array(x.id, 0, width, True, parts))
        is_cast = x.shape.element_type != total.shape.element_type
        return Expression("convert", [term], regions.name_of(total)) if is_cast else term

    def _is_only_for_its_user(self, x: Message) -> bool:
        graph = self._graph
        is_open = x.id not in self.taken and regions.can_look_through(graph, x)
        return is_open and bool(graph.only_user(x))

    def _before(
        self, total: Message, rows: int
    ) -> tuple[Product | None, Expression | None, str | None]:
        """The matmul whose product becomes a rank's term, and that term. Or else why not."""
        graph, width = self._graph, total.shape.dimensions[-1]
        for product in self._products:
            path = [product.result] if product.result and product.root.id not in self.taken else []
            while path and path[-1].id != total.id and len(path) < _LONGEST_TERM:
                path = [*path, user] if (user := graph.only_user(path[-1])) else []
            if not path or path[-1].id != total.id or shapes.size(path[0].shape) != rows * width:
                continue
            region = self._region(total, rows, width)
            region.seed(path[0], _load_parts(BEFORE, 0, width, path[0]))
            if all(map(region.add, path[1:-1])) and path[-2].shape.element_type in FLOATS:
                term = region[path[-2]]
                if product.obstacle or product.m != rows or product.x.id in self._hidden:
                    return None, None, product.obstacle
                if not fits(
                    [(term, Place.SUM)], [(load(Place.SUM), Array(total.id, 0, width, True))]
                ):
                    return None, None, "the arithmetic before the sum does not fit in its kernel"
                return product, term, None
        is_product = graph.path_to(graph.operands(total)[0], ("convert", "reshape"))[0].opcode
        return None, None, _COMPUTED if is_product == "dot" else None

    def _readers(self, region: Region) -> Iterator[Product]:
        """The matmuls of its results. Unless it is cast on the way, their `x` is such a result."""
        for product in self._products:
            if self._graph.path_to(product.x, ("convert", "reshape"))[0] in region:
                nearest = self._graph.path_to(product.x, ("reshape",))[::-1]
                yield dataclasses.replace(
                    product, x=next(filter(region.__contains__, nearest), product.x)
                )

    def _after(
        self, total: Message, region: Region, readers: Sequence[Product]
    ) -> tuple[list[Product], str | None]:
        """Those that one launch can take, and why it can't take the others."""
        taken: list[Product] = []
        reason, results = None, {x.id for x in region.results}
        for x in readers:
            can_join = (
                x.x.id in results
                and (x.m, x.k) == (region.rows, region.width)
                and x.root.id not in self.taken
                and len(self._ready(total, [x])) == len(x.weights)
                and sum(len(y.weights) for y in (*taken, x)) <= MAX_WEIGHTS
                and all(_types(y) == _types(x) for y in taken)
            )
            taken += [x] * (can_join and not x.obstacle)
            reason = reason or x.obstacle
        users = (y for x in region.results for y in self._graph.users[x.id])
        return taken, _COMPUTED if not readers and any(x.opcode == "dot" for x in users) else reason

    def _activation(self, total: Message, after: Sequence[Product]) -> Step | None:
        """The arithmetic from these products to the operand of the next matmul."""
        if not after or not all(x.pieces for x in after):
            return None
        rows, widths = after[0].m, [sum(x.columns) for x in after]
        firsts = itertools.accumulate(widths, initial=0)
        seeds = [
            (x, first + start + offset)
            for product, first in zip(after, firsts, strict=False)
            for piece, start in product.pieces
            for x, offset in self._column_ranges(piece, rows)
        ]
        size = shapes.size(seeds[0][0].shape)
        if any(shapes.size(x.shape) != size or first % 8 for x, first in seeds) or size // rows % 8:
            return None
        region = self._region(total, rows, size // rows)
        for x, first in seeds:
            region.seed(x, _load_parts(AFTER, first, sum(widths), x))
        region.grow(reduces=False)
        readers = [*self._readers(region)]
        is_all_read = {x.id for x in region.results} == {x.x.id for x in readers}
        if not is_all_read or any(x.id in region.seeds for x in region.results):
            return None
        return Step(region, self._ready(total, readers))

    def _column_ranges(self, x: Message, rows: int) -> list[tuple[Message, int]]:
        """The slices that take the product apart, each with its first column. Or else itself."""
        graph, whole = self._graph, x
        while (user := graph.only_user(whole)) and _keeps_the_product(whole, user):
            whole = user
        slices = graph.users[whole.id]
        firsts = [first for y in slices if (first := _first_column(y, whole, rows)) is not None]
        if slices and len(firsts) == len(slices):
            return [*zip(slices, firsts, strict=True)]
        return [(x, 0)]

    def _later(self, total: Message, after: Sequence[Product]) -> Sequence[Product]:
        """The next matmul after these, such as the one after the attention."""
        graph = self._graph
        last = max((graph.position[x.root.id] for x in after), default=math.inf)
        later = [x for x in self._products if graph.position[x.root.id] > last][:1]
        size = sum(weights.nbytes for x in (*after, *later) for weights in x.weights)
        return later if size <= _ROOM_TO_PREFETCH else ()

    def _ready(self, total: Message, readers: Sequence[Product]) -> list[Weights]:
        """Their weights, unless the call would have to wait to learn which layer it is.

        A prefetch also needs the start of each layer to be aligned.
        """
        return [
            x
            for reader in readers
            for x in reader.weights
            if x.nbytes % VECTOR_BYTES == 0
            if isinstance(x.layer, int | None) or self._graph.is_ready_for(total, x.layer)
        ][:MAX_WEIGHTS]

    def _why_no_norm(self, region: Region) -> str | None:
        for x in region.refused:
            if self._leads_to_a_norm(region, x):
                return f"its kernel can't take the {x.opcode} on the way, with those operands"
        if any(self._leads_to_a_norm(region, x) for x in region.dropped):
            return "the arithmetic on the way is too long, or gives out a value that is no float"
        return None

    def _leads_to_a_norm(self, region: Region, start: Message) -> bool:
        graph, size, found = self._graph, region.rows * region.width, [start]
        for x in itertools.islice(found, _LONGEST_NORM):
            if x.opcode == "reduce" and regions.reduces_rows(x, graph.operands(x)[0], region.rows):
                return finding.reducer_of(graph.computation.module, x) == "add"
            if shapes.size(x.shape) == size and x.opcode not in ("dot", *finding.OPCODES):
                found += graph.users[x.id]
        return False


def _types(product: Product) -> tuple[int, bool]:
    return product.x.shape.element_type, product.has_int8


def _load_parts(buffer: str, first: int, stride: int, like: Message) -> Expression:
    return Expression("convert", [load(Array(buffer, first, stride, True))], regions.name_of(like))


def _keeps_the_product(x: Message, user: Message) -> bool:
    """Whether one rounding of the float32 product, to the user's type, still gives its values."""
    is_rounding = x.shape.element_type == schema.F32 and user.shape.element_type in schema.HALVES
    return user.opcode == "reshape" or (user.opcode == "convert" and is_rounding)


def _first_column(x: Message, whole: Message, rows: int) -> int | None:
    """If it is a slice that takes the same run of columns from every row."""
    lengths = whole.shape.dimensions
    if x.opcode != "slice" or any(span.stride != 1 for span in x.slice_dimensions):
        return None
    cut = [d for d, length in enumerate(lengths) if x.shape.dimensions[d] != length]
    if len(cut) != 1 or math.prod(lengths[: cut[0]]) != rows:
        return None
    return int(x.slice_dimensions[cut[0]].start * math.prod(lengths[cut[0] + 1 :]))
