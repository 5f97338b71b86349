"""Puts the call in the place of a small sum and its neighbours. ffi/gpu/fused_sum.cc decodes it."""

import dataclasses
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreduce._src.core.collectives import ALL_REDUCE
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo.early.calling import Caller
from jaxreduce._src.passes.hlo.early.deciding import Candidate
from jaxreduce._src.passes.hlo.early.small import regions
from jaxreduce._src.passes.hlo.early.small.assembling import ROW_TYPES, Assembler
from jaxreduce._src.passes.hlo.early.small.expressions import Array, Expression, Place
from jaxreduce._src.passes.hlo.early.small.forms import AFTER, BEFORE, Form, Step
from jaxreduce._src.passes.hlo.early.small.products import Product, Weights
from jaxreduce._src.passes.hlo.early.small.tables import Table
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.deciding import Collective
from jaxreduce._src.planning import fused_sums
from jaxreduce._src.planning.fused_sums import Neighbours

_NAME = finding.FUSED_SUM.removeprefix(PREFIX)


@dataclasses.dataclass(frozen=True)
class SmallSum:
    total: Message
    alone: Form
    with_matmuls: Form | None
    misses: Sequence[tuple[str, str]]  # what is not fused, and why
    spec = ALL_REDUCE

    @property
    def collectives(self) -> list[Message]:
        return [self.total]

    @property
    def sent(self) -> Message:
        """As a matrix."""
        region = self.alone.sum.region
        return shapes.row_major(self.total.shape.element_type, (region.rows, region.width))

    @property
    def neighbour(self) -> str:
        return "norm" if "norm" in self.alone.fused else "matmul"

    @property
    def is_worth_a_call(self) -> bool:
        """XLA adds a residual by itself at no cost, within the next kernel."""
        return bool(self.with_matmuls) or "norm" in self.alone.fused

    def candidate(self, collective: Collective, *, is_in_a_loop: bool) -> Candidate:
        form, assembler = self.with_matmuls or self.alone, Assembler()
        assembler.add(form.sum.region.stores)
        neighbours = Neighbours(
            self.alone.fused,
            self.with_matmuls.fused if self.with_matmuls else (),
            form.before.k if form.before else 0,
            [columns for x in form.after for columns in x.columns],
            any(x.has_int8 for x in filter(None, [form.before, *form.after])),
            len(assembler.code),
            is_in_a_loop,
        )
        return Candidate(collective, neighbours=neighbours)

    def replace(self, caller: Caller) -> dict[int, Message | None]:
        """By id, the values that take the place of old instructions. None removes one.

        XLA drops the other instructions that the call has made needless.
        """
        builder, launch, sms = caller.builder, caller.launch, caller.sms
        total, form = self.total, self.with_matmuls if "matmul" in launch.fused else self.alone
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
        parts = caller.call(_NAME, writer.operands, [*results.values()], attributes)
        made = dict(zip(results, parts, strict=True))

        values: dict[int, Message | None] = dict.fromkeys(x.id for x in form.sum.region.members)
        values |= {id: x for id, x in made.items() if isinstance(id, int)}
        if form.after and not form.activation:
            whole, first = builder.sum_of_parts(made[AFTER]), 0
            for product in form.after:
                columns = range(first, first := first + sum(product.columns))
                values |= product.rebuild(
                    builder, builder.slice(whole, [range(product.m), columns])
                )
        return values


def summed(attributes: Mapping[str, Any]) -> Message:
    """The shape of what such a call sums."""
    step = attributes["sum"]
    dtype = np.dtype(ROW_TYPES[step["sum_type"]])
    return shapes.of_type(jax.ShapeDtypeStruct((step["rows"], step["width"]), dtype))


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
