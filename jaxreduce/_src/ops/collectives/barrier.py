"""`barrier`."""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxreduce._src.core import primitives
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import AxisName, ReplicaGroups
from jaxreduce._src.lowering import custom_calls, selection, xla_fallback


def barrier(x: Any, axis_name: AxisName) -> Any:
    """Returns the pytree `x` once every rank along `axis_name` has computed its own.

    Only what depends on the result waits, and a barrier whose result is unused is removed.
    Tangents and cotangents pass through a barrier too.
    """
    groups = ReplicaGroups.over("barrier", axis_name)
    leaves, tree = jax.tree.flatten(x)
    return (
        jax.tree.unflatten(tree, barrier_p.bind(*leaves, groups=groups))
        if leaves and groups.axes
        else x
    )


def _batch(
    axis: Any, xs: Arrays, dims: Sequence[int | None], *, groups: ReplicaGroups
) -> tuple[Arrays, Sequence[int | None]]:
    others = tuple(name for name in groups.axes if name != axis.name)  # a vmap is always in step
    return barrier(list(xs), others), dims


def _lower(ctx: mlir.LoweringRuleContext, xs: Arrays, *, groups: ReplicaGroups) -> Arrays:
    if groups.size == 1:
        return xs
    selected = selection.accept(
        selection.for_fusion(LoweringContext.of(ctx), groups, Options()), Options()
    )
    return primitives.on_key_data(
        lambda ys: (
            custom_calls.barrier(ys, selected) if selected else xla_fallback.barrier(ys, groups)
        ),
        xs,
    )


barrier_p: Any = primitives.define(
    "barrier",
    result_type=lambda x, **_: x,
    transpose=lambda cts, **params: barrier_p.bind(*cts, **params),
    batch=_batch,
    lower=_lower,
    separable=False,
)
