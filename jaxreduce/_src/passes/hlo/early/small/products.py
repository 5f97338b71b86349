"""Finds the matmuls of a few tokens whose weights already lie in memory, as [k, n]."""

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxreduce._src.core.constants import MAX_SKINNY_ROWS, MAX_WEIGHTS, VECTOR_BYTES
from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.small.regions import is_widening
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding

_CASTS = ("convert", "reshape")
_OTHER_TYPES = "its matmul's operands are not both bfloat16 or both float16"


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
    is_transposed: bool = False  # whether it is a dot that gives [n, m]
    obstacle: str | None = None  # why the kernel can't take it

    def refused(self, obstacle: str | None) -> "Product":
        return dataclasses.replace(self, obstacle=obstacle)

    @property
    def m(self) -> int:
        return shapes.size(self.x.shape) // self.k

    @property
    def columns(self) -> list[int]:
        return [weights.size // self.k for weights in self.weights]

    @property
    def has_int8(self) -> bool:
        return bool(self.weights[0].stack.shape.element_type == schema.S8)

    @functools.cached_property
    def pieces(self) -> list[tuple[Message, int]]:
        """Each result with its first column. Empty unless all are runs of columns, as [m, any]."""
        if self.root.opcode == "dot":
            return [] if self.is_transposed else [(self.root, 0)]
        found = []
        for path in self.paths:
            columns = np.arange(sum(self.columns)).reshape(self._lengths_when_summed)
            for step in path:
                if step.opcode == "transpose":
                    columns = columns.transpose(step.dimensions)
                elif step.opcode == "slice":
                    columns = columns[np.ix_(*_spans(step, columns.shape))]
            if (np.diff(columns.ravel()) != 1).any():
                return []
            found.append((path[-1], int(columns.flat[0])))
        return found

    @property
    def result(self) -> Message | None:
        """The instruction that has the whole product as [m, n], if there is only that."""
        sizes = [shapes.size(x.shape) for x, _ in self.pieces]
        return self.pieces[0][0] if sizes == [self.m * sum(self.columns)] else None

    def rebuild(self, builder: Builder, product: Message) -> Iterator[tuple[int, Message]]:
        """The id and the value of each result, from the float32 matrix."""
        for path in self.paths:
            shape, value = path[-1].shape, self._along(path, builder, product)
            value = builder.cast(value, shape.element_type)
            yield path[-1].id, builder.reshape(value, shape.dimensions)

    def _along(self, path: Sequence[Message], builder: Builder, x: Message) -> Message:
        if self.root.opcode == "dot":
            return builder.transpose(x, (1, 0)) if self.is_transposed else x
        x = builder.reshape(x, self._lengths_when_summed)
        for step in path:
            if step.opcode == "transpose":
                x = builder.transpose(x, step.dimensions)
            elif step.opcode == "slice":
                x = builder.slice(x, _spans(step, x.shape.dimensions))
        return x

    @property
    def _lengths_when_summed(self) -> list[int]:
        """Those of a multiplication. The summed dimensions keep their places."""
        lengths = self.root.shape.dimensions
        pairs = zip(lengths, itertools.accumulate(lengths, operator.mul), strict=True)
        return [length if size > self.k else 1 for length, size in pairs]


def _spans(x: Message, lengths: Sequence[int]) -> list[range]:
    """Of a slice, when its operand has these lengths instead."""
    pairs = zip(x.slice_dimensions, lengths, strict=True)
    return [range(span.start, min(span.limit, length), span.stride) for span, length in pairs]


def find(graph: Graph) -> list[Product]:
    """In the program's order. Those that the kernel can't take may still be prefetched for."""
    finders = {"dot": _of_a_dot, "multiply": _of_one_token}
    found = (finders[x.opcode](graph, x) for x in graph.instructions if x.opcode in finders)
    return [*filter(None, found)]


def _of_a_dot(graph: Graph, dot: Message) -> Product | None:
    numbers, operands = dot.dot_dimension_numbers, graph.operands(dot)
    contracted = [*numbers.lhs_contracting_dimensions], [*numbers.rhs_contracting_dimensions]
    if numbers.lhs_batch_dimensions or len(contracted[0]) != 1 or shapes.why_not_plain(dot.shape):
        return None
    found = []
    for side in (1, 0):
        x, w = operands[1 - side], operands[side]
        if not (weights := _weights(graph, w)):
            continue
        k = w.shape.dimensions[contracted[side][0]]
        is_transposed = side == 0 and shapes.size(x.shape) > k
        product = _checked(graph, Product(dot, x, k, weights, [[dot]], is_transposed), w)
        if dot.precision_config.algorithm or not graph.is_free(dot):
            product = product.refused("its matmul is annotated")
        elif contracted[side] != [0] or contracted[1 - side] != [len(x.shape.dimensions) - 1]:
            product = product.refused("its matmul has a transposed operand")
        elif is_transposed and len(dot.shape.dimensions) != 2:
            product = product.refused("its matmul's product is no matrix")
        found.append(product)
    return min(found, key=lambda x: bool(x.obstacle), default=None)


def _of_one_token(graph: Graph, root: Message) -> Product | None:
    """XLA multiplies the weights by a broadcast, and adds up their first long dimensions."""
    for operand, w in itertools.permutations(graph.operands(root)):
        repeated = graph.path_to(operand, ("reshape",))[0]
        if repeated.opcode != "broadcast":
            continue
        (x,) = graph.operands(repeated)
        k, long = shapes.size(x.shape), shapes.long_dimensions(repeated.shape)
        is_outermost = [d for d in repeated.dimensions if d in long] == _outermost(repeated, k)
        if not (is_outermost and (summed := _outermost(root, k))):
            continue
        if (weights := _weights(graph, w)) and (paths := _paths_to_sums(graph, root, {*summed})):
            return _checked(graph, Product(root, x, k, weights, paths), w)
    return None


def _outermost(x: Message, size: int) -> list[int]:
    """Its first long dimensions, if they have that many values together."""
    long = shapes.long_dimensions(x.shape)
    sizes = [*itertools.accumulate((x.shape.dimensions[d] for d in long), operator.mul)]
    return long[: sizes.index(size) + 1] if size in sizes else []


def _paths_to_sums(graph: Graph, x: Message, summed: set[int]) -> list[list[Message]]:
    """Through what XLA can put between a product and its sums. Empty if it has any other use."""
    if x.id == graph.computation.proto.root_id or not graph.is_free(x):
        return []
    long, paths = {*shapes.long_dimensions(x.shape)}, []
    for user in graph.users[x.id]:
        found: list[list[Message]] = []
        if user.opcode == "reduce":
            found = [[]] * (long & {*user.dimensions} == summed and is_plain_sum(graph, user))
        elif user.opcode == "transpose":
            moved = {to for to, d in enumerate(user.dimensions) if d in summed}
            found = _paths_to_sums(graph, user, moved)
        elif user.opcode == "slice" or is_widening(user):
            is_whole = all(user.shape.dimensions[d] == x.shape.dimensions[d] for d in summed)
            found = _paths_to_sums(graph, user, summed) if is_whole else []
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


def _checked(graph: Graph, product: Product, w: Message) -> Product:
    """`w` is the operand that the weights become."""
    source = graph.path_to(product.x, ("reshape",))[0]
    if is_widening(source) and w.shape.element_type == schema.F32:  # as the kernel does itself
        product = dataclasses.replace(product, x=graph.operands(source)[0])
    return product.refused(_obstacle(graph, product, w))


def _obstacle(graph: Graph, product: Product, w: Message) -> str | None:
    half, weights, k = product.x.shape.element_type, product.weights, product.k
    stored = {x.stack.shape.element_type for x in weights}
    if half not in schema.HALVES or w.shape.element_type not in (half, schema.F32):
        return _OTHER_TYPES
    if stored not in ({half}, {schema.S8}):
        is_cast = stored != {w.shape.element_type}
        return (
            "its matmul's weights are cast from another type than int8" if is_cast else _OTHER_TYPES
        )
    if not {path[-1].shape.element_type for path in product.paths} <= {half, schema.F32}:
        return "its matmul's product has a third type"
    if product.m > MAX_SKINNY_ROWS:
        return f"its matmul has more than {MAX_SKINNY_ROWS} rows"
    if k % 8 or any(x.nbytes % (VECTOR_BYTES * k) for x in weights):
        return "its matmul's sizes are not multiples of 8, or its int8 columns of 16"
    if len(weights) > MAX_WEIGHTS:
        return f"its matmul has more than {MAX_WEIGHTS} arrays of weights"
    if weights[1:] and _rows_before_join(graph.path_to(w, _CASTS)[0]) != k:
        return "its matmul's weights are joined in another shape"
    return None


def _rows_before_join(joined: Message) -> int:
    return math.prod(joined.shape.dimensions[: joined.dimensions[0]])


def _weights(graph: Graph, w: Message) -> list[Weights]:
    """The arrays that stand side by side in it. None at all if XLA would have to compute any."""
    *_, source = path = graph.path_to(w, _CASTS)[::-1]
    if sum(x.opcode == "convert" for x in path) > 1 or not all(map(graph.is_free, path[:-1])):
        return []
    if source.opcode == "concatenate":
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
    return (
        stored == {joined.shape.element_type} or joined.shape.element_type == w.shape.element_type
    )


def _is_at_rest(graph: Graph, x: Message) -> bool:
    source = graph.path_to(x, ("get-tuple-element",))[0]
    return source.opcode in ("parameter", "constant") and not shapes.why_not_plain(x.shape)
