"""Makes `jax.checkpoint`'s policies see the `lax` operations that our primitives stand for.

A policy knows primitives by name or by identity, so it would recognize none of ours.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.ad_checkpoint import Offloadable, Recompute, Saveable
from jax.extend.core import DropVar, JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval as pe

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs

_SPACES = {"device": jax.memory.Space.Device, "pinned_host": jax.memory.Space.Host}


def follow_policies(
    primitive: Primitive,
    *,
    in_lax: Callable[..., Sequence[Any]],
    recompute: Callable[..., Sequence[Any]] | None = None,
) -> None:
    """Both functions also get the primitive's parameters, by keyword.

    Args:
      in_lax: from the operands. For each result, it gives the values that `lax` would compute in
        its place. The result is kept if the policy would keep any of those.
      recompute: the results, from the operands and a list of the kept results, with None for the
        others. By default the primitive runs again for those.
    """

    def split(policy: Any, unknown: Sequence[bool], at_hand: Sequence[bool], eqn: JaxprEqn) -> Any:
        everything = [True] * len(eqn.outvars)
        missing = [x for x, has in zip(eqn.invars, at_hand, strict=True) if not has]
        if any(unknown):
            return None, eqn, everything, everything, missing
        verdicts = _ask(policy, eqn, in_lax)
        if all(verdict is Recompute for verdict in verdicts):
            forward, backward, residuals = eqn, eqn, missing
        elif all(verdict is Saveable for verdict in verdicts):
            forward, backward, residuals = eqn, None, []
        else:
            forward, backward, kept = _keep_some(eqn, verdicts, recompute)
            residuals = missing + kept
        recomputed = [verdict is not Saveable for verdict in verdicts]
        return forward, backward, [False] * len(verdicts), recomputed, residuals

    with compat.deferring_errors():
        pe.partial_eval_jaxpr_custom_rules[primitive] = split


def _ask(policy: Any, eqn: JaxprEqn, in_lax: Callable[..., Sequence[Any]]) -> list[Any]:
    """For each result: `Saveable`, `Recompute` or an `Offloadable`."""
    counts: list[int] = []

    def stand_ins(*xs: Any) -> Sequence[Any]:
        values = in_lax(*xs, **eqn.params)
        counts.extend(len(jax.tree.leaves(value)) for value in values)
        return values

    jaxpr = jaxprs.trace_at(eqn, stand_ins).jaxpr
    producers = {var: inner for inner in jaxpr.eqns for var in inner.outvars}

    def ask(inner: JaxprEqn) -> Any:
        answer = policy(inner.primitive, *(x.aval for x in inner.invars), **inner.params)
        return (Saveable if answer else Recompute) if isinstance(answer, bool) else answer

    answers = (ask(producers[var]) for var in jaxpr.outvars)
    for_each_result = [[next(answers) for _ in range(count)] for count in counts]
    return [
        Recompute if isinstance(var, DropVar) else max(some, key=lambda a: a is not Recompute)
        for var, some in zip(eqn.outvars, for_each_result, strict=True)
    ]


def _keep_some(
    eqn: JaxprEqn, verdicts: Sequence[Any], recompute: Callable[..., Sequence[Any]] | None
) -> tuple[JaxprEqn, JaxprEqn, list[Var]]:
    """The equations of the forward and the backward pass, and the results that they share."""
    offloaded = {i: v for i, v in enumerate(verdicts) if isinstance(v, Offloadable)}
    saved = {i: eqn.outvars[i] for i, verdict in enumerate(verdicts) if verdict is Saveable}
    kept = saved | {
        i: Var(eqn.outvars[i].aval.update(memory_space=_SPACES[verdict.dst]))
        for i, verdict in offloaded.items()
    }

    def run_and_offload(*xs: Any) -> list[Any]:
        ys = jaxprs.bind(eqn, *xs)
        return [*ys, *(jax.device_put(ys[i], _SPACES[v.dst]) for i, v in offloaded.items())]

    def restore(*values: Any) -> list[Any]:
        xs, ys = values[: len(eqn.invars)], dict(zip(kept, values[len(eqn.invars) :], strict=True))
        ys |= {i: jax.device_put(ys[i], _SPACES[v.src]) for i, v in offloaded.items()}
        given = [ys.get(i) for i in range(len(verdicts))]
        again = recompute(xs, given, **eqn.params) if recompute else jaxprs.bind(eqn, *xs)
        return [ys.get(i, y) for i, y in enumerate(again) if i not in saved]

    as_one = functools.partial(_as_one_equation, eqn)
    results = [*eqn.outvars, *(kept[i] for i in offloaded)]
    forward = as_one(run_and_offload, eqn.invars, results) if offloaded else eqn
    others = [var for i, var in enumerate(eqn.outvars) if i not in saved]
    return forward, as_one(restore, [*eqn.invars, *kept.values()], others), [*kept.values()]


def _as_one_equation(
    like: JaxprEqn, function: Callable[..., Any], operands: list[Any], results: list[Any]
) -> JaxprEqn:
    (call,) = jaxprs.in_place_of(like.replace(invars=operands, outvars=results), jax.jit(function))
    return call
