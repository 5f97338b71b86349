"""The primitives of a mixture of experts. cpp/core/experts.h defines their tables.

A dispatch, and a combine whose weights are all 1, are each other's transpose. The derivative of a
weighted combine scales the rows where they are, and then takes that plain form.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad

from jaxreduce._src.core import primitives
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import custom_calls, requests, row_exchanges, xla_experts
from jaxreduce._src.ops.collectives import gather_scatter, vmap_rules
from jaxreduce._src.planning import dtypes, traffic
from jaxreduce._src.planning.plans import EMPTY, Fallback, Launch, Plan


def route(
    experts: jax.Array, groups: ReplicaGroups, options: Options, count: int, capacity: int
) -> Arrays:
    """The places of all ranks' choices, and this rank's group sizes, dropped and filled."""
    if experts.dtype != jnp.int32:  # an index that is invalid stays so
        bounds = jnp.iinfo(experts.dtype)
        experts = jnp.clip(experts, max(-2, bounds.min), min(count, bounds.max)).astype(jnp.int32)
    chosen, exact = _gather(experts, groups, options), options.exact()
    return route_p.bind(chosen, groups.own_rank(), options=exact, experts=count, capacity=capacity)


def dispatch(
    x: jax.Array,
    places: jax.Array,
    filled: jax.Array,
    groups: ReplicaGroups,
    options: Options,
    capacity: int,
) -> jax.Array:
    return dispatch_p.bind(x, places, filled, groups=groups, options=options, capacity=capacity)[0]


def combine(*xs: jax.Array, groups: ReplicaGroups, options: Options) -> jax.Array:
    """From the outputs, the places, `filled` and any weights."""
    return combine_p.bind(*xs, groups=groups, options=options)[0]


def _gather(x: jax.Array, groups: ReplicaGroups, options: Options) -> jax.Array:
    return gather_scatter.gather([x], groups, options.exact(), "varying")[0]


def _route_types(chosen: jax.Array, rank: jax.Array, *, experts: int, **_: Any) -> Arrays:
    count = chosen.sum(dtype=chosen.dtype)
    return [chosen, jnp.broadcast_to(count, experts // len(chosen)), count, count]


def _plan_route(context: LoweringContext, xs: Sequence[Any], *, options: Options, **_: Any) -> Plan:
    if 0 in xs[0].shape:
        return Plan([Launch(EMPTY, options)])
    if context.automatic_axes:
        return Plan([Launch(requests.not_manual(context), options)])
    selected = requests.check_shape(xs[0]) or requests.for_one_device(context, options)
    return Plan([Launch(selected, options)])


def _lower_route(
    context: LoweringContext, plan: Plan, xs: Arrays, *, options: Options, **sizes: Any
) -> Arrays:
    if not (selected := plan.fused_kernel):
        return xla_experts.route(*xs, **sizes)
    results = jax.eval_shape(functools.partial(_route_types, **sizes), *xs)
    capacity = np.int32(sizes["capacity"])
    return custom_calls.describe("moe_route", selected, xs, results, capacity=capacity).emit(*xs)


def _plan(
    name: str,
    context: LoweringContext,
    xs: Sequence[Any],
    *,
    groups: ReplicaGroups,
    options: Options,
    **_: Any,
) -> Plan:
    if xla_experts.is_empty(xs):
        return Plan([Launch(EMPTY, options)])
    obstacle: Fallback | None = dtypes.check(xs[0].dtype) if name == "moe_combine" else None
    rows = traffic.rows_routed(name, xs[1].shape) if isinstance(xs[1].size, int) else None
    types = [*map(primitives.data_type, xs)]
    return row_exchanges.plan(context, types, groups, options, rows_sent=rows, obstacle=obstacle)


def _lower_dispatch(
    context: LoweringContext,
    plan: Plan,
    xs: Arrays,
    *,
    groups: ReplicaGroups,
    options: Options,
    capacity: int,
) -> Arrays:
    if not plan.fused_kernel:
        return xla_experts.dispatch(xs, groups, options, capacity=capacity, context=context)
    call = "moe_dispatch", context, plan.launches[0]
    return primitives.on_key_data(
        lambda x: [row_exchanges.emit(*call, x, xs[1:], rows=capacity, in_vectors=True)], xs[:1]
    )


def _lower_combine(
    context: LoweringContext, plan: Plan, xs: Arrays, *, groups: ReplicaGroups, options: Options
) -> Arrays:
    if not plan.fused_kernel:
        return xla_experts.combine(xs, groups, options, context=context)
    call, tokens = ("moe_combine", context, plan.launches[0]), xs[1].shape[1]
    return [
        row_exchanges.emit(
            *call, xs[:1], xs[1:], rows=tokens, in_vectors=True, weighted=len(xs) > 3
        )
    ]


def _dispatch_jvp(primals: Arrays, tangents: Arrays, **params: Any) -> tuple[Arrays, Arrays]:
    return dispatch_p.bind(*primals, **params), dispatch_p.bind(tangents[0], *primals[1:], **params)


def _scale(
    rows: jax.Array, weights: jax.Array, places: jax.Array, groups: ReplicaGroups, options: Options
) -> jax.Array:
    """Multiplies each of this rank's rows by the weight of its choice."""
    positions = xla_experts.own_rows(places, groups, len(rows))
    blank = jnp.zeros_like(weights, shape=len(rows))
    by_row = blank.at[positions].add(_gather(weights, groups, options), mode="drop")
    return rows.astype(weights.dtype) * by_row[:, None]


