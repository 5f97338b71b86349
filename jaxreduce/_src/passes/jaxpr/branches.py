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

_REASON = "it is in a branch or a loop whose predicate may differ between the ranks of its group"
_LEFT = Options(is_swapped=True, obstacle=_REASON)


def leave_divergent(program: Any) -> Any:
    """Returns `program` itself if it has no such call."""
    if not (programs.holds_our_primitives(program) and _has_swapped_call(program, False)):
        return program
    return _leave(program, (NONE,) * len(program.invars), NONE)


@jaxprs.once_per_jaxpr
def _has_swapped_call(jaxpr: Any, is_conditional: bool) -> bool:
    """Only those in a branch or a loop count."""
    return any(
        (is_conditional and lax_collectives.is_swapped(eqn))
        or any(
            _has_swapped_call(body, is_conditional or eqn.primitive.name in ("cond", "while"))
            for body in jaxprs.within(tuple(eqn.params.values()))
        )
        for eqn in jaxpr.eqns
    )


@jaxprs.once_per_jaxpr
def _leave(jaxpr: Any, inputs: tuple[Difference, ...], predicates: Difference) -> Any:
    known = differences.trace(jaxpr, inputs)

    def edit(eqn: JaxprEqn) -> list[JaxprEqn]:
        if lax_collectives.spec_of(eqn) and differences.within_group(predicates, eqn):
            return [_without_options(eqn)] if lax_collectives.is_swapped(eqn) else _like_ours(eqn)
        entries = differences.enter(eqn, differences.of(eqn.invars, known))

        def edit_body(body: Any) -> Any:
            return _leave(body, entries[body].inputs, predicates | entries[body].predicate)

        return [jaxprs.map_bodies(edit_body, eqn) if entries else eqn]

    return jaxprs.map_equations(edit, jaxpr)


def _like_ours(eqn: JaxprEqn) -> list[JaxprEqn]:
    """A call outside the swap may meet one inside, so it has to send its values in that order."""
    spec = lax_collectives.SPECS.get(eqn.primitive.name)
    is_in_parts = spec and (spec.operand_has_ranks or spec.result_has_ranks)
    if not is_in_parts or lax_collectives.why_left(eqn):
        return [eqn]
    return replacements.replace(eqn, lax_collectives.mesh_axes(eqn), _LEFT)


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
