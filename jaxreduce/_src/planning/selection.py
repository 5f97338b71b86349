"""Selects a kernel or XLA, by the options and by what is known about the machine."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import LOSSLESS_DTYPES, Options
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning import (
    defaults,
    implementations,
    transports,
)
from jaxreduce._src.planning.implementations import TWO_LEVEL, XLA, Kernel
from jaxreduce._src.planning.placing import needs_steps, runnable
from jaxreduce._src.planning.plans import Fallback, Launch, Native, Trial
from jaxreduce._src.planning.request import Request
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
    trial: Trial | None = None  # of the kernel that is being measured
    xla_leads: bool = False  # it has no times, and XLA won most of those of its program


NO_EVIDENCE = Evidence()


def select(
    request: Request,
    topology: Topology,
    options: Options,
    evidence: Evidence,
    hierarchy: Hierarchy | None = None,
) -> Launch:
    """It has only the kernel and the times. Under a hierarchy, the request is its lower level."""
    if not (routes := runnable(request, topology, evidence.failures)):
        return Launch(_why_no_kernel(request, topology, evidence), options)
    choice = _Choice(request, topology, options, evidence, [*routes])
    chosen = choice.make_for_a_level() if hierarchy else choice.make()
    times = evidence.microseconds
    if isinstance(chosen, Fallback):
        names = [TWO_LEVEL] if hierarchy else [kernel.name for kernel in routes]
        fastest = min(filter(None, map(times.get, names)), default=None)
        return Launch(chosen, options, microseconds=fastest, xla_microseconds=times.get(XLA))
    selected = Native(
        topology.platform,
        request.groups,
        chosen,
        transports.link(chosen.transport, request.groups, topology) if chosen.transport else None,
        hierarchy,
        _why_unmet(chosen, request, topology, options),
        routes[chosen].reason,
        routes[chosen].should_warn,
        evidence.trial,
    )
    own = times.get(TWO_LEVEL if hierarchy else chosen.name)
    return Launch(selected, options, microseconds=own, xla_microseconds=times.get(XLA))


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

    def make(self) -> Kernel | Fallback:
        if only := self.evidence.trial and self.evidence.trial.kernel:
            return only if only in self.kernels else Fallback(f"{only.name} can't run it")
        if self._codec:
            coded = (k for k in self.kernels if k == implementations.for_codecs(k.transport))
            return next(coded, None) or _why_no_kernel(self.request, self.topology, self.evidence)
        if not leaves_a_choice(self.request.spec, self.options):
            return self._default
        return self._tuned() or self._measured() or self._inferred() or self._default

    def make_for_a_level(self) -> Kernel | Fallback:
        """Only its transport counts. XLA keeps a program's call unless two levels are faster."""
        request, times = self.request, self.evidence.microseconds
        if self.evidence.trial or not self._allows_xla or needs_steps(request, self.options):
            return self.kernels[0]
        if not request.replaces_xla:
            return self._default
        if TWO_LEVEL not in times or TWO_LEVEL in self.topology.faults:
            return Fallback("the group spans hosts, and two levels are not known to be faster")
        is_faster = times[TWO_LEVEL] <= times.get(XLA, 0) * (1 - LEAST_GAIN)
        return self.kernels[0] if is_faster else XLA_WINS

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
