"""Under `enable`, puts our ragged matmul in the place of `lax`'s.

XLA has made that one dense before it calls any pass of ours. So a program that has one keeps its
jaxpr, and is lowered again when it is compiled under `enable`.
"""

import dataclasses
import functools
import json
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.extend.mlir import ir

from jaxreduce._src import compiler_compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.log import logger
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.ragged_dots import RaggedDot
from jaxreduce._src.ops.ragged_dot import rules
from jaxreduce._src.passes.hlo.measuring.session import Session
from jaxreduce._src.passes.hlo.ragged_dots import finding
from jaxreduce._src.passes.hlo.ragged_dots.finding import Reading, Use
from jaxreduce._src.planning import planner, ragged_dots
from jaxreduce._src.planning.plans import Fallback, Launch, Native, Plan
from jaxreduce._src.runtime import backends, discovery, measurements

# A frontend attribute of the module, for `explain`. It has the calls that got no kernel, each under
# the name of a scope around its instructions. Their source lines would change the cache's key.
WITHOUT_KERNELS, SCOPE = "jaxreduce_ragged_dots", "ragged_dot#"  # a number follows


@dataclasses.dataclass(frozen=True)
class _Source:
    jaxpr: Any
    lower: Callable[[Any], Any]
    as_when_lowered: Callable[[], AbstractContextManager[object]]  # x64, for example


_sources = weakref.WeakKeyDictionary[ir.Module, _Source]()


def lower_and_remember(jaxpr: Any, lower: Callable[[Any], Any]) -> Any:
    if not finding.uses(jaxpr):
        return lower(jaxpr)
    # JAX keeps the module while the original lives, so holding that would keep both forever.
    copy = jaxprs.with_equations(jaxpr, jaxpr.eqns)
    lowered = lower(copy)
    _sources[lowered.module] = _Source(copy, lower, compiler_compat.present_options())
    return lowered


def are_in(module: ir.Module) -> bool:
    return module in _sources


@dataclasses.dataclass(frozen=True)
class Replaced:
    lowered: Any  # JAX's result, which also keeps alive what its module points to
    attributes: Mapping[str, str]


def replace(
    module: ir.Module, devices: Sequence[Any], options: Options, session: Session | None
) -> Replaced | None:
    """None if the program has no `lax.ragged_dot`."""
    if not (source := _sources.get(module)):
        return None
    readings = [(use, finding.read(use, len(devices))) for use in finding.uses(source.jaxpr)]
    calls = [*dict.fromkeys(x.call for _, x in readings if isinstance(x, Reading))]
    plans = _plan(calls, devices, options, session)
    scopes, replacements, notes = dict[JaxprEqn, str](), {}, dict[str, list[Any]]()
    with source.as_when_lowered(), jax.no_tracing(False):
        for use, reading in readings:
            launch = ragged_dots.stays(reading) if isinstance(reading, str) else plans[reading.call]
            operands = finding.describe_operands(use.eqn)
            logger.debug("ragged_dot of %s under enable: %s", operands, Plan([launch]))
            scope = scopes.setdefault(use.eqn, f"{SCOPE}{len(scopes)}")
            if not use.within and use.eqn not in replacements:
                replacements[use.eqn] = _replacement(use.eqn, reading, launch, scope)
            if isinstance(launch.selection, Fallback):
                notes.setdefault(scope, []).append(_note(use, reading, launch))
        lowered = source.lower(_edited(source.jaxpr, replacements))
    return Replaced(lowered, {WITHOUT_KERNELS: json.dumps(notes)})


def _edited(jaxpr: Any, replacements: Mapping[JaxprEqn, list[JaxprEqn]]) -> Any:
    def of_equation(eqn: JaxprEqn) -> list[JaxprEqn]:
        inner = jaxprs.map_bodies(edit, eqn) if finding.is_ordinary(eqn) else eqn
        return replacements.get(eqn, [inner])

    @functools.cache
    def edit(body: Any) -> Any:
        return jaxprs.map_equations(of_equation, body) if finding.uses(body) else body

    return edit(jaxpr)


def _note(use: Use, reading: Reading | str, launch: Launch) -> dict[str, Any]:
    """Part of a row of `explain`. Ours takes a batch one call at a time."""
    calls = math.prod(reading.batch) if isinstance(reading, Reading) and launch.algorithm else 1
    shape, count = finding.describe_operands(use.eqn), use.count and use.count * calls
    return {"shape": shape, "count": count, **json.loads(launch.to_json())}


def _replacement(
    eqn: JaxprEqn, reading: Reading | str, launch: Launch, scope: str
) -> list[JaxprEqn]:
    if isinstance(launch.selection, Fallback):
        names = eqn.source_info.name_stack.extend(scope)
        eqn = eqn.replace(source_info=eqn.source_info.replace(name_stack=names))
    if isinstance(reading, str) or not launch.algorithm:
        return [eqn]
    multiply = functools.partial(rules.as_planned, reading.call, launch)
    return jaxprs.in_place_of(eqn, functools.partial(reading.apply, multiply))


def _plan(
    calls: Sequence[RaggedDot], devices: Sequence[Any], options: Options, session: Session | None
) -> dict[RaggedDot, Launch]:
    platform = backends.platform_of(devices[0].client)
    loaded = planner.for_platform(platform)
    topology = discovery.topology_of(devices) if isinstance(loaded, Native) else None
    if topology and (reason := topology.obstacle or discovery.why_no_kernels(platform, devices)):
        loaded, topology = Fallback(reason, should_warn=True), None

    def best(call: RaggedDot) -> Launch:
        return ragged_dots.plan(call, loaded, devices, options.lenient())

    # A timing must not decide bits that were promised.
    is_open = not (options.deterministic or options.implementation) and measurements.are_wanted()
    found, faults = {}, dict[str, str]()
    if session and topology and PLATFORMS[platform].has_communicators and is_open:
        by_work = sorted(calls, key=lambda x: -math.prod((x.m, x.k, x.n, x.groups)))
        kinds = {call: ragged_dots.kind_of(call, best(call)) for call in by_work}
        measured = session.measure_early([*dict.fromkeys(kinds.values())]) if kinds else {}
        found = {call: measured[kind] for call, kind in kinds.items()}
    if topology:
        faults = measurements.faults(topology)  # with any that the measuring has found
    return {
        x: ragged_dots.against_lax(x, best(x), platform, options, found.get(x), faults)
        for x in calls
    }
