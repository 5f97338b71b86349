"""Asks the planner whether each matched collective should run beside its matmul."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxreduce._src.passes.hlo.late.deciding import Collective, Decider
from jaxreduce._src.planning import fusions
from jaxreduce._src.planning.fusions import Fusion, Matmul
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.plans import Fallback, Launch
from jaxreduce._src.runtime import discovery, measurements
from jaxreduce._src.runtime.measurements import Measurement


class Candidate(NamedTuple):
    """Plain data, as its collective is."""

    collective: Collective
    matmul: Matmul


def decide(decider: Decider, candidates: Sequence[Candidate]) -> list[Launch]:
    """The most important come first. Also sets up the communicators of those that are fused."""
    asked = [_ask(decider, candidate) for candidate in candidates]
    found = {}
    promising = (x for x in asked if isinstance(x, Fusion) and fusions.is_worth_timing(x))
    wanted = [*dict.fromkeys(map(fusions.kind_of, promising))]
    if wanted and decider.session and measurements.are_wanted():
        found = decider.session.measure_early(wanted)
    planner = Planner(decider.devices, trial=decider.settings.trial)  # it knows of any new faults
    return [
        _answer(decider, planner, x, found.get(fusions.kind_of(x), Measurement({})))
        if isinstance(x, Fusion)
        else fusions.apart(x)
        for x in asked
    ]


def _ask(decider: Decider, candidate: Candidate) -> Fusion | str:
    """Or why the kernels can't run it. That is empty if the collective's own row will say so."""
    if isinstance(question := decider.ask(candidate.collective), Launch):
        return ""
    if reason := discovery.why_no_gemm(decider.devices):
        return reason
    request = dataclasses.replace(question.request, form="bulk")
    options = dataclasses.replace(question.options, implementation="native")
    planner = Planner(decider.devices, trial=decider.settings.trial)
    launch = planner.choose(request, options)
    if isinstance(launch.selection, Fallback):
        return ""
    reason = launch.codec_reason or question.choices[0].reason or None
    fusion = Fusion(request, candidate.matmul, dataclasses.replace(launch, codec_reason=reason))
    return fusions.why_no_kernel(fusion, options) or fusion


def _answer(decider: Decider, planner: Planner, fusion: Fusion, found: Measurement) -> Launch:
    if fault := planner.topology.faults.get(fusion.name):
        return fusions.apart(fault)
    launch = fusions.against_separate_calls(fusion, decider.settings.options, found)
    if isinstance(launch.selection, Fallback):
        return launch
    if planner.plan(fusion.request, launch.options).selection != launch.selection:
        return fusions.apart("its kernel or its transport has failed")
    launch.accept()
    return launch
