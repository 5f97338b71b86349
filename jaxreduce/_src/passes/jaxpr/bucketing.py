"""Merges independent small calls into one, whose lowering then packs their operands."""

from collections.abc import Hashable
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jaxreduce._src import compat
from jaxreduce._src.core import packing, primitives

# A model gathers and scatters so that few of its arrays are whole at once. Merging undoes that.
_SMALL_SHARDED_BYTES = 64 << 10


def bucket(eqns: list[JaxprEqn]) -> list[JaxprEqn]:
    """The same computation with fewer calls. It takes one pass and one sort per kind of call."""
    kinds = {eqn: kind for eqn in eqns if (kind := _kind(eqn))}
    for kind in dict.fromkeys(kinds.values()):
        calls = {eqn for eqn, its_kind in kinds.items() if its_kind == kind}
        if len(calls) > 1:
            eqns = _merge_independent(eqns, calls)
    return eqns


def _kind(eqn: JaxprEqn) -> Hashable | None:
    """Calls of one kind can be merged."""
    if eqn.primitive not in primitives.SEPARABLE:  # that includes `pvary`, for its gradient's sum
        return None
    operand: Any = eqn.invars[0].aval
    result: Any = eqn.outvars[0].aval
    limit = packing.SMALL_BYTES if operand.shape == result.shape else _SMALL_SHARDED_BYTES
    if not all(_fits(atom.aval, limit) for atom in (*eqn.invars, *eqn.outvars)):
        return None
    return eqn.primitive, frozenset(eqn.params.items()), eqn.ctx


def _fits(aval: Any, limit: int) -> bool:
    return isinstance(aval.size, int) and packing.nbytes([aval]) <= limit


def _merge_independent(eqns: list[JaxprEqn], calls: set[JaxprEqn]) -> list[JaxprEqn]:
    """Runs the equations in rounds, each of which ends with one merged call.

    An equation's round is the largest number of `calls` on any path to it. So no call depends on
    another of its round, and no schedule has fewer rounds.
    """
    rounds: list[tuple[list[JaxprEqn], list[JaxprEqn]]] = []
    ready: dict[Var, int] = {}  # the first round that can read a variable
    last_effect = 0
    for eqn in eqns:
        turn = max((ready.get(v, 0) for v in eqn.invars if isinstance(v, Var)), default=0)
        if eqn.effects and compat.without_axis_effects(eqn.effects):
            turn = last_effect = max(turn, last_effect)
        if turn == len(rounds):
            rounds.append(([], []))
        others, merged = rounds[turn]
        (merged if eqn in calls else others).append(eqn)
        ready.update(dict.fromkeys(eqn.outvars, turn + (eqn in calls)))
    return [eqn for others, merged in rounds for eqn in (*others, *_merge(merged))]


def _merge(calls: list[JaxprEqn]) -> list[JaxprEqn]:
    if len(calls) < 2:
        return calls
    invars = [atom for call in calls for atom in call.invars]
    return [calls[0].replace(invars=invars, outvars=[v for call in calls for v in call.outvars])]
