"""Recognizes lax's collectives in a jaxpr, and tells which of them we can replace."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.collectives import COLLECTIVES

# By the name of a lax primitive.
SPECS = {name: spec for spec in COLLECTIVES for name in spec.lax_primitives}


def why_left(eqn: JaxprEqn) -> str | None:
    """Why `swap_psum` leaves a collective in `SPECS` unchanged. None if it replaces it."""
    operand: Any = eqn.invars[0].aval
    if not mesh_axes(eqn):
        return "it runs along an axis of vmap, not of a mesh"
    if eqn.primitive.name.endswith("_start"):
        return "it is asynchronous"
    if SPECS[eqn.primitive.name].is_reduction and not is_inexact(operand):
        return f"a sum of {operand.dtype} is exact already, and the kernels add only floats"
    return None


def axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    """The axes that a collective runs along. `vmap` leaves a dimension's number for its own."""
    names = eqn.params["axes" if "axes" in eqn.params else "axis_name"]
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def mesh_axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    manual = jaxprs.mesh_of(eqn).manual_axes
    return tuple(axis for axis in axes(eqn) if axis in manual)


def is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)
