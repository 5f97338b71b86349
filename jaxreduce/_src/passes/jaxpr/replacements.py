"""The equations that take the place of one lax collective.

A collective over chosen axes and others becomes several: ours along the chosen ones, and lax's
along the rest, where an enclosing swap can still find it.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Primitive

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    PERMUTE,
    RAGGED_ALL_TO_ALL,
    REDUCE_SCATTER,
    CollectiveSpec,
)
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.ops.collectives import all_reduce, exchanges, extrema, gather_scatter, ragged
from jaxreduce._src.passes.jaxpr import lax_collectives, unreduced

Axes = tuple[Hashable, ...]

_GATHERED_TYPES: dict[str, gather_scatter.To] = {
    "all_gather": "varying",
    "reduce_scatter": "varying",
    "all_gather_invariant": "invarying",
    "all_gather_reduced": "reduced",
    "unreduced_reduce_scatter": "reduced",
}
_RENAMED = ("psum", "psum_invariant", "pvary", "pmax", "pmin", "ragged_all_to_all")


@dataclasses.dataclass(frozen=True)
class _Call:
    """A lax collective without its operand. Equal calls share their trace."""

    primitive: Primitive
    params: tuple[tuple[str, Any], ...]
    axes: Axes
    chosen: Axes
    options: Options

    def __getitem__(self, name: str) -> Any:
        return dict(self.params).get(name)

    @property
    def others(self) -> Axes:
        return tuple(axis for axis in self.axes if axis not in self.chosen)

    def runs(self) -> list[Axes]:
        """The axes in order, cut wherever a chosen one meets another."""
        return [tuple(run) for _, run in itertools.groupby(self.axes, self.chosen.__contains__)]

    def groups(self, axes: Axes) -> ReplicaGroups:
        return ReplicaGroups.over("swap_psum", axes, self["axis_index_groups"])

    def with_lax(self, x: jax.Array, **changes: Any) -> jax.Array:
        return self.primitive.bind(x, **dict(self.params) | changes)


def replace(eqn: JaxprEqn, chosen: Axes, options: Options) -> list[JaxprEqn]:
    name, axes = eqn.primitive.name, lax_collectives.axes(eqn)
    if chosen != axes and eqn.params.get("axis_index_groups"):
        raise ValueError(
            f"jaxreduce.swap_psum can't swap only {chosen} of a {name} over {axes}, because its "
            "axis_index_groups span them all. Choose all of those axes, or none."
        )
    spec = lax_collectives.SPECS.get(name)  # None for a mark
    if chosen == axes and name in _RENAMED:
        return [_rename(eqn, axes, options)]
    call = _Call(eqn.primitive, tuple(eqn.params.items()), axes, chosen, options)
    return jaxprs.in_place_of(eqn, _RULES[spec] if spec else _mark, call)


def _rename(eqn: JaxprEqn, axes: Axes, options: Options) -> JaxprEqn:
    """The common case, which a model has once per parameter, needs no tracing."""
    size = math.prod(jaxprs.mesh_of(eqn).shape[axis] for axis in axes)
    groups = ReplicaGroups(axes, size, eqn.params.get("axis_index_groups"))
    spec = lax_collectives.SPECS.get(eqn.primitive.name)
    params: dict[str, Any] = {"groups": groups, "options": options}
    if spec is None:
        return eqn.replace(
            primitive=all_reduce.pvary_p, params=params, effects=compat.axis_effects(axes)
        )
    if spec is RAGGED_ALL_TO_ALL:
        return eqn.replace(primitive=ragged.ragged_p, params=params)
    if spec in extrema.PRIMITIVES:
        types: list[Any] = [eqn.invars[0].aval, eqn.outvars[0].aval]
        params["equalized"] = types[0].mat.varying - types[1].mat.varying
        return eqn.replace(primitive=extrema.PRIMITIVES[spec], params=params)
    equalized = frozenset(axes if eqn.primitive.name == "psum_invariant" else ())
    params |= {"mean": False, "equalized": equalized}
    return eqn.replace(primitive=all_reduce.psum_p, params=params)


def _psum(call: _Call, x: jax.Array) -> jax.Array:
    # The chosen axes come last, so that the others add unquantized values.
    if call.others:
        x = call.with_lax(x, axes=call.others)
    groups = call.groups(call.chosen)
    if call.primitive.name == "unreduced_psum":
        x = unreduced.before_psum(x, groups)
    equalized = groups.typed_axes()
    return all_reduce.psum_p.bind(
        x, groups=groups, options=call.options, mean=False, equalized=equalized
    )[0]


def _mark(call: _Call, x: jax.Array) -> jax.Array:
    """The transpose of `_psum`."""
    groups = call.groups(call.chosen)
    (x,) = all_reduce.pvary_p.bind(x, groups=groups, options=call.options)
    if call.primitive.name == "preduced":
        x = unreduced.after_pvary(x, groups)
    return call.with_lax(x, axes=call.others) if call.others else x


def _psum_scatter(call: _Call, x: jax.Array) -> jax.Array:
    d, to = call["scatter_dimension"], _GATHERED_TYPES[call.primitive.name]
    for axes in call.runs():
        groups = call.groups(axes)
        if axes[0] in call.chosen:
            (x,) = gather_scatter.scatter(
                [gather_scatter.split(x, d, *groups.sizes)], groups, call.options, to
            )
        else:
            x = call.with_lax(x, axis_name=axes, axis_size=groups.size, tiled=True)
    return x if call["tiled"] else lax.squeeze(x, [d])


def _all_gather(call: _Call, x: jax.Array) -> jax.Array:
    d, to = call["all_gather_dimension"], _GATHERED_TYPES[call.primitive.name]
    x = x if call["tiled"] else jnp.expand_dims(x, d)
    for axes in reversed(call.runs()):
        groups = call.groups(axes)
        if axes[0] in call.chosen:
            (rows,) = gather_scatter.gather([x], groups, call.options, to)
            x = gather_scatter.arrange(rows, groups, to, d, tiled=True)
        else:
            x = call.with_lax(x, axis_name=axes, axis_size=groups.size, tiled=True)
    return x


def _all_to_all(call: _Call, x: jax.Array) -> jax.Array:
    groups = call.groups(call.axes)
    chunks = gather_scatter.split(x, call["split_axis"], *groups.sizes)
    return gather_scatter.join(
        exchanges.exchange([chunks], groups, call.options)[0], call["concat_axis"]
    )


def _ppermute(call: _Call, x: jax.Array) -> jax.Array:
    groups = call.groups(call.axes)
    return exchanges.permute(
        [x], groups, call.options, exchanges.sources_of(call["perm"], groups.size)
    )[0]


_RULES: dict[CollectiveSpec, Callable[[_Call, jax.Array], jax.Array]] = {
    ALL_REDUCE: _psum,
    REDUCE_SCATTER: _psum_scatter,
    ALL_GATHER: _all_gather,
    ALL_TO_ALL: _all_to_all,
    PERMUTE: _ppermute,
}
