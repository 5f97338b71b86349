"""What `explain` says of one equation. Every verdict comes from the function that lowering asks."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxreduce._src import compat
from jaxreduce._src.core import packing
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import dispatch, selection, xla_fallback
from jaxreduce._src.lowering.dispatch import Operation
from jaxreduce._src.lowering.selection import Fallback, Native, Selection
from jaxreduce._src.numerics.codecs import block_int
from jaxreduce._src.ops.matmul import async_input as async_matmul
from jaxreduce._src.ops.matmul import rules as matmul_rules
from jaxreduce._src.ops.quantize import rules as quantize_rules
from jaxreduce._src.ops.rms_norm import rules as norm_rules
from jaxreduce._src.passes.jaxpr import lax_collectives
from jaxreduce._src.runtime import backends, tuning

_COLLECTIVES: dict[str, Any] = {name: operation for operation, name in tuning.OPERATIONS.items()}
_ONLY_RETYPE = ("pvary", "fp8_tangent", "cast")


@dataclasses.dataclass(frozen=True)
class Row:
    """One call, or one launch of a call that takes several."""

    source: str  # file:line
    operation: str
    shape: str  # of a rank's operands
    group: str | None
    implementation: str  # "native", "xla", "native + xla", "lax", "none" or "error"
    algorithm: str | None = None
    codec: str | None = None
    bytes_sent: int | None = None  # by a rank, without padding; for XLA, those of a ring
    reason: str | None = None  # why the native kernel doesn't run


def describe(eqn: JaxprEqn, context: LoweringContext) -> Iterator[Row]:
    insists = getattr(eqn.params.get("options"), "implementation", None) == "native"
    for row in _describe(eqn, context):
        raises = insists and row.implementation == "xla"
        yield dataclasses.replace(row, implementation="error") if raises else row


def _describe(eqn: JaxprEqn, context: LoweringContext) -> Iterator[Row]:
    name, params = eqn.primitive.name, eqn.params
    if name in lax_collectives.OPERATIONS:
        yield _lax(eqn, context)
        return
    operation = name.removeprefix("jaxreduce_")
    if operation == name or operation in _ONLY_RETYPE:
        return
    xs: list[Any] = [operand.aval for operand in eqn.invars]
    groups: Any = params.get("groups")
    group = groups and _group(groups.axes, groups.sizes)
    row = Row(
        compat.source_line(eqn),
        "pmean" if params.get("mean") else operation,
        _shapes(xs),
        group,
        "",
    )
    if operation in _COLLECTIVES:
        yield from _collective(row, context, _COLLECTIVES[operation], xs, groups, params["options"])
    elif operation == "barrier":
        yield _with_choice(row, selection.for_fusion(context, groups, Options()))
    elif operation == "quantize_fp8":
        row = dataclasses.replace(row, shape=_shapes(xs[:1]), algorithm=params["recipe"].scaling)
        yield _with_choice(
            row, quantize_rules.choose(context, xs[0], params["recipe"], params["options"])
        )
    elif operation == "async_input_matmul":
        reason = async_matmul.why_no_kernel(context.platforms[0], xs[0], xs[1], params["dot"])
        yield dataclasses.replace(
            row, implementation="native + xla" if reason else "native", reason=reason
        )
    else:
        yield from _fused(row, context, xs, params)


def _fused(
    row: Row, context: LoweringContext, xs: Sequence[Any], params: dict[str, Any]
) -> Iterator[Row]:
    """Without its own kernel, it is a collective and XLA's arithmetic."""
    groups, options, x = params["groups"], params["options"], xs[0]
    operation: Operation
    if row.operation == "psum_rms_norm":
        operation, selected = "all_reduce", norm_rules.choose(context, x, xs[1], groups, options)
    elif row.operation == "all_gather_matmul":
        operation = "all_gather"
        selected = matmul_rules.choose(context, x, xs[1], math.prod(x.shape[:-1]), **params)
    else:
        operation = "reduce_scatter"
        rhs = jax.ShapeDtypeStruct((sum(y.shape[0] for y in xs[1::2]), xs[1].shape[1]), xs[1].dtype)
        selected = matmul_rules.choose(context, x, rhs, math.prod(x.shape[1:-1]), **params)
        x = jax.ShapeDtypeStruct((*x.shape[:-1], rhs.shape[1]), params["dot"].dtype)
    if isinstance(selected, Native):
        yield _with_traffic(_with_choice(row, selected), operation, [x], groups, options, selected)
        return
    for part in _collective(row, context, operation, [x], groups, options):
        implementation = "native + xla" if part.implementation == "native" else part.implementation
        reason = part.reason or selected.reason
        yield dataclasses.replace(
            part, shape=row.shape, implementation=implementation, reason=reason
        )


