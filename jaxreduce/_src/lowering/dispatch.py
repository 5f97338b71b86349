"""Sends each operand of a collective to the implementation that it gets."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxreduce._src.core import packing
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import (
    custom_calls,
    hierarchical,
    partitioning,
    selection,
    xla_fallback,
)
from jaxreduce._src.lowering.selection import Fallback, Native, Selection
from jaxreduce._src.runtime import tuning

# Each is a function of the modules `native`, `two_level` and `xla`.
Operation = Literal["all_reduce", "reduce_scatter", "all_gather"]

# Whether its operands and its results have a first dimension for the ranks.
_RANK_DIMENSIONS = {"all_reduce": (0, 0), "reduce_scatter": (1, 0), "all_gather": (0, 1)}


@dataclasses.dataclass(frozen=True)
class Launch:
    """Operands that travel together."""

    operands: list[int]
    choice: Selection
    options: Options


def plan(
    context: LoweringContext,
    operation: Operation,
    xs: Sequence[Any],
    groups: ReplicaGroups,
    options: Options,
) -> list[Launch]:
    is_reduction = operation != "all_gather"
    in_range: list[int] = []
    others: dict[Fallback, list[int]] = {}
    for i, x in enumerate(xs):
        if fallback := selection.against_operand(x, is_reduction=is_reduction):
            others.setdefault(fallback, []).append(i)
        elif x.size:
            in_range.append(i)
    launches = [Launch(operands, fallback, options) for fallback, operands in others.items()]
    for bucket in packing.buckets([xs[i] for i in in_range]):
        operands = [in_range[i] for i in bucket]
        size = packing.nbytes(xs[i] for i in operands)
        launches.append(Launch(operands, *_choose(context, operation, size, groups, options)))
    return launches


def _choose(
    context: LoweringContext,
    operation: Operation,
    size: int,
    groups: ReplicaGroups,
    options: Options,
) -> tuple[Selection, Options]:
    is_reduction = operation != "all_gather"
    tuned = tuning.fastest(context, operation, size, groups, options)
    if tuned is None:
        return selection.choose(context, groups, options, is_reduction=is_reduction), options
    # The measurement outranks our guesses. Processes must still agree, on the file too.
    insisting = dataclasses.replace(options, implementation="native")
    selected = selection.choose(context, groups, insisting, is_reduction=is_reduction)
    if isinstance(selected, Native) and tuned == "xla":
        return Fallback("JAXREDUCE_TUNING found XLA faster"), options
    if isinstance(selected, Fallback) or selected.hierarchy or operation != "all_reduce":
        return selected, options
    return selected, dataclasses.replace(options, algorithm=tuned)


def lower(
    ctx: mlir.LoweringRuleContext,
    operation: Operation,
    xs: Arrays,
    groups: ReplicaGroups,
    options: Options,
    **arguments: Any,
) -> Arrays:
    """A lowering rule's results. `arguments` go to the operation."""
    context = LoweringContext.of(ctx)
    spelled_out = operation != "all_gather" and bool(
        options.compression or options.deterministic or options.algorithm
    )
    static = all(isinstance(x.size, int) for x in xs)
    if spelled_out and not static:
        raise ValueError(f"jaxreduce: {options.given()} needs static shapes, not symbolic ones.")

    def run(xs: Arrays) -> Arrays:
        results: list[Any] = [None if x.size else _blank_result(operation, x, groups) for x in xs]
        for launch in plan(context, operation, xs, groups, options):
            selected = selection.accept(launch.choice, options)
            module = (
                xla_fallback
                if not selected
                else hierarchical
                if selected.hierarchy
                else custom_calls
            )
            indices = [i for i in launch.operands if results[i] is None]
            operands = [xs[i] for i in indices]
            where = selected.of(*(x.shape for x in operands)) if selected else groups
            ys = getattr(module, operation)(operands, where, launch.options, **arguments)
            for i, y in zip(indices, ys, strict=True):
                results[i] = y
        return results

    if not (context.automatic_axes and isinstance(context.mesh, Mesh) and static):
        return run(xs)
    launches = plan(context, operation, xs, groups, options)
    places = [selection.accept(launch.choice, options) for launch in launches]
    if not any(places) and operation == "all_reduce" and not spelled_out:
        return run(xs)  # XLA partitions its own without gathering
    with partitioning.described_as(
        operation, groups, options, arguments, launches, tuning.checksum()
    ):
        return partitioning.map_shards(
            run,
            xs,
            context.mesh,
            blank_result=lambda x: _blank_result(operation, x, groups),
            rank_dimensions=_RANK_DIMENSIONS[operation],
            mixes_positions=spelled_out and bool(options.compression),
        )


def _blank_result(operation: Operation, x: jax.Array, groups: ReplicaGroups) -> jax.Array:
    lead_in, lead_out = _RANK_DIMENSIONS[operation]
    return jnp.zeros((max(groups.sizes),) * lead_out + x.shape[lead_in:], x.dtype)
