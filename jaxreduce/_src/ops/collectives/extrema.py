"""`pmax` and `pmin`."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core import checkpointing, primitives
from jaxreduce._src.core.collectives import ALL_MAX, ALL_MIN, CollectiveSpec
from jaxreduce._src.core.options import Algorithm, Implementation, Options
from jaxreduce._src.core.primitives import Arrays, Dims, map_where, with_varying
from jaxreduce._src.core.replica_groups import AxisName, IndexGroups, ReplicaGroups
from jaxreduce._src.lowering import xla_fallback
from jaxreduce._src.lowering.dispatch import Dispatcher
from jaxreduce._src.ops.collectives import vmap_rules
from jaxreduce._src.ops.collectives.all_reduce import is_unreduced, vary


def pmax(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: IndexGroups | None = None,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """The largest of the ranks' values of `x`, like `jax.lax.pmax`. Like that, it has no gradient.

    The result is NaN where any rank's value is, and +0 is larger than -0. Of booleans, this is
    `any` and `pmin` is `all`. The arguments are those of `psum`.
    """
    groups = ReplicaGroups.over("pmax", axis_name, axis_index_groups)
    return _reduce(ALL_MAX, x, groups, Options(algorithm=algorithm, implementation=implementation))


def pmin(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: IndexGroups | None = None,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """The smallest of the ranks' values of `x`, like `jax.lax.pmin`. See `pmax`."""
    groups = ReplicaGroups.over("pmin", axis_name, axis_index_groups)
    return _reduce(ALL_MIN, x, groups, Options(algorithm=algorithm, implementation=implementation))


def _reduce(spec: CollectiveSpec, x: Any, groups: ReplicaGroups, options: Options) -> Any:
    if not groups.axes:
        return x

    def with_lax(xs: list[Any]) -> Any:
        return getattr(lax, spec.function)(xs, **groups.lax_arguments)

    def with_primitive(xs: list[Any]) -> Arrays:
        # Extrema within index groups still differ from group to group.
        equalized = groups.typed_axes() if groups.indices is None else frozenset()
        xs = vary([*map(jnp.asarray, xs)], groups, Options())
        return PRIMITIVES[spec].bind(*xs, groups=groups, options=options, equalized=equalized)

    leaves, tree = jax.tree.flatten(x)
    if any(map(jnp.iscomplexobj, leaves)):  # XLA's GPU compiler would abort the process
        raise TypeError(
            f"jaxreduce.{spec.function} takes no complex values, because they have no order. "
            "Pass their magnitudes or their real parts."
        )
    for_lax = [is_unreduced(leaf, groups, options) for leaf in leaves]
    leaves = map_where(for_lax, with_lax, leaves)
    return jax.tree.unflatten(tree, map_where([not f for f in for_lax], with_primitive, leaves))


def _result_type(x: Any, *, equalized: frozenset[Hashable], **_: Any) -> Any:
    return with_varying(x, x.mat.varying - equalized)


def _define(spec: CollectiveSpec) -> Any:
    fallback = functools.partial(xla_fallback.extremum, largest=spec is ALL_MAX)

    def batch(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
        groups, options = params["groups"], params["options"]
        if axis.name not in groups.axes:
            return primitive.bind(*xs, **params), dims
        ys = vmap_rules.over_vmap_axis(
            axis, xs, dims, options, lambda ys: fallback(ys, groups, options)
        )
        return [y[0] for y in ys], [None] * len(xs)

    dispatcher = Dispatcher(spec, fallback)
    primitive: Any = primitives.define(
        spec.function,
        result_type=_result_type,
        transpose=None,
        batch=batch,
        plan=dispatcher.plan,
        lower=dispatcher.lower,
    )
    checkpointing.follow_policies(
        primitive, in_lax=lambda *xs, groups, **_: getattr(lax, spec.function)([*xs], groups.axes)
    )
    return primitive


PRIMITIVES = {spec: _define(spec) for spec in (ALL_MAX, ALL_MIN)}
