"""Finds the measurements for a program's kinds of call, and makes those that are missing.

Whatever goes wrong, the program still compiles: such a kind takes the default.
"""

import collections
import concurrent.futures
import contextlib
import functools
import gc
import math
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxreduce._src.core.digests import digest
from jaxreduce._src.core.log import logger, warn_once
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.passes.hlo.measuring.collectives import CollectivePrograms
from jaxreduce._src.passes.hlo.measuring.contest import Contest, KernelFault, Together
from jaxreduce._src.passes.hlo.measuring.fused_sums import FusedSumPrograms
from jaxreduce._src.passes.hlo.measuring.fusions import FusionPrograms
from jaxreduce._src.passes.hlo.measuring.ragged_dots import RaggedDotPrograms
from jaxreduce._src.planning import kinds, placing, ragged_dots
from jaxreduce._src.planning.fused_sums import FusedSum
from jaxreduce._src.planning.fusions import Fusion
from jaxreduce._src.planning.implementations import TWO_LEVEL, Kernel
from jaxreduce._src.planning.kinds import Kind
from jaxreduce._src.planning.plans import Fallback, Trial
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime import (
    backends,
    communicators,
    discovery,
    loading,
    measurements,
    unloading,
)
from jaxreduce._src.runtime.bootstrap import Bootstrap, SetupError
from jaxreduce._src.runtime.measurements import Measurement

EVENT = "/jaxreduce/measuring_duration"  # for the listeners of jax.monitoring
SECONDS = 6.0  # after these, no further kinds are begun
_SECONDS_FOR_OTHERS = 5.0  # to wait for running programs, and for the other processes
_SECONDS_FOR_A_PEER = 3.0  # a kernel's timeout
_KINDS_AT_ONCE = 3  # their programs compile side by side, and are then timed one by one
_BUFFERS = 8  # of a call's size, which its programs may hold at once

_lock = threading.Lock()


