"""Chooses what runs a request.

This is pure and takes plain data, so it serves a lowering rule and a pass over a compiled program
alike. All ranks pass the same data, and so make the same choice.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.constants import MAX_RANKS
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import LOSSLESS_DTYPES, Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning import (
    defaults,
    dtypes,
    implementations,
    traffic,
    transports,
    wire_formats,
)
from jaxreduce._src.planning.implementations import XLA, Kernel
from jaxreduce._src.planning.plans import XLA_REQUESTED, Fallback, Launch, Native
from jaxreduce._src.planning.request import Request
from jaxreduce._src.planning.transports import Route
from jaxreduce._src.runtime.tuning import parse_choice

# A kernel has to gain this share of the time to replace XLA, or to replace the default kernel.
LEAST_GAIN = 0.03
XLA_WINS = Fallback("XLA was measured to be as fast or faster")


@dataclasses.dataclass(frozen=True)
class Evidence:
    """What is known about such a request on this machine."""

    ranking: Sequence[str] = ()  # the tuning file's choices, fastest first
    microseconds: Mapping[str, float] = dataclasses.field(default_factory=dict)  # by a row's name
    failures: Mapping[str, str] = dataclasses.field(default_factory=dict)  # of transports' set-ups
    only: Kernel | None = None  # the one that is being measured
    xla_leads: bool = False  # it has no times, and XLA won most of those of its program


NO_EVIDENCE = Evidence()


def plan(
    request: Request, topology: Topology, options: Options, evidence: Evidence = NO_EVIDENCE
) -> Launch:
    if isinstance(placed := place(request, topology, options), Fallback):
        return Launch(placed, options)
    local, hierarchy = placed
    if not (routes := runnable(local, topology, evidence.failures)):
        return Launch(_why_no_kernel(local, topology, evidence), options)
    chosen = _Choice(local, topology, options, evidence, [*routes], bool(hierarchy)).make()
    of_xla = evidence.microseconds.get(XLA)
    if isinstance(chosen, Fallback):
        measured = [evidence.microseconds.get(kernel.name) for kernel in routes]
        fastest = min(filter(None, measured), default=None)
        return Launch(chosen, options, microseconds=fastest, xla_microseconds=of_xla)

    route = routes[chosen]
    selected = Native(
        topology.platform,
        local.groups,
        chosen,
        transports.link(chosen.transport, local.groups, topology) if chosen.transport else None,
        hierarchy,
        _why_unmet(chosen, local, topology, options),
        route.reason,
        route.should_warn,
    )
    codec, reason = wire_formats.choose(request, selected, topology, options)
    if codec:
        selected = dataclasses.replace(
            selected, kernel=implementations.for_codecs(chosen.transport)
        )
    assert selected.kernel
    algorithm = "two_level" if hierarchy else selected.kernel.option
    sent, between = traffic.bytes_sent(
        request.spec, request.operands, request.ranks, algorithm, codec, hierarchy
    )
    return Launch(
        selected,
        options,
        algorithm=algorithm,
        codec=codec,
        bytes_sent=sent,
        codec_reason=reason,
        bytes_between_hosts=between,
        microseconds=evidence.microseconds.get(chosen.name),
        xla_microseconds=of_xla,
    )


def place(
    request: Request, topology: Topology, options: Options
) -> tuple[Request, Hierarchy | None] | Fallback:
    """The part of the request that kernels could run: all of it, or that within each host."""
    if options.requirements.must_be_xla:
        return XLA_REQUESTED
    if topology.obstacle:
        return Fallback(topology.obstacle, should_warn=True)
    for x in request.operands:
        if refusal := dtypes.check(x.dtype, request.spec):
            return refusal
    hosts = [[topology.devices[device].host for device in group] for group in request.groups]
    hierarchy = None
    if any(len(set(group)) > 1 for group in hosts):
        if reason := _why_not_in_two_levels(request, topology, options):
            return Fallback(reason)
        if not (hierarchy := Hierarchy.of(hosts)):
            return Fallback(
                "the groups span hosts, and do not all have the same 2 or more ranks on each host"
            )
        parts = (tuple(g[rank] for rank in row) for g in request.groups for row in hierarchy.ranks)
        request = dataclasses.replace(request, groups=tuple(parts))
    for group in request.groups:
        if not 2 <= len(group) <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {len(group)}")
        if len(topology.processes(group)) > 1 and not _has_gpus(topology):
            return Fallback("a group spans several processes, and the CPU kernels serve one")
    return request, hierarchy


def runnable(
    request: Request, topology: Topology, failures: Mapping[str, str]
) -> dict[Kernel, Route]:
    """The kernels that can run a request within hosts, beginning with the default."""
    routes = (
        transports.routes(request.groups, topology, failures)
        if _has_gpus(topology)
        else [Route(None)]
    )
    return {
        kernel: route
        for route in routes
        for kernel in sorted(
            (k for k in implementations.kernels(route.transport) if k.can_run(request, topology)),
            key=lambda kernel: defaults.preference(kernel, request, topology),
        )
        if kernel.name not in topology.faults
    }


def leaves_a_choice(spec: CollectiveSpec, options: Options) -> bool:
    """Whether the options leave it open which kernel runs."""
    return not (options.algorithm or options.compression_of(spec))


@dataclasses.dataclass(frozen=True)
class _Choice:
    """The options come first, then the tuning file, then a measurement, and then the defaults."""

    request: Request
    topology: Topology
    options: Options
    evidence: Evidence
    kernels: Sequence[Kernel]
    is_a_level: bool  # of a hierarchy

    def make(self) -> Kernel | Fallback:
        if only := self.evidence.only:
            return only if only in self.kernels else Fallback(f"{only.name} can't run it")
        if self._codec:
            coded = (k for k in self.kernels if k == implementations.for_codecs(k.transport))
            return next(coded, None) or _why_no_kernel(self.request, self.topology, self.evidence)
        if not leaves_a_choice(self.request.spec, self.options) or self.is_a_level:
            return self._default
        return self._tuned() or self._measured() or self._inferred() or self._default

    @property
    def _codec(self) -> str | None:
        """Plain bytes must not take a slow link for the sake of a codec that skips them."""
        codec = self.options.compression_of(self.request.spec)
        is_skipped = (
            codec == codecs.LOSSLESS and self.request.operands[0].dtype not in LOSSLESS_DTYPES
        )
        return None if is_skipped else codec

    @property
    def _allows_xla(self) -> bool:
        """For the sake of speed. The fallback of an API call can keep the order of a sum."""
        options, request = self.options, self.request
        loses_options = options.algorithm or (options.deterministic and request.has_rounding)
        return not (
            options.requirements.must_be_native
            or options.algorithm == "pairwise"
            or (request.replaces_xla and loses_options)
        )

    @property
    def _default(self) -> Kernel | Fallback:
        transport = self.kernels[0].transport
        reason = defaults.why_xla(transport, self.request, self.topology)
        if reason and self._allows_xla:
            failure = self.evidence.failures.get("peer")
            return Fallback("; ".join(filter(None, [failure, reason])), should_warn=bool(failure))
        named = [self.options.algorithm, "two_shot" if self.options.algorithm == "direct" else None]
        own = [kernel for kernel in self.kernels if kernel.transport == transport]
        return next((k for name in named for k in own if k.option == name), own[0])

    def _tuned(self) -> Kernel | Fallback | None:
        """XLA was timed without the rank order, so an ordered sum takes the fastest kernel."""
        if self.options.implementation:
            return None
        # `bench` times API calls, and a name can stand for a kernel that only those can run.
        as_timed = dataclasses.replace(self.request, replaces_xla=False)
        timed = runnable(as_timed, self.topology, self.evidence.failures)
        found = {
            c: next((k for k in timed if _is_named(k, c)), None) for c in self.evidence.ranking
        }
        kernels = [kernel for kernel in found.values() if kernel in self.kernels]
        first = next((c for c in found if c == XLA or found[c] in kernels), None)
        # To be second to a choice that cannot run here says nothing about XLA.
        xla_wins = first == XLA and (kernels or self.evidence.ranking[0] == XLA)
        if xla_wins and not (self.options.deterministic and self.request.spec.is_sum):
            return Fallback("JAXREDUCE_TUNING found XLA faster")
        return kernels[0] if kernels else None

    def _measured(self) -> Kernel | Fallback | None:
        times, usual = self.evidence.microseconds, self.kernels[0]
        timed = [kernel for kernel in self.kernels if kernel.name in times]
        if XLA in times and not timed and self.request.replaces_xla and self._allows_xla:
            return Fallback("no kernel has passed its test for such a call")
        if not timed or (usual not in timed and not self.request.replaces_xla):
            return None
        best = min(timed, key=lambda k: times[k.name] * (1 - LEAST_GAIN * (k == usual)))
        if self.request.promises_bits:  # a timing must not decide between XLA's bits and ours
            return None if isinstance(self._default, Fallback) else best
        if self._allows_xla and times[best.name] > times.get(XLA, float("inf")) * (1 - LEAST_GAIN):
            return XLA_WINS
        return best

    def _inferred(self) -> Fallback | None:
        """Where XLA wins most measurements, the defaults don't suit the machine."""
        is_suspect = self.evidence.xla_leads and self._allows_xla
        return Fallback("XLA won most of the program's measurements") if is_suspect else None


