"""`python -m jaxreduce doctor`."""

import collections
import functools
import importlib.metadata
import json
import os
import platform as host
import shutil
from collections.abc import Callable, Sequence
from typing import Any

import jax

import jaxreduce as jr
from jaxreduce._src.core.collectives import ALL_GATHER
from jaxreduce._src.core.constants import MAX_RANKS
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime import backends, discovery, measurements, peer_access, tuning
from jaxreduce._src.tools.cli import bug_report, cases, first_runs
from jaxreduce._src.tools.cli.cases import Case, Variant
from jaxreduce._src.tools.cli.runner import Runner, outcome_of, variants_of, xla_collectives_run

SIZES = (4 << 10, 1 << 20)  # one for each protocol


class _Report:
    def __init__(self, prints: bool) -> None:
        self.failures, self.lines, self._prints = 0, list[dict[str, str]](), prints

    def say(self, topic: str, text: str = "", status: str = "") -> None:
        if status == "FAIL" and jax.process_count() > 1:
            text = f"in process {jax.process_index()}: {text}"
        self.lines.append({"topic": topic.strip(), "status": status, "text": text})
        if self._prints and (status == "FAIL" or jax.process_index() == 0):
            print(f"{status:5}{topic:24}{text}".rstrip(), flush=True)

    def check(self, topic: str, test: Callable[[], str]) -> None:
        try:
            self.say(topic, test(), "ok")
        except (backends.UnavailableError, RuntimeError, ValueError) as error:
            self.failures += 1
            self.say(topic, str(error), "FAIL")


def run(*, as_json: bool) -> int:
    report = _Report(prints=not as_json)
    try:
        _check_all(report)
    finally:  # a report of a crash is the most useful
        if as_json and (jax.process_index() == 0 or report.failures):
            print(json.dumps(bug_report.facts() | {"checks": report.lines}, indent=1))
    return int(report.failures > 0)


def _check_all(report: _Report) -> None:
    platform = backends.platform_of(jax.devices()[0].client)
    _describe_machine(report, platform)
    report.check(f"{platform} kernels", functools.partial(_kernels, platform))
    report.check("JAXREDUCE_TUNING", _tuning)
    if platform in backends.loaded() and PLATFORMS[platform].has_communicators:
        _describe_interconnects(report, platform)
        report.check("measurements", _measurements)
    ranks = jax.device_count()
    if jax.process_count() == 1:
        ranks = min(ranks, MAX_RANKS)
    _check_first_runs(report, ranks)  # before anything else has loaded the libraries
    for case in cases.CASES:
        for label, variant in variants_of(case, ranks).items():
            topic = f"{case.name} {label}"
            if case.collective and ranks == 1:
                report.say(topic, "needs two devices", "skip")
            else:
                report.check(topic, functools.partial(_operation, case, variant, ranks))
    if platform in backends.loaded() and PLATFORMS[platform].has_communicators:
        _describe_lending(report, platform)
    obstacle = "needs two devices" if ranks == 1 else compiling.why_no_hook(jax.default_backend())
    if obstacle:
        report.say("enable", obstacle, "skip")
    else:
        report.check("enable", functools.partial(_enabled, ranks))
    if not obstacle and jax.default_backend() == "gpu":
        small = functools.partial(first_runs.check_fused_small_sum, ranks)
        report.check("enable with a norm", small)
    if obstacle := obstacle or discovery.why_no_gemm(jax.local_devices()):
        report.say("enable with a matmul", obstacle, "skip")
    else:
        report.check("enable with a matmul", functools.partial(first_runs.check_fused, ranks))
    if ranks > 1 and _xla_collectives_run():
        report.check("mixed with lax", functools.partial(_mixed, ranks))
    else:
        report.say("mixed with lax", "XLA's collectives need a GPU for each of two ranks", "skip")
    report.say(f"{report.failures} checks failed." if report.failures else "All checks passed.")


def _describe_machine(report: _Report, platform: str) -> None:
    versions = [f"{name} {importlib.metadata.version(name)}" for name in ("jax", "jaxlib")]
    python = f"Python {host.python_version()}"
    report.say("versions", ", ".join([f"jaxreduce {jr.__version__}", *versions, python]))
    kinds = collections.Counter(device.device_kind for device in jax.devices())
    devices = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    report.say("devices", f"{devices}, in {jax.process_count()} process(es)")
    settings = [f"{k}={v}" for k, v in sorted(os.environ.items()) if k.startswith("JAXREDUCE_")]
    if limit := peer_access.limit():
        settings.append(limit.setting)
    report.say("settings", " ".join(settings))
    if platform == "cuda":
        return
    advice = ". For the one here, install jaxreduce[cuda13]" if shutil.which("nvidia-smi") else ""
    report.say("GPUs", f"JAX uses no NVIDIA GPU{advice}")
    try:
        backends.import_module("cuda")
        report.say("cuda kernels", "built")
    except backends.UnavailableError as error:
        report.say("cuda kernels", str(error))


