"""Recognizes lax's collectives in a jaxpr, and tells which of them we can replace."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

# From the name of a lax primitive to that of the operation.
OPERATIONS = {
    "psum": "psum",
    "psum_invariant": "psum",
    "unreduced_psum": "psum",
    "psum_start": "psum",
    "psum_invariant_start": "psum",
    "unreduced_psum_start": "psum",
    "reduce_scatter": "psum_scatter",
    "unreduced_reduce_scatter": "psum_scatter",
    "reduce_scatter_start": "psum_scatter",
    "unreduced_reduce_scatter_start": "psum_scatter",
    "all_gather": "all_gather",
    "all_gather_invariant": "all_gather",
    "all_gather_reduced": "all_gather",
    "all_gather_start": "all_gather",
    "all_gather_reduced_start": "all_gather",
}


def why_left(eqn: JaxprEqn) -> str | None:
    """Why `swap_psum` leaves this equation of one of the `OPERATIONS` alone. None if it doesn't."""
    operand: Any = eqn.invars[0].aval
    if not mesh_axes(eqn):
        return "it runs along an axis of vmap, not of a mesh"
    if eqn.primitive.name.endswith("_start"):
        return "it is asynchronous"
    if OPERATIONS[eqn.primitive.name] != "all_gather" and not is_inexact(operand):
        return f"a sum of {operand.dtype} is exact already, and the kernels add only floats"
    return None


def axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    """The axes that a collective runs along. `vmap` leaves a dimension's number for its own."""
    names = eqn.params["axes" if "axes" in eqn.params else "axis_name"]
    return tuple(names) if isinstance(names, tuple | list) else (names,)


def mesh_axes(eqn: JaxprEqn) -> tuple[Hashable, ...]:
    manual = mesh_of(eqn).manual_axes
    return tuple(axis for axis in axes(eqn) if axis in manual)


def mesh_of(eqn: JaxprEqn) -> jax.sharding.AbstractMesh:
    with eqn.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def is_inexact(aval: Any) -> bool:
    return isinstance(aval, jax.core.ShapedArray) and jnp.issubdtype(aval.dtype, jnp.inexact)
