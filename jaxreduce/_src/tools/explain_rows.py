"""The rows of `explain` for one equation. Ours come from the plan that lowering emits."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

from jax.extend.core import JaxprEqn

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs, packing, primitives
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.passes.hlo.ragged_dots import finding
from jaxreduce._src.passes.jaxpr import lax_collectives


@dataclasses.dataclass(frozen=True)
class Row:
    """One line of an `Explanation`: a call, or one launch of a call that needs several.

    Attributes:
      source: the caller's file and line.
      operation: the function's name. The gradients of a ragged matmul are "ragged_dot" too.
      shape: the types of one rank's operands.
      group: the mesh axes, and the number of ranks in a group. In a compiled program, it is the
        number of groups times the number of ranks in each.
      implementation: "native", "xla", "native + xla", "lax", "none" or "error".
      algorithm: None where XLA decides.
      codec: the compression that is applied.
      bytes_sent: by one rank. Padding counts only between hosts, and in the compressed rows of an
        exchange. For XLA's collectives it assumes a ring.
      reason: why the native kernel does not run, or why it goes through host memory. Under `enable`
        or `swap_psum` with `compression`, it also says why a sum is or is not compressed.
      count: how often a run of the program makes the call. None if that depends on the data.
      bytes_between_hosts: the part of `bytes_sent` that XLA sends for a hierarchical call.
      microseconds: the measured time of such a call with its kernel. If XLA runs the call, it is
        that of the fastest kernel. None if it has not been measured.
      xla_microseconds: the same for XLA's call. If the call is fused with a matmul or a norm, both
        times include that.
      fused: what else the call does in a compiled program: "slice", "cast", "residual", "norm",
        "prefetch", "matmul" or "activation".
    """

    source: str
    operation: str
    shape: str
    group: str | None
    implementation: str
    algorithm: str | None = None
    codec: str | None = None
    bytes_sent: int | None = None
    reason: str | None = None
    count: int | None = 1
    bytes_between_hosts: int = 0
    microseconds: float | None = None
    xla_microseconds: float | None = None
    fused: tuple[str, ...] = ()


def describe(eqn: JaxprEqn, context: LoweringContext) -> Iterator[Row]:
    if eqn.primitive.name in lax_collectives.SPECS:
        yield _lax(eqn)
    elif finding.is_ragged_dot(eqn):
        types = finding.describe_operands(eqn)
        reason = "it is lax's own; enable can replace it"
        yield Row(compat.source_line(eqn), "ragged_dot", types, None, "lax", reason=reason)
    elif eqn.primitive in primitives.PLANNERS:
        yield from _ours(eqn, context)


def _ours(eqn: JaxprEqn, context: LoweringContext) -> Iterator[Row]:
    xs, groups = [operand.aval for operand in eqn.invars], eqn.params.get("groups")
    plan = primitives.PLANNERS[eqn.primitive](context, xs, **eqn.params)
    for launch in plan.launches:
        yield Row(
            compat.source_line(eqn),
            "pmean" if eqn.params.get("mean") else eqn.primitive.name.removeprefix("jaxreduce_"),
            packing.describe([xs[i] for i in plan.shown or launch.operands]),
            groups and _group(groups.axes, groups.sizes),
            plan.implementation(launch),
            launch.algorithm,
            launch.codec,
            0 if _is_idle_permute(eqn) else launch.bytes_sent,
            plan.reason(launch),
            bytes_between_hosts=launch.bytes_between_hosts,
            microseconds=launch.microseconds,
            xla_microseconds=launch.xla_microseconds,
        )


def _lax(eqn: JaxprEqn) -> Row:
    spec, axes = lax_collectives.SPECS[eqn.primitive.name], lax_collectives.mesh_axes(eqn)
    xs = [operand.aval for operand in eqn.invars[: len(eqn.outvars)]]
    reason = lax_collectives.why_left(eqn) or "it is lax's own; swap_psum can replace it"
    row = Row(
        compat.source_line(eqn), spec.function, packing.describe(xs), None, "lax", reason=reason
    )
    if not axes or not isinstance(packing.nbytes(xs), int):
        return row
    size = math.prod(jaxprs.mesh_of(eqn).shape[axis] for axis in axes)
    sizes = {len(group) for group in eqn.params.get("axis_index_groups") or [range(size)]}
    sent = 0 if _is_idle_permute(eqn) else spec.bytes_sent(packing.nbytes(xs), max(sizes))
    return dataclasses.replace(row, group=_group(axes, sizes), bytes_sent=round(sent))


def _is_idle_permute(eqn: JaxprEqn) -> bool:
    if "sources" in eqn.params:
        return all(source in (-1, rank) for rank, source in enumerate(eqn.params["sources"]))
    return "perm" in eqn.params and all(source == target for source, target in eqn.params["perm"])


def _group(axes: Sequence[Any], sizes: set[int]) -> str:
    return f"{', '.join(map(str, axes))} ({' or '.join(map(str, sorted(sizes)))})"