def _combine_jvp(
    primals: Arrays, tangents: Sequence[Any], *, groups: ReplicaGroups, options: Options
) -> tuple[Arrays, Arrays]:
    outputs, places, filled, *weighted = primals
    scale = functools.partial(_scale, places=places, groups=groups, options=options)
    tangent = tangents[0]
    if weighted:
        pairs = (tangents[0], weighted[0]), (outputs, tangents[3])
        terms = [scale(*pair) for pair in pairs if not any(isinstance(x, ad.Zero) for x in pair)]
        tangent = functools.reduce(jnp.add, terms).astype(outputs.dtype)
    params: dict[str, Any] = {"groups": groups, "options": options}
    return [combine(*primals, **params)], [combine(tangent, places, filled, **params)]


def _transpose_dispatch(
    cts: Sequence[Any],
    x: Any,
    *tables: jax.Array,
    groups: ReplicaGroups,
    options: Options,
    **_: Any,
) -> list[Any]:
    return [
        combine(ad.instantiate_zeros(cts[0]), *tables, groups=groups, options=options),
        None,
        None,
    ]


def _transpose_combine(
    cts: Sequence[Any],
    outputs: Any,
    places: jax.Array,
    filled: jax.Array,
    *weighted: Any,
    groups: ReplicaGroups,
    options: Options,
) -> list[Any]:
    ct = ad.instantiate_zeros(cts[0])
    if not weighted:
        return [dispatch(ct, places, filled, groups, options, outputs.aval.shape[0]), None, None]

    # Only `linear_transpose` comes here. A derivative has scaled the rows already.
    def combined(rows: jax.Array, weights: jax.Array) -> jax.Array:
        return combine(rows, places, filled, weights, groups=groups, options=options)

    xs = outputs, weighted[0]
    known = [ad.zeros_like_aval(x.aval) if ad.is_undefined_primal(x) else x for x in xs]
    gradients = jax.vjp(combined, *known)[1](ct)
    first, last = (
        g if ad.is_undefined_primal(x) else None for x, g in zip(xs, gradients, strict=True)
    )
    return [first, None, None, last]


def _batch(name: str, axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
    primitive, fallback = {
        "moe_route": (route_p, None),
        "moe_dispatch": (dispatch_p, xla_experts.dispatch),
        "moe_combine": (combine_p, xla_experts.combine),
    }[name]
    if not fallback or axis.name not in params["groups"].axes:
        return vmap_rules.in_turn(axis, functools.partial(primitive.bind, **params), xs, dims)
    in_vmap = functools.partial(fallback, **params)
    return vmap_rules.over_vmap_axis(axis, xs, dims, params["options"], in_vmap), [0]


def _rows_like(x: jax.Array, rows: int) -> Arrays:
    shape = rows, x.shape[1]
    return [jnp.zeros_like(x, shape=shape) if x.shape[0] == 0 else jnp.broadcast_to(x[:1], shape)]


route_p = primitives.define_fused(
    "moe_route",
    typed_as=_route_types,
    batch=functools.partial(_batch, "moe_route"),
    plan=_plan_route,
    lower=_lower_route,
)
dispatch_p = primitives.define_fused(
    "moe_dispatch",
    typed_as=lambda x, *_, capacity, **__: _rows_like(x, capacity),
    batch=functools.partial(_batch, "moe_dispatch"),
    plan=functools.partial(_plan, "moe_dispatch"),
    lower=_lower_dispatch,
    jvp=_dispatch_jvp,
    transpose=_transpose_dispatch,
)
combine_p = primitives.define_fused(
    "moe_combine",
    typed_as=lambda outputs, places, *_, **__: _rows_like(outputs, places.shape[1]),
    batch=functools.partial(_batch, "moe_combine"),
    plan=functools.partial(_plan, "moe_combine"),
    lower=_lower_combine,
    jvp=_combine_jvp,
    transpose=_transpose_combine,
)
