"""A change of type that lets `psum` and `pvary` stand in for their unreduced counterparts.

JAX has no such cast, because it is sound only as half of a pair: from unreduced to varying just
before a `psum`, and from varying to reduced just after a `pvary`. Each pair is the other's
transpose.
"""

from typing import Any

import jax

from jaxreduce._src.core import primitives
from jaxreduce._src.core.replica_groups import ReplicaGroups


def before_psum(x: jax.Array, groups: ReplicaGroups) -> jax.Array:
    return _cast_p.bind(x, groups=groups, reduced=False)[0]


def after_pvary(x: jax.Array, groups: ReplicaGroups) -> jax.Array:
    return _cast_p.bind(x, groups=groups, reduced=True)[0]


def _cast_type(x: Any, *, groups: ReplicaGroups, reduced: bool) -> Any:
    axes = frozenset(groups.axes)
    mat = jax.sharding.ManualAxisType(
        varying=x.mat.varying - axes if reduced else x.mat.varying | axes,
        reduced=x.mat.reduced | axes if reduced else x.mat.reduced,
        unreduced=x.mat.unreduced - axes,
    )
    return x.update(manual_axis_type=mat)


_cast_p: Any = primitives.define(
    "cast",
    result_type=_cast_type,
    transpose=lambda cts, *, groups, reduced: _cast_p.bind(
        *cts, groups=groups, reduced=not reduced
    ),
    batch=lambda axis, xs, dims, **params: (_cast_p.bind(*xs, **params), dims),
)
