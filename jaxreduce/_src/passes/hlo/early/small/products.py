"""Finds the matmuls of a few tokens whose weights already lie in memory, as [k, n]."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxreduce._src.core.constants import MAX_SKINNY_ROWS, MAX_WEIGHTS
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.views import Builder
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

_MOVES = ("convert", "transpose", "slice")  # XLA can put these between a product and its sums


class Weights(NamedTuple):
    stack: Message
    layer: Message | int | None  # None if they are the whole array
    size: int

    @property
    def nbytes(self) -> int:
        return self.size * schema.DTYPES[self.stack.shape.element_type].itemsize


@dataclasses.dataclass(frozen=True)
class Product:
    """x[m, k] times some weights, side by side. `x` may have any shape of that size."""

    root: Message  # a dot, or the multiplication that XLA has made of one with a single token
    x: Message
    k: int
    weights: Sequence[Weights]
    paths: Sequence[Sequence[Message]]  # from after the root, or from a dot, to each of its results
    obstacle: str | None  # why the kernel can't take it

    @property
    def m(self) -> int:
        return shapes.size(self.x.shape) // self.k

    @property
    def columns(self) -> list[int]:
        return [weights.size // self.k for weights in self.weights]

    @property
    def has_int8(self) -> bool:
        return bool(self.weights[0].stack.shape.element_type == schema.S8)

    @property
    def result(self) -> Message | None:
        """The instruction that has the whole product as [m, n], if there is only that."""
        moves = (x for x in self.paths[0] if x.opcode in ("transpose", "slice"))
        return None if self.paths[1:] or any(moves) or self._is_transposed else self.paths[0][-1]

    @property
    def _is_transposed(self) -> bool:
        is_dot = self.root.opcode == "dot"
        return is_dot and self.m > 1 and tuple(self.root.shape.dimensions) != self._lengths

    @property
    def _lengths(self) -> tuple[int, int]:
        return self.m, sum(self.columns)

    def rebuild(self, builder: Builder, product: Message) -> Iterator[tuple[int, Message]]:
        """The id and the value of each result, from the float32 matrix."""
        for path in self.paths:
            yield path[-1].id, builder.reshape(
                builder.cast(self._along(path, builder, product), path[-1].shape.element_type),
                path[-1].shape.dimensions,
            )

    def _along(self, path: Sequence[Message], builder: Builder, x: Message) -> Message:
        if self.root.opcode == "dot":
            return builder.transpose(x, (1, 0)) if self._is_transposed else x
        lengths = self.root.shape.dimensions
        is_kept = [math.prod(lengths[:d]) >= self.k for d in range(len(lengths))]
        x = builder.reshape(x, [*itertools.compress(lengths, is_kept)])
        for step in path:
            if step.opcode == "transpose":
                order = [sum(is_kept[:d]) for d in step.dimensions if is_kept[d]]
                x, is_kept = builder.transpose(x, order), [is_kept[d] for d in step.dimensions]
            elif step.opcode == "slice":
                spans = (range(y.start, y.limit, y.stride) for y in step.slice_dimensions)
                x = builder.slice(x, [*itertools.compress(spans, is_kept)])
        return x


def find(graph: Graph) -> list[Product]:
    """In the program's order. Those that the kernel can't take may still be prefetched for."""
    finders = {"dot": _of_a_dot, "multiply": _of_one_token}
    found = (finders[x.opcode](graph, x) for x in graph.instructions if x.opcode in finders)
    return [*filter(None, found)]


def _of_a_dot(graph: Graph, dot: Message) -> Product | None:
    numbers, operands = dot.dot_dimension_numbers, graph.operands(dot)
    contracted = [*numbers.lhs_contracting_dimensions], [*numbers.rhs_contracting_dimensions]
    if numbers.lhs_batch_dimensions or len(contracted[0]) != 1:
        return None
    for side in (1, 0):
        x, w = operands[1 - side], operands[side]
        if weights := _weights(graph, w):
            is_in_order = contracted[side] == [0]
            is_in_order &= contracted[1 - side] == [len(x.shape.dimensions) - 1]
            obstacle = None if is_in_order else "its matmul has a transposed operand"
            if dot.precision_config.algorithm or not graph.is_free(dot):
                obstacle = "its matmul is annotated"
            k = w.shape.dimensions[contracted[side][0]]
            return _product(graph, dot, x, w, k, weights, [[dot]], obstacle)
    return None


def _of_one_token(graph: Graph, root: Message) -> Product | None:
    """XLA multiplies the weights by a broadcast, and adds up their first dimensions."""
    for repeated, w in itertools.permutations(graph.operands(root)):
        first = [*range(len(repeated.dimensions))]
        if repeated.opcode != "broadcast" or not first or repeated.dimensions != first:
            continue
        (x,) = graph.operands(repeated)
        is_summed = [d in first for d in range(len(root.shape.dimensions))]
        weights = _weights(graph, w)
        if weights and (paths := _paths_to_sums(graph, root, is_summed)):
            return _product(graph, root, x, w, shapes.size(x.shape), weights, paths, None)
    return None


def _paths_to_sums(graph: Graph, x: Message, is_summed: Sequence[bool]) -> list[list[Message]]:
    """None at all, unless every use ends in such a sum."""
    if x.id == graph.computation.proto.root_id or not graph.is_free(x):
        return []
    summed, paths = [d for d, is_it in enumerate(is_summed) if is_it], []
    for user in graph.users[x.id]:
        found: list[list[Message]] = []
        if user.opcode == "reduce":
            found = [[]] * (sorted(user.dimensions) == summed and is_plain_sum(graph, user))
        elif user.opcode == "transpose":
            found = _paths_to_sums(graph, user, [is_summed[d] for d in user.dimensions])
        elif user.opcode in _MOVES and user.shape.element_type == schema.F32:
            is_whole = all(user.shape.dimensions[d] == x.shape.dimensions[d] for d in summed)
            found = _paths_to_sums(graph, user, is_summed) if is_whole else []
        if not found:
            return []
        paths += [[user, *path] for path in found]
    return paths


def is_plain_sum(graph: Graph, reduce: Message) -> bool:
    """Whether it adds float32 values to zero."""
    start = graph.operands(reduce)[-1]
    return (
        reduce.shape.element_type == schema.F32
        and graph.is_free(reduce)
        and finding.reducer_of(graph.computation.module, reduce) == "add"
        and start.opcode == "constant"
        and [*schema.Literal.FromString(start.literal).f32s] == [0]
    )


def _product(
    graph: Graph,
    root: Message,
    x: Message,
    w: Message,
    k: int,
    weights: Sequence[Weights],
    paths: Sequence[Sequence[Message]],
    obstacle: str | None,
) -> Product:
    half, stored = x.shape.element_type, {y.stack.shape.element_type for y in weights}
    if half not in schema.HALVES or w.shape.element_type != half:
        obstacle = "its matmul's operands are not both bfloat16 or both float16"
    elif stored not in ({half}, {schema.S8}):
        obstacle = "its matmul's weights are cast from another type than int8"
    elif not {path[-1].shape.element_type for path in paths} <= {half, schema.F32}:
        obstacle = "its matmul's product has a third type"
    elif shapes.size(x.shape) > MAX_SKINNY_ROWS * k:
        obstacle = f"its matmul has more than {MAX_SKINNY_ROWS} rows"
    elif k % 8 or any(y.size % (8 * k) for y in weights):
        obstacle = "its matmul's sizes are not multiples of 8"
    elif len(weights) > MAX_WEIGHTS:
        obstacle = f"its matmul has more than {MAX_WEIGHTS} arrays of weights"
    elif weights[1:] and graph.path_to(w, ("convert", "reshape"))[0].shape.dimensions[0] != k:
        obstacle = obstacle or "its matmul's weights are joined in another shape"
    return Product(root, x, k, weights, paths, obstacle)


def _weights(graph: Graph, w: Message) -> list[Weights]:
    """The arrays that stand side by side in it. None at all if XLA would have to compute any."""
    *_, source = path = graph.path_to(w, ("convert", "reshape"))[::-1]
    if sum(x.opcode == "convert" for x in path) > 1 or not all(map(graph.is_free, path[:-1])):
        return []
    if source.opcode == "concatenate" and source.dimensions == [1]:
        found = [_weights(graph, x) for x in graph.operands(source)]
        is_flat = all(len(x) == 1 for x in found) and _has_one_cast(w, source, found)
        return [x for (x,) in found] if is_flat else []
    size = shapes.size(source.shape)
    if _is_at_rest(graph, source):
        return [Weights(source, None, size)]
    if source.opcode not in ("slice", "dynamic-slice"):
        return []
    stack, *starts = graph.operands(source)
    if not _is_at_rest(graph, stack) or source.shape.dimensions != [1, *stack.shape.dimensions[1:]]:
        return []
    if not starts:
        return [Weights(stack, source.slice_dimensions[0].start, size)]
    return [Weights(stack, starts[0], size)] * (starts[0].shape.element_type == schema.S32)


def _has_one_cast(w: Message, joined: Message, parts: Sequence[Sequence[Weights]]) -> bool:
    """Whether the parts are cast either before they are joined or after, and not both."""
    stored = {x.stack.shape.element_type for (x,) in parts}
    return stored == {joined.shape.element_type} or joined.shape.element_type == w.shape.element_type


def _is_at_rest(graph: Graph, x: Message) -> bool:
    source = graph.path_to(x, ("get-tuple-element",))[0]
    return source.opcode in ("parameter", "constant") and not shapes.why_not_plain(x.shape)
