"""Gives the policy what is known about some devices, and sets up what it chooses."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.planning import kinds, policy, selection
from jaxreduce._src.planning.plans import Fallback, Launch, Native, Selection, Trial
from jaxreduce._src.planning.request import Request
from jaxreduce._src.planning.selection import Evidence
from jaxreduce._src.runtime import backends, communicators, discovery, measurements, tuning
from jaxreduce._src.runtime.bootstrap import SetupError


@dataclasses.dataclass(frozen=True)
class Planner:
    """For a program's devices, whose kernels have loaded."""

    devices: Sequence[Any]
    dry_run: bool = False  # it must not wait for other processes
    trial: Trial | None = None
    xla_leads: bool = False  # among the measurements of the program's other calls

    @functools.cached_property
    def topology(self) -> Topology:
        return discovery.topology_of(self.devices)

    def plan(
        self, request: Request, options: Options, microseconds: Mapping[str, float] | None = None
    ) -> Launch:
        """Its communicators are ready afterwards. A transport that fails is not chosen."""
        failures: dict[str, str] = {}
        while True:
            launch = self.choose(request, options, microseconds, failures)
            if not isinstance(native := launch.selection, Native) or not native.transport:
                return launch
            try:
                communicators.ensure(
                    self.topology, native.communicator, native.groups, dry_run=self.dry_run
                )
                return launch
            except SetupError as error:
                failures[native.transport] = str(error)

    def choose(
        self,
        request: Request,
        options: Options,
        microseconds: Mapping[str, float] | None = None,
        failures: Mapping[str, str] | None = None,
    ) -> Launch:
        """The same, without any set-up."""
        ranking = self.ranking(request) if selection.leaves_a_choice(request.spec, options) else ()
        evidence = Evidence(ranking, microseconds or {}, failures or {}, self.trial, self.xla_leads)
        return policy.plan(request, self.topology, options, evidence)

    def ranking(self, request: Request) -> Sequence[str]:
        """The choices that the tuning file has for such a call, fastest first."""
        if request.is_fused or self.topology.obstacle or not (tuned := tuning_for(self.devices[0])):
            return ()
        if self.topology.spans_hosts(request.groups):
            return ()
        shapes = {(len(g), len(self.topology.processes(g))) for g in request.groups}
        return (
            tuned.ranking(request.spec, *shapes.pop(), request.nbytes) if len(shapes) == 1 else ()
        )

    def kind_to_time(self, request: Request, options: Options) -> kinds.Kind | None:
        """None if no measurement could change what runs."""
        is_open = selection.leaves_a_choice(request.spec, options) and not self.ranking(request)
        if not (is_open and measurements.are_wanted()):
            return None
        return kinds.of(request, self.topology, options)

    def recall(self, request: Request, options: Options) -> Mapping[str, float]:
        """The times that `enable` has measured on this machine. Nothing is measured now."""
        kind = self.kind_to_time(request, options)
        found = kind and measurements.recall(kind.key, self.topology, "api")
        return kind.estimate(found.microseconds) if kind and found else {}


def for_platform(platform: str) -> Selection:
    """This asks no GPU. A collective does that in its set-up, where all processes hear of it."""
    if platform not in PLATFORMS:
        return Fallback(f"there are no kernels for the platform {platform}")
    try:
        backends.load(platform)
    except backends.UnavailableError as error:
        return Fallback(str(error), should_warn=True)
    return Native(platform)


def tuning_for(device: Any) -> tuning.Tuning | None:
    if not (found := tuning.current()):
        return None
    if reason := found.why_not_for(device):
        advice = "Run `python -m jaxreduce bench --save` on them"
        warn_once(f"jaxreduce ignores JAXREDUCE_TUNING: {reason}. {advice}.")
        return None
    return found
