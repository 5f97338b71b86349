"""Recognizes lax's collectives in a jaxpr, and tells which of them we can replace."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.collectives import PERMUTE, REPLACEABLE, CollectiveSpec
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.planning import dtypes

# By the name of a lax primitive.
SPECS = {name: spec for spec in REPLACEABLE for name in spec.lax_primitives}
_OUR_SPECS = {PREFIX + spec.function: spec for spec in REPLACEABLE}


def spec_of(eqn: JaxprEqn) -> CollectiveSpec | None:
    """For a collective of lax's, or for its namesake."""
    return SPECS.get(eqn.primitive.name) or _OUR_SPECS.get(eqn.primitive.name)


def is_swapped(eqn: JaxprEqn) -> bool:
    """Whether it is a collective that has taken the place of lax's."""
    return eqn.primitive.name in _OUR_SPECS and eqn.params["options"].is_swapped


def why_left(eqn: JaxprEqn) -> str | None:
    """Why `swap_psum` leaves a collective in `SPECS` unchanged. None if it replaces it."""
    operand: Any = eqn.invars[0].aval
    if not mesh_axes(eqn):
        return "it runs along an axis of vmap, not of a mesh"
    if eqn.primitive.name.endswith("_start"):
        return "it is asynchronous"
    spec = SPECS[eqn.primitive.name]
    if is_indivisible(spec, operand) and mesh_axes(eqn) != axes(eqn):
        return "it also runs along an axis of vmap"
    in_order = tuple(axis for axis in jaxprs.mesh_of(eqn).axis_names if axis in axes(eqn))
    if spec is PERMUTE and axes(eqn) != in_order:  # what that means depends on JAX's version
        return "its axes are not in the mesh's order"
    if is_exact(spec, operand) and (fallback := dtypes.check(operand.dtype, spec)):
        return f"it is exact already, and {fallback.reason}"
    return None


def is_exact(spec: CollectiveSpec, operand: Any) -> bool:
    """Whether it is a reduction whose result no option changes."""
    return spec.is_reduction and not (spec.is_sum and is_inexact(operand))


def is_indivisible(spec: CollectiveSpec, operand: Any) -> bool:
    """Whether it does not divide into a step for each axis, or would gain too little from that."""
    return spec.is_exchange or is_exact(spec, operand)


def axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    """The axes that a collective runs along. `vmap` leaves a dimension's number for its own."""
    names = eqn.params["axes" if "axes" in eqn.params else "axis_name"]
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def groups(eqn: JaxprEqn) -> tuple[tuple[Hashable, ...], Hashable]:
    """The axes and the `axis_index_groups` of a collective, which may be ours."""
    if "groups" in eqn.params:
        return eqn.params["groups"].axes, eqn.params["groups"].indices
    return axes(eqn), eqn.params.get("axis_index_groups")


def mesh_axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    manual = jaxprs.mesh_of(eqn).manual_axes
    return tuple(axis for axis in axes(eqn) if axis in manual)


def is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)
