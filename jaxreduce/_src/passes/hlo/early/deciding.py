"""Asks the planner whether each matched collective should run in one call with its neighbours."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxreduce._src.passes.hlo.late.deciding import Collective, Decider
from jaxreduce._src.planning import fused_sums, fusions
from jaxreduce._src.planning.fused_sums import FusedSum, Neighbours
from jaxreduce._src.planning.fusions import Fusion, Matmul
from jaxreduce._src.planning.kinds import Kind
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.plans import Fallback, Launch
from jaxreduce._src.runtime import discovery, measurements
from jaxreduce._src.runtime.measurements import Measurement


class Candidate(NamedTuple):
    """Plain data, as its collective is. It has one of the other two."""

    collective: Collective
    matmul: Matmul | None = None
    neighbours: Neighbours | None = None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "Candidate":
        collective, matmul, neighbours = fields
        beside = matmul and Matmul(*matmul), neighbours and Neighbours(*neighbours)
        return cls(Collective.from_json(collective), *beside)


def decide(decider: Decider, candidates: Sequence[Candidate]) -> list[Launch]:
    """The most important come first. Also sets up the communicators of those that are fused."""
    planner = Planner(decider.devices, trial=decider.settings.trial)
    asked = [_ask(decider, planner, candidate) for candidate in candidates]
    kinds, found = [*map(_kind_to_time, asked)], dict[Any, Measurement]()
    if any(kinds) and decider.session and measurements.are_wanted():
        found = decider.session.measure_early([*dict.fromkeys(filter(None, kinds))])
    informed = dataclasses.replace(planner)  # of any new faults
    return [
        fusions.apart(x)
        if isinstance(x, str)
        else _answer(decider, informed, x, found.get(kind, Measurement({})))
        for x, kind in zip(asked, kinds, strict=True)
    ]


def _ask(decider: Decider, planner: Planner, candidate: Candidate) -> Fusion | FusedSum | str:
    """Or why the kernels can't run it. That is empty if the collective's own row will say so."""
    if isinstance(question := decider.ask(candidate.collective), Launch):
        return ""
    request = dataclasses.replace(question.request, form="bulk" if candidate.matmul else "rows")
    options = dataclasses.replace(question.options, implementation="native")
    launch = planner.choose(request, options)
    if isinstance(launch.selection, Fallback):
        return ""
    reason, no_gemm = question.choices[0].reason or None, discovery.why_no_gemm(decider.devices)
    launch = dataclasses.replace(launch, codec_reason=launch.codec_reason or reason)
    if candidate.matmul:
        fusion = Fusion(request, candidate.matmul, launch)
        return no_gemm or fusions.why_no_kernel(fusion, options) or fusion
    neighbours = candidate.neighbours
    assert neighbours
    if no_gemm and neighbours.with_matmuls:
        neighbours = neighbours._replace(with_matmuls=())
        launch = dataclasses.replace(launch, why_not_more=f"no matmul fused: {no_gemm}")
    fused = FusedSum(request, neighbours, launch)
    return fused_sums.why_no_kernel(fused, options) or (fused if fused.forms else no_gemm or "")


def _kind_to_time(x: Fusion | FusedSum | str) -> Kind | None:
    if isinstance(x, FusedSum):
        return fused_sums.kind_of(x)
    return fusions.kind_of(x) if isinstance(x, Fusion) and fusions.is_worth_timing(x) else None


def _answer(decider: Decider, planner: Planner, x: Fusion | FusedSum, found: Measurement) -> Launch:
    options, trial, faults = decider.settings.options, planner.trial, planner.topology.faults
    names = [x.name] if isinstance(x, Fusion) else [*x.forms]
    if not (usable := [name for name in names if name not in faults]):
        return fusions.apart(faults[names[0]])
    if isinstance(x, Fusion):
        launch = fusions.against_separate_calls(x, options, found)
    else:
        usable = [name for name in usable if not trial or name == trial.form]
        launch = fused_sums.against_separate_calls(x, options, found, usable)
    if isinstance(launch.selection, Fallback):
        return launch
    if planner.plan(x.request, launch.options).selection != launch.selection:
        return fusions.apart("its kernel or its transport has failed")
    launch.accept()
    return launch
