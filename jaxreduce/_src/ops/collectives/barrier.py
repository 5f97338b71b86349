"""`barrier`."""

from collections.abc import Sequence
from typing import Any

import jax

from jaxreduce._src.core import primitives
from jaxreduce._src.core.collectives import ALL_GATHER
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import AxisName, ReplicaGroups
from jaxreduce._src.lowering import custom_calls, requests, xla_fallback
from jaxreduce._src.planning.plans import ONE_RANK, Launch, Plan


def barrier(x: Any, axis_name: AxisName) -> Any:
    """Returns the pytree `x` once every rank along `axis_name` has computed its own.

    Only what depends on the result waits, and a barrier whose result is unused is removed.
    Tangents and cotangents pass through a barrier too.
    """
    groups = ReplicaGroups.over("barrier", axis_name)
    leaves, tree = jax.tree.flatten(x)
    if not leaves or not groups.axes:
        return x
    return jax.tree.unflatten(tree, barrier_p.bind(*leaves, groups=groups))


def _batch(
    axis: Any, xs: Arrays, dims: Sequence[int | None], *, groups: ReplicaGroups
) -> tuple[Arrays, Sequence[int | None]]:
    others = tuple(name for name in groups.axes if name != axis.name)  # a vmap is always in step
    return barrier(list(xs), others), dims


def _plan(context: LoweringContext, xs: Sequence[Any], *, groups: ReplicaGroups) -> Plan:
    launch = Launch(ONE_RANK, Options())
    if groups.size > 1:  # it is planned as a gather of nothing
        launch = requests.for_collective(context, ALL_GATHER, groups, Options(), [], "bulk")
    return Plan([Launch(launch.selection, launch.options, range(len(xs)))])


def _lower(context: LoweringContext, plan: Plan, xs: Arrays, *, groups: ReplicaGroups) -> Arrays:
    selected = plan.launches[0].accept()

    def wait(ys: Arrays) -> Arrays:
        if not selected:
            return xla_fallback.barrier(ys, groups)
        call = custom_calls.describe("barrier", selected, ys, ys, context.origin)
        return call.emit(*ys, input_output_aliases={i: i for i in range(len(ys))})

    return xs if groups.size == 1 else primitives.on_key_data(wait, xs)


barrier_p: Any = primitives.define(
    "barrier",
    result_type=lambda x, **_: x,
    transpose=lambda cts, **params: barrier_p.bind(*cts, **params),
    batch=_batch,
    plan=_plan,
    lower=_lower,
    separable=False,
)
