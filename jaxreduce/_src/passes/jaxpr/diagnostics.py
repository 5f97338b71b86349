"""Tells a caller whose swap would be in vain."""

import dataclasses
import warnings
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxreduce._src.passes.jaxpr import jaxprs, lax_collectives
from jaxreduce._src.passes.jaxpr import no_vma as unchecked
from jaxreduce._src.passes.jaxpr.config import Request


@dataclasses.dataclass
class _Survey:
    axes: set[Hashable] = dataclasses.field(default_factory=set)  # of every mesh in sight
    reasons: set[str] = dataclasses.field(default_factory=set)  # for which collectives stay
    swaps: bool = False
    hidden: bool = False  # a hijax primitive holds something that would have been swapped


def check(jaxpr: Any, request: Request, name: str) -> None:
    """Raises if an axis is unknown, and warns if the swap has nothing to do or misses some."""
    survey = _survey(jaxpr, request)
    known = survey.axes.union(jax.sharding.get_abstract_mesh().axis_names)
    for axis in request.axes or ():
        if known and axis not in known:
            raise ValueError(
                f"jaxreduce.swap_psum: {axis!r} in axes={request.axes} is not an axis of a mesh "
                f"that {name} runs on. Use some of {sorted(known, key=str)}, or None for all."
            )
    if survey.hidden:
        warnings.warn(
            f"jaxreduce.swap_psum can't rewrite a hijax primitive, so some collectives in {name} "
            "stay XLA's. Swap the function that it calls, or turn off jax_remat3 and its like.",
            stacklevel=4,
        )
    elif not survey.swaps:
        sentences = [
            f"jaxreduce.swap_psum found nothing to swap in {name}.",
            *sorted(survey.reasons),
            "It replaces lax's psum, psum_scatter and all_gather under `jax.shard_map`. The "
            "collectives that XLA inserts for automatic sharding are out of its reach.",
        ]
        warnings.warn(" ".join(sentences), stacklevel=4)


@jaxprs.once_per_jaxpr
def _survey(jaxpr: Any, request: Request) -> _Survey:
    survey = _Survey()
    for eqn in jaxpr.eqns:
        survey.axes.update(lax_collectives.mesh_of(eqn).axis_names)
        if eqn.primitive.name == "shard_map":
            survey.axes.update(eqn.params["mesh"].axis_names)
        if request.axes_of(eqn) or unchecked.replicated_operands(eqn, request):
            survey.swaps = True
        elif eqn.primitive.name == "custom_vjp_call" and request.differentiated:
            survey.swaps = True  # for all we know: its rule is traced only later
        elif operation := lax_collectives.OPERATIONS.get(eqn.primitive.name):
            reason = lax_collectives.why_left(eqn) or f"it isn't along axes={request.axes}"
            survey.reasons.add(f"One {operation} stays, because {reason}.")
        for inner in jaxprs.within(tuple(eqn.params.values())):
            found = _survey(inner, request)
            survey.axes |= found.axes
            survey.reasons |= found.reasons
            survey.swaps |= found.swaps
            survey.hidden |= found.hidden
        for inner in _in_hijax_primitive(eqn):
            found = _survey(inner, request)
            survey.axes |= found.axes
            survey.hidden |= found.swaps or found.hidden
    return survey


def _in_hijax_primitive(eqn: JaxprEqn) -> list[Any]:
    values = getattr(eqn.params.get("_prim"), "params", {}).values()
    traced = [value.jaxpr for value in values if isinstance(value, jax.stages.Traced)]
    return [*traced, *jaxprs.within(tuple(values))]
