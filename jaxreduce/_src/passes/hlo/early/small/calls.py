"""Puts the call in the place of a small sum and its neighbours. ffi/gpu/fused_sum.cc decodes it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from jaxreduce._src.passes.hlo.early.matches import Call
from jaxreduce._src.passes.hlo.early.small import regions
from jaxreduce._src.passes.hlo.early.small.assembling import ROW_TYPES, Assembler
from jaxreduce._src.passes.hlo.early.small.expressions import Array, Expression, Place
from jaxreduce._src.passes.hlo.early.small.matching import AFTER, BEFORE, SmallSum, Step
from jaxreduce._src.passes.hlo.early.small.products import Product, Weights
from jaxreduce._src.passes.hlo.early.small.tables import Table
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.planning import fused_sums


def replace(
    match: SmallSum, fused: Sequence[str], sms: int, builder: Builder, call: Call
) -> dict[int, Message | None]:
    """By id, the values that take the place of old instructions. None removes one.

    XLA drops the other instructions that the call has made needless.
    """
    total, form = match.total, match.with_matmuls if "matmul" in fused else match.alone
    assert form
    steps = [*filter(None, (form.sum, form.activation))]
    matmuls = {BEFORE: [form.before] if form.before else [], AFTER: form.after}
    results: dict[Hashable, Message] = {
        x.id: shapes.row_major(x.shape.element_type, x.shape.dimensions)
        for step in steps
        for x in step.region.results
    }
    results |= {name: _parts(some, sms) for name, some in matmuls.items() if some}
    writer = _Writer(builder, results)
    attributes = {name: writer.matmul(name, some) for name, some in matmuls.items() if some}
    attributes["sum"] = writer.rows(form.sum, total, form.term)
    if form.activation:
        attributes["activation"] = writer.rows(form.activation, total)
    made = dict(zip(results, call(writer.operands, [*results.values()], **attributes), strict=True))

    values: dict[int, Message | None] = dict.fromkeys(x.id for x in form.sum.region.members)
    values |= {id: x for id, x in made.items() if isinstance(id, int)}
    if form.after and not form.activation:
        whole, first = builder.sum_of_parts(made[AFTER]), 0
        for product in form.after:
            columns = range(first, first := first + sum(product.columns))
            values |= product.rebuild(builder, builder.slice(whole, [range(product.m), columns]))
    return values


def summed(attributes: Mapping[str, Any]) -> Message:
    """The shape of what such a call sums."""
    step = attributes["sum"]
    (number,) = (n for n, x in schema.DTYPES.items() if x.name == ROW_TYPES[step["sum_type"]])
    return shapes.row_major(number, (step["rows"], step["width"]))


def _parts(products: Sequence[Product], sms: int) -> Message:
    columns = [columns for x in products for columns in x.columns]
    splits = fused_sums.splits(products[0].k, columns, sms)
    return shapes.row_major(schema.F32, (splits, products[0].m, sum(columns)))


class _Writer:
    """Its tables number the results first, and then the operands as it meets them."""

    def __init__(self, builder: Builder, results: Mapping[Hashable, Message]) -> None:
        self._builder, self._results = builder, results
        self._numbers = {key: number for number, key in enumerate(results)}
        self.operands: list[Message] = []

    def matmul(self, name: str, products: Sequence[Product]) -> dict[str, Any]:
        terms = (
            (self._number(product.x.id), *self._weights(weights))
            for product in products
            for weights in product.weights
        )
        return {"parts": np.int32(self._number(name)), "terms": _table(terms)}

    def rows(self, step: Step, total: Message, term: Expression | None = None) -> dict[str, Any]:
        assembler = Assembler()
        assembler.add([(term, Place.SUM)] if term else [])
        length_before_sum = len(assembler.code)
        assembler.add(step.region.stores)
        return {
            "rows": np.int32(step.region.rows),
            "width": np.int32(step.region.width),
            "sum_type": np.int32(ROW_TYPES.index(regions.name_of(total))),
            "length_before_sum": np.int32(length_before_sum),
            "arrays": _table(self._array(x, step.region.width) for x in assembler.arrays),
            "scalars": np.float32(assembler.scalars).view(np.int32),
            "code": _table(x.words for x in assembler.code),
            "upcoming": _table(map(self._weights, step.upcoming)),
        }

    def _weights(self, weights: Weights) -> tuple[int, int]:
        stack, layer, _ = weights
        if isinstance(layer, int):
            return self._number(stack.id), self._constant(np.int32(layer))
        return self._number(stack.id), -1 if layer is None else self._number(layer.id)

    def _array(self, array: Array, width: int) -> tuple[int, ...]:
        buffer, first, row_stride, has_columns, parts = array
        is_table = isinstance(buffer, Table)
        number = (
            self._constant(buffer.entries()) if isinstance(buffer, Table) else self._number(buffer)
        )
        parts = self._results[buffer].dimensions[0] if buffer in (BEFORE, AFTER) else parts
        return number, first, row_stride, 2**16 if is_table else width if has_columns else 1, parts

    def _constant(self, value: Any) -> int:
        self.operands.append(constant := self._builder.constant(value))
        return self._numbers.setdefault(constant.id, len(self._numbers))

    def _number(self, key: Any) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self._numbers)
            self.operands.append(self._builder.computation[key])
        return self._numbers[key]


def _table(rows: Iterable[Sequence[Any]]) -> np.ndarray:
    return np.array([entry for row in rows for entry in row], np.int32)
