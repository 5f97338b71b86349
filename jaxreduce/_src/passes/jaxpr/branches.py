"""Gives back to XLA the swapped calls that the ranks of a group may not all reach.

XLA lets a collective in one branch meet its like in another. Our kernels take that for a fault,
because they match calls by their place in the program.

This looks at a whole program when it is lowered. Only then are the branches around a swapped
function in sight, and the sums of its gradient.
"""

import dataclasses
from typing import Any

from jax.extend.core import JaxprEqn

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs, programs
from jaxreduce._src.core.log import warn
from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.jaxpr import differences, lax_collectives, replacements
from jaxreduce._src.passes.jaxpr.differences import NONE, Difference
from jaxreduce._src.passes.jaxpr.replacements import Axes

_REASON = "it is in a branch or a loop whose predicate may differ between the ranks of its group"
_LEFT = Options(is_swapped=True, obstacle=_REASON)


def leave_divergent(program: Any) -> Any:
    """Returns `program` itself if it has no such call."""
    if not (programs.holds_our_primitives(program) and (swapped := _swapped_axes(program, False))):
        return program
    return _leave(program, (NONE,) * len(program.invars), NONE, swapped)


@jaxprs.once_per_jaxpr
def _swapped_axes(jaxpr: Any, is_conditional: bool) -> tuple[Axes, ...]:
    """Those of the swapped calls that are in a branch or a loop."""
    found = []
    for eqn in jaxpr.eqns:
        if is_conditional and lax_collectives.is_swapped(eqn):
            found.append(eqn.params["groups"].axes)
        for body in jaxprs.within(tuple(eqn.params.values())):
            found += _swapped_axes(body, is_conditional or eqn.primitive.name in ("cond", "while"))
    return tuple(dict.fromkeys(found))


@jaxprs.once_per_jaxpr
def _leave(
    jaxpr: Any, inputs: tuple[Difference, ...], predicates: Difference, swapped: tuple[Axes, ...]
) -> Any:
    known = differences.trace(jaxpr, inputs)

    def edit(eqn: JaxprEqn) -> list[JaxprEqn]:
        if lax_collectives.spec_of(eqn) and differences.within_group(predicates, eqn):
            is_ours = lax_collectives.is_swapped(eqn)
            return [_without_options(eqn)] if is_ours else _like_ours(eqn, swapped)
        entries = differences.enter(eqn, differences.of(eqn.invars, known))

        def edit_body(body: Any) -> Any:
            entry = entries[body]
            return _leave(body, entry.inputs, predicates | entry.predicate, swapped)

        return [jaxprs.map_bodies(edit_body, eqn) if entries else eqn]

    return jaxprs.map_equations(edit, jaxpr)


def _like_ours(eqn: JaxprEqn, swapped: tuple[Axes, ...]) -> list[JaxprEqn]:
    """A call outside the swap may meet one inside, so it takes the same steps and order."""
    spec = lax_collectives.SPECS.get(eqn.primitive.name)
    if not spec or lax_collectives.why_left(eqn):
        return [eqn]
    axes = lax_collectives.mesh_axes(eqn)
    parts = [some for some in swapped if set(some) < set(axes)]
    is_whole = lax_collectives.is_indivisible(spec, eqn.invars[0].aval)
    if parts and axes not in swapped and not (is_whole or lax_collectives.groups(eqn)[1]):
        return replacements.replace(eqn, tuple(a for a in axes if a in parts[0]), _LEFT)
    has_ranks = spec.operand_has_ranks or spec.result_has_ranks
    return replacements.replace(eqn, axes, _LEFT) if has_ranks else [eqn]


def _without_options(eqn: JaxprEqn) -> JaxprEqn:
    """The call that it meets can have other options, or be lax's own."""
    spec, options = lax_collectives.spec_of(eqn), eqn.params["options"]
    assert spec
    is_inexact_sum = spec.is_sum and lax_collectives.is_inexact(eqn.invars[0].aval)
    is_lost = options.compression_of(spec) or (is_inexact_sum and options.requirements.ordered)
    if is_lost and not options.requirements.must_be_native:  # which raises instead
        warn(
            f"jaxreduce.swap_psum leaves the {spec.function} at {compat.source_line(eqn)} to XLA, "
            f"without {options.given()}, because {_REASON}. If the ranks agree, pass the predicate "
            "through lax.pmax, or call jaxreduce's function."
        )
    plain = dataclasses.replace(_LEFT, implementation=options.implementation)
    return eqn.replace(params=eqn.params | {"options": plain})