def _collective(
    row: Row,
    context: LoweringContext,
    operation: Operation,
    xs: Sequence[Any],
    groups: ReplicaGroups,
    options: Options,
) -> Iterator[Row]:
    if groups.sizes == {1}:
        yield _with_choice(row, Fallback("a group of one rank sends nothing", is_noop=True))
        return
    for launch in dispatch.plan(context, operation, xs, groups, options):
        operands = [xs[i] for i in launch.operands]
        part = _with_choice(dataclasses.replace(row, shape=_shapes(operands)), launch.choice)
        yield _with_traffic(part, operation, operands, groups, launch.options, launch.choice)


def _lax(eqn: JaxprEqn, context: LoweringContext) -> Row:
    operation, axes = lax_collectives.OPERATIONS[eqn.primitive.name], lax_collectives.mesh_axes(eqn)
    xs = [operand.aval for operand in eqn.invars]
    reason = lax_collectives.why_left(eqn) or "it is lax's own; swap_psum can replace it"
    row = Row(compat.source_line(eqn), operation, _shapes(xs), None, "lax", reason=reason)
    if not axes or not isinstance(packing.nbytes(xs), int):
        return row
    size = math.prod(lax_collectives.mesh_of(eqn).shape[axis] for axis in axes)
    sizes = {len(group) for group in eqn.params.get("axis_index_groups") or [range(size)]}
    sent = _bytes_sent(_COLLECTIVES[operation], None, packing.nbytes(xs), max(sizes))
    return dataclasses.replace(row, group=_group(axes, sizes), bytes_sent=round(sent))


def _with_choice(row: Row, selected: Selection) -> Row:
    if isinstance(selected, Fallback):
        return dataclasses.replace(
            row, implementation="none" if selected.is_noop else "xla", reason=selected.reason
        )
    return dataclasses.replace(
        row, implementation="native + xla" if selected.hierarchy else "native"
    )


def _with_traffic(
    row: Row,
    operation: Operation,
    xs: Sequence[Any],
    groups: ReplicaGroups,
    options: Options,
    selected: Selection,
) -> Row:
    size, ranks = packing.nbytes(xs), max(groups.sizes)
    if not isinstance(size, int):  # symbolic
        return row
    compression = None if operation == "all_gather" else options.compression
    packed = (
        sum(x.size for x in xs) * (4 * options.bits + 2) / block_int.BLOCK if compression else size
    )
    if isinstance(selected, Native) and selected.hierarchy:
        algorithm, hosts = "two_level", len(selected.hierarchy.ranks)
        on_host = ranks // hosts
        if operation == "all_gather":
            size, packed = size * hosts, packed * on_host
        sent = _bytes_sent(operation, None, size, on_host)
        sent += _bytes_sent(operation, None, packed / on_host, hosts)
    else:
        algorithm = _algorithm(operation, xs, groups, options, selected)
        sent = _bytes_sent(operation, algorithm, packed, ranks)
    return dataclasses.replace(row, algorithm=algorithm, codec=compression, bytes_sent=round(sent))


def _algorithm(
    operation: Operation,
    xs: Sequence[Any],
    groups: ReplicaGroups,
    options: Options,
    selected: Selection,
) -> Any:
    size, ranks = packing.nbytes(xs), max(groups.sizes)
    if isinstance(selected, Fallback) and not (
        options.compression or xla_fallback.needs_order(xs[0], options)
    ):
        return None
    if operation != "all_reduce" or options.compression or options.algorithm:
        return options.algorithm or "two_shot"
    if isinstance(selected, Fallback):
        return xla_fallback.ordered_algorithm(max(packing.nbytes([x]) for x in xs), ranks)
    backend = backends.load(selected.platform)
    return "one_shot" if backend.is_one_shot(size, selected.groups[0]) else "two_shot"


def _bytes_sent(operation: Operation, algorithm: str | None, size: float, ranks: int) -> float:
    if operation == "all_gather" or algorithm == "one_shot":
        return size * (ranks - 1)
    return size * (ranks - 1) / ranks * (2 if operation == "all_reduce" else 1)


def _shapes(xs: Sequence[Any]) -> str:
    shapes = [f"{x.dtype}{list(x.shape)}".replace(" ", "") for x in xs]
    return ", ".join(shapes) if len(xs) <= 3 else f"{shapes[0]} and {len(xs) - 1} more"


def _group(axes: Sequence[Any], sizes: set[int]) -> str:
    return f"{', '.join(map(str, axes))} ({' or '.join(map(str, sorted(sizes)))})"
