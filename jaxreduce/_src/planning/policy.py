"""Chooses what runs a request.

This is pure and takes plain data, so it serves a lowering rule and a pass over a compiled program
alike. All ranks pass the same data, and so make the same choice.
"""

import dataclasses
from typing import Any

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.planning import (
    defaults,
    hierarchies,
    implementations,
    traffic,
    wire_formats,
)
from jaxreduce._src.planning.implementations import TWO_LEVEL
from jaxreduce._src.planning.placing import needs_steps, place
from jaxreduce._src.planning.plans import Fallback, Launch, Native
from jaxreduce._src.planning.request import Request
from jaxreduce._src.planning.selection import NO_EVIDENCE, Evidence, select


def plan(
    request: Request, topology: Topology, options: Options, evidence: Evidence = NO_EVIDENCE
) -> Launch:
    if isinstance(placed := place(request, topology, options), Fallback):
        return Launch(placed, options)
    local, hierarchy = placed
    if not hierarchy:
        return _within_hosts(request, topology, options, evidence)
    return _between_hosts(request, local, hierarchy, topology, options, evidence)


def plan_part(whole: Native, request: Request, topology: Topology, options: Options) -> Launch:
    """For one of several launches that make up a native call. It stays on that transport."""
    topology = dataclasses.replace(topology, transport=whole.transport or "auto")
    launch = plan(request, topology, dataclasses.replace(options, implementation="native"))
    launch.accept()
    part = dataclasses.replace(
        launch.native, transport_reason=whole.transport_reason, trial=whole.trial
    )
    return dataclasses.replace(launch, selection=part, options=options)


def _within_hosts(
    request: Request, topology: Topology, options: Options, evidence: Evidence
) -> Launch:
    launch = select(request, topology, options, evidence)
    if not isinstance(selected := launch.selection, Native):
        return launch
    codec, reason = wire_formats.choose(request, selected, topology, options)
    kernel = implementations.for_codecs(selected.transport) if codec else selected.kernel
    assert kernel
    spec, algorithm = request.spec, kernel.option
    return dataclasses.replace(
        launch,
        selection=dataclasses.replace(selected, kernel=kernel),
        algorithm=algorithm,
        codec=codec,
        codec_reason=reason,
        bytes_sent=traffic.bytes_sent(spec, request.operands, request.ranks, algorithm, codec),
    )


def _between_hosts(
    request: Request,
    local: Request,
    hierarchy: Hierarchy,
    topology: Topology,
    options: Options,
    evidence: Evidence,
) -> Launch:
    launch = flat = Launch(Native(topology.platform), options)
    if not hierarchy.is_flat:
        launch = select(local, topology, options, evidence, hierarchy)
    if isinstance(launch.selection, Fallback):
        if not needs_steps(request, options):
            return launch
        launch, hierarchy = flat, Hierarchy.flat(request.ranks)
    unmet = None
    if options.algorithm in ("direct", "pairwise"):
        unmet = f"algorithm={options.algorithm!r} runs as 'two_shot', because the group spans hosts"
    selected = dataclasses.replace(launch.native, hierarchy=hierarchy, unmet=unmet)
    codec, reason = wire_formats.for_xla(request.spec, options)

    def plan_within(spec: CollectiveSpec, x: Any) -> Launch:
        return plan_part(selected, Request(spec, selected.groups, [x]), topology, Options())

    algorithm = defaults.algorithm_between_hosts(request, hierarchy, options, codec)
    form = hierarchies.Form(request, hierarchy, codec, algorithm == "one_shot", plan_within)
    steps = form.steps()
    sent, between = hierarchies.bytes_sent(steps, hierarchy.hosts)
    return dataclasses.replace(
        launch,
        selection=selected,
        algorithm=algorithm if hierarchy.is_flat else TWO_LEVEL,
        codec=codec,
        codec_reason=reason,
        bytes_sent=sent,
        bytes_between_hosts=between,
        steps=steps,
    )