def _kernels(platform: str) -> str:
    if platform not in PLATFORMS:
        return "there are none; every call uses XLA"
    backends.load(platform).timeout()
    if reason := discovery.why_no_kernels(platform):
        raise backends.UnavailableError(reason)
    return "loaded"


def _tuning() -> str:
    if not (found := tuning.current()):
        return "not set"
    if reason := found.why_not_for(jax.devices()[0]):
        raise ValueError(reason)
    return f"{len(found.entries)} entries"


def _describe_interconnects(report: _Report, platform: str) -> None:
    """A missing interconnect is no failure, because those groups go through host memory."""
    pairs: dict[str, list[str]] = {}
    devices = jax.local_devices()
    topology = discovery.topology_of(devices)
    if topology.obstacle:
        return report.say("peer access", topology.obstacle)
    group = tuple(device.id for device in devices)
    for source, target in topology.pairs(group):
        interconnect = topology.interconnect(source, target)
        if topology.peer_limit and topology.why_forbidden(source, target):
            outcome = f"forbidden by {topology.peer_limit.setting}"
        else:
            outcome = _why_not_connected(platform, source, target) or str(interconnect)
        pairs.setdefault(outcome, []).append(f"{source}>{target}")
    for outcome, those in pairs.items():
        which = "all pairs" if len(pairs) == 1 else " ".join(those)
        report.say("peer access", f"{outcome}: {which}")
    report.say("transport", _transport(devices[:MAX_RANKS]))


def _transport(devices: Sequence[Any]) -> str:
    if len(devices) < 2:
        return "none is needed"
    request = Request(ALL_GATHER, (tuple(device.id for device in devices),), [], "bulk")
    found = Planner(devices, dry_run=True).plan(request, Options(implementation="native")).selection
    if isinstance(found, Native):
        return ", because ".join(filter(None, [found.transport, found.transport_reason]))
    return f"none, because {found.reason}"


def _measurements() -> str:
    if faults := discovery.topology_of(jax.local_devices()).faults:
        advice = f"To try again, delete {measurements.folder() / 'faults'}"
        raise RuntimeError(f"{'; '.join(faults.values())}. {advice}")
    return f"are kept in {measurements.folder()}"


def _describe_lending(report: _Report, platform: str) -> None:
    """Staging is no failure, but it is slower."""
    lent, refused = backends.load_gpu(platform).direct_launches()
    if refused:
        report.say(
            "XLA's buffers", "peers can't reach them with this allocator, so calls are staged"
        )
    elif lent:
        report.say("XLA's buffers", "peers reach them directly")


def _why_not_connected(platform: str, source: int, target: int) -> str | None:
    try:
        backends.load_gpu(platform).connect("peer", source, target)
    except RuntimeError as error:
        return str(error)
    return None


def _check_first_runs(report: _Report, ranks: int) -> None:
    for program in first_runs.PROGRAMS:
        used = ranks - ranks % program.rows
        if used < 2 * program.rows:
            report.say(program.name, f"needs {2 * program.rows} devices", "skip")
        elif used < ranks and jax.process_count() > 1:  # every process has to take part
            report.say(program.name, "needs an even number of devices", "skip")
        else:
            report.check(program.name, functools.partial(first_runs.check, program, used))


def _xla_collectives_run() -> bool:
    try:
        return xla_collectives_run()
    except RuntimeError:  # the driver is too old to ask, which an earlier check has said
        return True


def _operation(case: Case, variant: Variant, ranks: int) -> str:
    for size in SIZES:
        with case.with_its_dtype():
            runner = Runner(case, ranks, size)
            function, row = runner.ours(variant)
            runner.check(function, variant.tolerance)
    return outcome_of(row)


def _enabled(ranks: int) -> str:
    """`lax.psum`, which the pass replaces in the compiled program."""
    runner = Runner(cases.PSUM, ranks, SIZES[0])
    with jr.enable(tune=False):
        runner.check(runner.case.theirs)
        (row,) = jr.explain(runner.compiled(runner.case.theirs))
    return outcome_of(row)


def _mixed(ranks: int) -> str:
    """Neither kind of kernel may keep the other from running."""
    runner = Runner(cases.PSUM, ranks, SIZES[-1])
    ours, _ = runner.ours(Variant())

    def alternate(x: jax.Array) -> jax.Array:
        for _ in range(4):
            x = ours(x) - runner.case.theirs(x) + x
        return ours(x)

    runner.check(alternate)
    return "psum and lax.psum in turn"
