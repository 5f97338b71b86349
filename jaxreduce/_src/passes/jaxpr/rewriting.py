"""Walks a jaxpr, and all that it calls, to replace lax's collectives."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from jax.extend import linear_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.sharding import Sharding

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.passes.jaxpr import (
    bucketing,
    no_vma,
    provenance,
    replacements,
    staging,
)
from jaxreduce._src.passes.jaxpr.config import SwapConfig
from jaxreduce._src.passes.jaxpr.provenance import Origins, Scope

# `jnp.where`, `jnp.take` and their like are jitted, and hold the sum for a parameter's gradient.
# Inlined, that sum can join a bucket. A long function is better lowered once for all its callers.
_INLINED_EQUATIONS = 32

_OUTERMOST, _BACKWARD = Scope(), Scope(backward=True)


def rewrite(jaxpr: Any, config: SwapConfig, scope: Scope = _OUTERMOST) -> Any:
    """Returns `jaxpr` itself if there is nothing to do."""
    return _rewrite(jaxpr, config, scope if config.needs_roles else _OUTERMOST)


@jaxprs.once_per_jaxpr
def _rewrite(jaxpr: Any, config: SwapConfig, scope: Scope) -> Any:
    if not isinstance(jaxpr, Jaxpr):
        inner = _rewrite(jaxpr.jaxpr, config, scope)
        return jaxpr if inner is jaxpr.jaxpr else ClosedJaxpr(inner, jaxpr.consts)
    origins = provenance.trace(jaxpr, scope) if config.needs_roles else provenance.UNTRACED
    eqns = [new for eqn in jaxpr.eqns for new in _rewrite_equation(eqn, config, origins)]
    if eqns == jaxpr.eqns:
        return jaxpr
    effects = set(jaxpr.effects).union(*(_axis_effects(eqn) for eqn in eqns if eqn.effects))
    return jaxpr.replace(eqns=bucketing.bucket(eqns) if config.bucketed else eqns, effects=effects)


def _rewrite_equation(eqn: JaxprEqn, config: SwapConfig, origins: Origins) -> list[JaxprEqn]:
    if chosen := config.axes_of(eqn):
        return replacements.replace(eqn, chosen, config.options_for(eqn, origins.role(eqn)))
    if eqn.primitive.name == "pallas_call":  # its kernel isn't lowered by XLA
        return [eqn]
    compat.check_rule_parameters(eqn)
    params = {key: _rewrite_param(eqn, key, config, origins) for key in eqn.params}
    if any(params[key] is not value for key, value in eqn.params.items()):
        # Our `pvary` depends on its axes, as far out as the `shard_map` that binds them.
        inner = () if eqn.primitive.name == "shard_map" else jaxprs.within(tuple(params.values()))
        eqn = eqn.replace(params=params, effects=set(eqn.effects).union(*map(_axis_effects, inner)))
        if _is_worth_inlining(eqn):
            return _inline(eqn)
    if replicated := no_vma.replicated_operands(eqn, config):
        return no_vma.with_copies(eqn, replicated, config)
    return [eqn]


def _rewrite_param(eqn: JaxprEqn, key: str, config: SwapConfig, origins: Origins) -> Any:
    name, value = eqn.primitive.name, eqn.params[key]
    if key == compat.RULE_THUNKS.get(name):
        # A merged call would tie primals to tangents, which `remat` must be able to separate.
        config = dataclasses.replace(config, bucketed=False) if "jvp" in key else config
        scope = _BACKWARD if "transpose" in key else origins.enter_rule(eqn)
        edit = functools.partial(rewrite, config=config, scope=scope)
        return _wrap(value, lambda thunk: lambda *args: jaxprs.map_within(edit, thunk(*args)))
    if key == compat.RULE_FUNCTIONS.get(name):
        edit = functools.partial(rewrite, config=config, scope=_BACKWARD)
        return _wrap(value, lambda rule: staging.edited(rule, edit))

    def edit_body(body: Any) -> Any:
        return rewrite(body, config, origins.enter(eqn, body) if config.needs_roles else _OUTERMOST)

    return jaxprs.map_within(edit_body, value)


def _wrap(rule: Any, wrapper: Callable[[Any], Any]) -> Any:
    if isinstance(rule, linear_util.WrappedFun):
        return linear_util.wrap_init(wrapper(rule.call_wrapped), debug_info=rule.debug_info)
    return wrapper(rule)


def _is_worth_inlining(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name != "jit" or not jaxprs.mesh_of(eqn).manual_axes:
        return False
    params, jaxpr = eqn.params, eqn.params["jaxpr"]
    return (
        bool(_axis_effects(eqn))
        and len(jaxpr.eqns) <= _INLINED_EQUATIONS
        and jaxprs.can_splice(jaxpr)
        and not any(
            isinstance(s, Sharding) for s in params["in_shardings"] + params["out_shardings"]
        )
        and not any(params["in_layouts"] + params["out_layouts"] + params["donated_invars"])
        and not eqn.ctx.xla_metadata
    )


def _inline(call: JaxprEqn) -> list[JaxprEqn]:
    scope = call.source_info.name_stack
    return [
        eqn.replace(
            source_info=eqn.source_info.replace(name_stack=scope + eqn.source_info.name_stack)
        )
        for eqn in jaxprs.splice(call.params["jaxpr"], call.invars, call.outvars)
    ]


def _axis_effects(jaxpr_or_eqn: Any) -> set[Any]:
    return set(jaxpr_or_eqn.effects) - compat.without_axis_effects(jaxpr_or_eqn.effects)