def _is_named(kernel: Kernel, choice: str) -> bool:
    transport, algorithm = parse_choice(choice)
    return (kernel.transport or "peer") == transport and algorithm in (None, kernel.option)


def _has_gpus(topology: Topology) -> bool:
    return PLATFORMS[topology.platform].has_communicators


def _why_not_in_two_levels(request: Request, topology: Topology, options: Options) -> str | None:
    if request.replaces_xla or request.is_fused or not request.spec.is_hierarchical:
        return "the group spans hosts"
    if request.spec.is_sum and options.requirements.ordered:
        return "the group spans hosts, and only XLA keeps the rank order between them"
    is_plain = not (options.requirements.must_be_native or options.compression_of(request.spec))
    if is_plain and all(map(topology.is_one_fabric, request.groups)):
        return "the group spans hosts that NVLink joins, which NCCL crosses in one step"
    return None


def _why_no_kernel(request: Request, topology: Topology, evidence: Evidence) -> Fallback:
    reasons = [*evidence.failures.values(), *topology.faults.values()]
    if topology.transport == "peer" and (obstacle := topology.why_no_peer_access(request.groups)):
        reasons = [obstacle]
    return Fallback("; ".join(dict.fromkeys(reasons)), should_warn=True)


def _why_unmet(
    kernel: Kernel, request: Request, topology: Topology, options: Options
) -> str | None:
    asked = options.algorithm
    if asked in (None, kernel.option) or asked not in request.spec.algorithms:
        return None
    named = (k for k in implementations.kernels(kernel.transport) if k.option == asked)
    reasons = [topology.faults.get(k.name) for k in named]
    if asked == "direct":
        reasons.insert(0, implementations.why_not_direct(kernel.transport, request, topology))
    elif asked == "one_shot" and not request.is_fused:
        reasons.append("a large call of it takes only one array, made of 16-byte vectors")
    reason = next(filter(None, reasons), None)
    return reason and f"algorithm={asked!r} runs as {kernel.option!r}, because {reason}"


def xla_won_most(contests: Sequence[Mapping[str, float]]) -> bool:
    """An empty contest was not held."""
    winners = [min(times, key=times.__getitem__) for times in contests if times]
    return 2 * winners.count(XLA) > len(winners)