class Session:
    """For one compilation. Make it in the thread that asks for that."""

    def __init__(
        self, devices: Sequence[Any], flags: Sequence[tuple[str, Any]], signature: str
    ) -> None:
        self._devices, self._flags, self._signature = devices, dict(flags), signature
        self._assumed: set[Kind] = set()  # without a measurement
        self._thread = threading.current_thread()
        self._processes = frozenset(device.process_index for device in devices)
        self._topic, self._attempts, self._deadline = "", 0, math.inf
        self._seconds = SECONDS

    def assume(self, kind: Kind) -> Measurement:
        """What the program's flags rest on, which are set before its calls are known.

        Another program's later measurement does not count. A process that compiles this one late,
        or a later run, would then give it other flags.
        """
        known = measurements.recall(kind.key, self._topology, "enable") or Measurement({})
        own = measurements.recall((kind.key, self._signature), self._topology, "enable", known)
        if own and own.microseconds:
            return own
        self._assumed.add(kind)
        return Measurement({})

    def measure_early(self, wanted: Sequence[Kind]) -> dict[Kind, Measurement]:
        """For calls that are decided before the collectives. They get up to half of the time."""
        start = time.monotonic()
        found = self._measure(wanted, self._seconds / 2)
        self._seconds = max(self._seconds - (time.monotonic() - start), SECONDS / 2)
        return found

    def measure(self, wanted: Sequence[Kind]) -> dict[Kind, Measurement]:
        """For the program's collectives."""
        found = self._measure(wanted, self._seconds)
        for kind in self._assumed:
            own = found.get(kind, Measurement({}))
            measurements.remember((kind.key, self._signature), self._topology, own, lasting=True)
        return found

    def _measure(self, wanted: Sequence[Kind], seconds: float) -> dict[Kind, Measurement]:
        """The most important kinds come first."""
        self._program = digest([kind.key for kind in wanted])
        with contextlib.ExitStack() as locked, loading.paused(self._thread):
            locked.enter_context(_lock)  # the next to get it must find this compilation resumed
            if missing := [kind for kind in wanted if not self._recall(kind)]:
                start = time.monotonic()
                reason = self._try_to_measure(missing, seconds)
                jax.monitoring.record_event_duration_secs(EVENT, time.monotonic() - start)
                for kind in (kind for kind in missing if not self._recall(kind)):
                    # Another program may try again, unless processes could disagree about that.
                    key = self._own_key(kind) if len(self._processes) == 1 else kind.key
                    self._remember(key, Measurement({}, reason), lasting=False)
            return {kind: self._recall(kind) or Measurement({}) for kind in wanted}

    @functools.cached_property
    def _topology(self) -> Topology:
        return discovery.topology_of(self._devices)

    def _own_key(self, kind: Kind) -> Any:
        """A program that has gone without a measurement always does, so that it chooses alike."""
        return kind.key, self._program

    def _recall(self, kind: Kind) -> Measurement | None:
        keys = self._own_key(kind), kind.key
        found = (measurements.recall(key, self._topology, "enable") for key in keys)
        return next(filter(None, found), None)

    def _remember(self, key: Any, found: Measurement, *, lasting: bool = True) -> None:
        logger.debug("measured %s: %s", key, found.microseconds or found.why_none)
        measurements.remember(key, self._topology, found, lasting=lasting)

    def _try_to_measure(self, missing: Sequence[Kind], seconds: float) -> str | None:
        """Returns why it could not."""
        self._topic = digest([kind.key for kind in missing], sorted(self._topology.devices))
        self._module = backends.load_gpu(self._topology.platform)
        if jax.process_index() not in self._processes:
            return "this process has none of the devices"
        if len(self._processes) > 1 and self._thread is not threading.main_thread():
            return "with several processes, only the main thread measures"
        self._deadline = time.monotonic() + seconds
        try:
            # XLA calls the pass in the middle of whatever JAX has set up in that thread.
            with concurrent.futures.ThreadPoolExecutor(1) as fresh:
                try:
                    fresh.submit(self._meet_and_measure, missing).result()
                finally:
                    self._deadline = -math.inf  # after Ctrl-C, it stops at the next kind
        except Exception as error:
            logger.debug("a measurement failed", exc_info=True)
            return str(error).removeprefix("jaxreduce: ").partition("\n")[0] or repr(error)
        return None

    def _meet_and_measure(self, missing: Sequence[Kind]) -> None:
        with self._meeting("start", _SECONDS_FOR_OTHERS) as bootstrap:
            try:
                _together(bootstrap)(list)
            except RuntimeError as error:
                raise RuntimeError("not all processes compiled it at the same time") from error
        with self._meeting("measure", self._module.timeout()) as bootstrap:
            try:
                self._measure_all(missing, _together(bootstrap))
            finally:
                gc.collect()  # its programs hold communicators
                unloading.unload_dropped(self._module, waits=True)
                communicators.discard(self._module, self._topic, bootstrap)

    def _measure_all(self, missing: Sequence[Kind], together: Together) -> None:
        waiting, faults = collections.deque(missing), collections.Counter[str]()

        def has_time() -> bool:
            return not together(lambda: ["late"] * (time.monotonic() > self._deadline))

        with _quiet(together):
            pass  # or the compilations would be in vain
        # A kind that has shown a fault is finished, so that a tested kernel can run it.
        while waiting and (faults or has_time()):
            with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
                some = [*waiting][:_KINDS_AT_ONCE]
                contests = [self._begin(kind, together, compilers) for kind in some]
            try:
                with _quiet(together):
                    for contest in contests:
                        self._finish(waiting[0], contest, together)
                        waiting.popleft()
                        faults.clear()
                        # A small sum's contest is short beside the compilations that it has had.
                        is_short = waiting and isinstance(waiting[0].example, FusedSum)
                        if not (is_short or has_time()):
                            break
            except KernelFault as fault:
                self._note(fault, faults)
                self._attempts += 1  # the old communicators may have failed
        is_interrupted = together(lambda: ["interrupted"] * (self._deadline == -math.inf))
        for kind in () if is_interrupted else waiting:
            reason = "the program's other calls took all the time"
            self._remember(self._own_key(kind), Measurement({}, reason))

    def _begin(self, kind: Kind, together: Together, compilers: Any) -> Contest | str:
        """Or why there is none."""
        example = kind.example
        needed = _BUFFERS * example.whole_bytes
        if together(lambda: ["full"] * (_free_bytes(self._devices) < needed)):
            return "the devices have too little free memory"
        if isinstance(example, ragged_dots.Example):
            name = str(example.ours.algorithm)
            programs = RaggedDotPrograms(example.call, self._devices, self._flags)
            fault = measurements.faults(self._topology).get(name)
            return fault or Contest(programs, {name: example.ours}, compilers)
        if isinstance(example, Fusion | FusedSum):
            return self._begin_fusion(example, compilers)
        topology = discovery.topology_of(self._devices)
        if topology.spans_hosts(example.groups):
            trials = self._trial_in_two_levels(example, topology)
        else:
            trials = self._trials(example, kinds.contenders(example, topology))
        if not trials:
            return "no kernel can run it"
        return Contest(CollectivePrograms(example, self._devices, self._flags), trials, compilers)

    def _begin_fusion(self, fusion: Fusion | FusedSum, compilers: Any) -> Contest | str:
        kernel, faults = fusion.launch.native.kernel, measurements.faults(self._topology)
        assert kernel
        if fault := faults.get(kernel.name):
            return fault
        if not (trial := self._trials(fusion.request, [kernel]).get(kernel.name)):
            return "no kernel can run it"
        programs = (
            FusionPrograms(fusion, self._devices, self._flags)
            if isinstance(fusion, Fusion)
            else FusedSumPrograms(fusion, self._devices, self._flags)
        )
        every = programs.contenders(trial)
        sound = {name: x for name, x in every.items() if name not in faults}
        return Contest(programs, sound, compilers) if len(sound) > 1 else faults[[*every][-1]]

    def _trials(self, request: Request, kernels: Sequence[Kernel]) -> dict[str, Trial]:
        """It sets up their communicators, in an order that processes share."""
        topology = discovery.topology_of(self._devices)
        name = f"trial {self._attempts} {self._topic}"
        timeout = min(_SECONDS_FOR_A_PEER, self._module.timeout())
        trials = {}
        for kernel in kernels:
            try:
                communicators.ensure(topology, f"{kernel.transport} {name}", request.groups)
                trials[kernel.name] = Trial(kernel, name, timeout)
            except SetupError as error:
                warn_once(f"jaxreduce can't time its transport '{kernel.transport}': {error}.")
        return trials

    def _trial_in_two_levels(self, request: Request, topology: Topology) -> dict[str, Trial]:
        """Its kernels may wait while NCCL connects to other hosts, so they get the full timeout."""
        placed = placing.place(request, topology, Options())
        if isinstance(placed, Fallback) or TWO_LEVEL in topology.faults:
            return {}
        usual = [*placing.runnable(placed[0], topology, {})][:1]
        trial = next(iter(self._trials(placed[0], usual).values()), None)
        return {TWO_LEVEL: trial._replace(timeout=self._module.timeout())} if trial else {}

    def _finish(self, kind: Kind, contest: Contest | str, together: Together) -> None:
        if isinstance(contest, str):
            self._remember(kind.key, Measurement({}, contest), lasting=False)
        else:
            self._remember(kind.key, Measurement(contest.run(together)))

    def _note(self, fault: KernelFault, faults: collections.Counter[str]) -> None:
        """A busy host can make a kernel late once, so it gets a second chance."""
        kernel, deed = fault.args
        faults[kernel] += 1
        if faults[kernel] > 1 or "wrong result" in deed:
            measurements.record_fault(kernel, deed, self._topology)
            warn_once(
                f"jaxreduce will not use its kernel '{kernel}' on these GPUs again, because in a "
                f"test it {deed.rstrip('.')}. Run `python -m jaxreduce doctor`."
            )

    @contextlib.contextmanager
    def _meeting(self, purpose: str, timeout: float) -> Iterator[Bootstrap | None]:
        if len(self._processes) == 1:
            yield None
            return
        advice = "It may compile this program later, or not at all"
        with Bootstrap(f"{purpose} {self._topic}", self._processes, timeout, advice) as bootstrap:
            yield bootstrap


def _together(bootstrap: Bootstrap | None) -> Together:
    return bootstrap.union if bootstrap else lambda work: work()


@contextlib.contextmanager
def _quiet(together: Together) -> Iterator[None]:
    """Another thread's work would spoil the times, and its loading could stall a sound kernel."""
    with loading.alone(_SECONDS_FOR_OTHERS / 2) as is_alone:
        busy = [] if is_alone else ["another thread was compiling"]
        if obstacles := together(lambda: busy or _wait_until_idle()):
            raise RuntimeError(obstacles[0])
        yield


def _wait_until_idle() -> list[str]:
    is_idle = unloading.wait_until_idle(_SECONDS_FOR_OTHERS / 2)
    return [] if is_idle else ["other programs were still running"]


def _free_bytes(devices: Sequence[Any]) -> float:
    """An allocator without a pool reports no limit."""
    own = [d.memory_stats() or {} for d in devices if d.process_index == jax.process_index()]
    return min(x.get("bytes_limit", float("inf")) - x.get("bytes_in_use", 0) for x in own)
