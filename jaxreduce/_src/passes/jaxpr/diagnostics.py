"""Warns if `swap_psum` has nothing to replace or to compress, or cannot reach some collectives."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn

from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.log import warn
from jaxreduce._src.core.options import ChosenOptions
from jaxreduce._src.passes.jaxpr import lax_collectives, no_vma
from jaxreduce._src.passes.jaxpr.config import SwapConfig


@dataclasses.dataclass
class _Findings:
    axes: set[Hashable] = dataclasses.field(default_factory=set)  # of every mesh in sight
    reasons: set[str] = dataclasses.field(default_factory=set)  # for which collectives stay
    unmet: set[str] = dataclasses.field(default_factory=set)  # the same, where options are lost
    swaps: bool = False
    hidden: bool = False  # a hijax primitive holds something that would have been swapped


def check(jaxpr: Any, config: SwapConfig, name: str) -> None:
    """Raises if an axis is unknown, and warns if the swap has nothing to do or misses some."""
    findings = _inspect(jaxpr, config)
    known = findings.axes.union(jax.sharding.get_abstract_mesh().axis_names)
    for axis in config.axes or ():
        if known and axis not in known:
            raise ValueError(
                f"jaxreduce.swap_psum: {axis!r} in axes={config.axes} is not an axis of a mesh "
                f"that {name} runs on. Use some of {sorted(known, key=str)}, or None for all."
            )
    if findings.hidden:
        warn(
            f"jaxreduce.swap_psum can't rewrite a hijax primitive, so some collectives in {name} "
            "stay XLA's. Swap the function that it calls, or turn off jax_remat3 and its like.",
        )
    elif not findings.swaps:
        sentences = [
            f"jaxreduce.swap_psum found nothing to swap in {name}.",
            *sorted(findings.reasons),
            "It replaces lax's collectives under `jax.shard_map`. The "
            "collectives that XLA inserts for automatic sharding are out of its reach.",
        ]
        warn(" ".join(sentences))
    elif findings.unmet:
        lost = f"jaxreduce.swap_psum can't follow {config.options.given()} everywhere in {name}."
        warn(" ".join([lost, *sorted(findings.unmet)]))


def check_compression(rewritten: Any, config: SwapConfig, name: str) -> None:
    """Warns if the default `where` has turned down every transfer."""
    compression = config.options.compression
    if compression and config.where is None and _are_compressed(rewritten) == {False}:
        warn(
            f"jaxreduce.swap_psum compresses nothing in {name}, although {compression=} was given. "
            "jaxreduce.explain gives the reasons. Pass where='all', or a function that chooses."
        )


@jaxprs.once_per_jaxpr
def _are_compressed(jaxpr: Any) -> set[bool]:
    """The answers for the calls whose compression a swap has chosen, and for their gradients."""
    answers = set()
    for eqn in jaxpr.eqns:
        if isinstance(options := eqn.params.get("options"), ChosenOptions):
            answers.add(bool(options.compressions or options.of_gradient.compression))
        elif eqn.primitive.name == "custom_vjp_call":
            answers.add(True)  # it may be: its rule is traced only later
        answers.update(*map(_are_compressed, jaxprs.within(tuple(eqn.params.values()))))
    return answers


@jaxprs.once_per_jaxpr
def _inspect(jaxpr: Any, config: SwapConfig) -> _Findings:
    findings = _Findings()
    for eqn in jaxpr.eqns:
        findings.axes.update(jaxprs.mesh_of(eqn).axis_names)
        if eqn.primitive.name == "shard_map":
            findings.axes.update(eqn.params["mesh"].axis_names)
        if config.axes_of(eqn) or no_vma.replicated_operands(eqn, config):
            findings.swaps = True
        elif eqn.primitive.name == "custom_vjp_call" and config.differentiated:
            findings.swaps = True  # it may: its rule is traced only later
        elif spec := lax_collectives.SPECS.get(eqn.primitive.name):
            reason = lax_collectives.why_left(eqn) or f"it isn't along axes={config.axes}"
            findings.reasons.add(sentence := f"One {spec.function} stays, because {reason}.")
            if _loses_options(eqn, spec, config):
                findings.unmet.add(sentence)
        for inner in jaxprs.within(tuple(eqn.params.values())):
            found = _inspect(inner, config)
            findings.axes |= found.axes
            findings.reasons |= found.reasons
            findings.unmet |= found.unmet
            findings.swaps |= found.swaps
            findings.hidden |= found.hidden
        for inner in _in_hijax_primitive(eqn):
            found = _inspect(inner, config)
            findings.axes |= found.axes
            findings.hidden |= found.swaps or found.hidden
    return findings


def _loses_options(eqn: JaxprEqn, spec: CollectiveSpec, config: SwapConfig) -> bool:
    """For a collective that stays."""
    axes, options = lax_collectives.mesh_axes(eqn), config.options
    if not (axes and config.among(axes) == axes and lax_collectives.is_inexact(eqn.invars[0].aval)):
        return False
    if spec.is_sum:
        return bool(options.compression) or options.requirements.ordered
    return spec.compresses and bool(options.compression) and config.where not in (None, "gradients")


def _in_hijax_primitive(eqn: JaxprEqn) -> list[Any]:
    values = getattr(eqn.params.get("_prim"), "params", {}).values()
    traced = [value.jaxpr for value in values if isinstance(value, jax.stages.Traced)]
    return [*traced, *jaxprs.within(tuple(values))]
