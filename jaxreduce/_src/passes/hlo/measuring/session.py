"""Finds the measurements for a program's kinds of call, and makes those that are missing.

Whatever goes wrong, the program still compiles: such a kind takes the default.
"""

import collections
import concurrent.futures
import contextlib
import gc
import os
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from jaxreduce._src.core.digests import digest
from jaxreduce._src.core.log import logger, warn_once
from jaxreduce._src.passes.hlo.measuring.contest import Contest, KernelFault, Together
from jaxreduce._src.passes.hlo.measuring.programs import Programs
from jaxreduce._src.planning import kinds
from jaxreduce._src.planning.kinds import Kind
from jaxreduce._src.planning.plans import Trial
from jaxreduce._src.runtime import backends, communicators, discovery, loading, measurements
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

    def __init__(self, devices: Sequence[Any], flags: Sequence[tuple[str, Any]]) -> None:
        self._devices, self._flags = devices, dict(flags)
        self._is_in_main_thread = threading.current_thread() is threading.main_thread()
        self._processes = frozenset(device.process_index for device in devices)
        self._topic, self._attempts = "", 0

    def measure(self, wanted: Sequence[Kind]) -> dict[Kind, Measurement]:
        """The most important kinds come first."""
        self._topology = discovery.topology_of(self._devices)
        self._program = digest([kind.key for kind in wanted])
        with _lock:
            if missing := [kind for kind in wanted if not self._recall(kind)]:
                # XLA calls the pass in the middle of whatever JAX has set up in that thread.
                with concurrent.futures.ThreadPoolExecutor(1) as fresh:
                    start = time.monotonic()
                    reason = fresh.submit(self._try_to_measure, missing).result()
                jax.monitoring.record_event_duration_secs(EVENT, time.monotonic() - start)
                # Another program may try again, unless other processes could disagree about that.
                program = self._program if len(self._processes) == 1 else None
                for kind in missing:
                    if not self._recall(kind):
                        self._remember(kind, Measurement({}, reason, program), lasting=False)
            return {kind: self._recall(kind) or Measurement({}) for kind in wanted}

    def _recall(self, kind: Kind) -> Measurement | None:
        """A program that had no time for a kind doesn't try again, so that it chooses the same."""
        found = measurements.recall(kind.key, self._topology, "enable")
        return found if found and found.program in (None, self._program) else None

    def _remember(self, kind: Kind, found: Measurement, *, lasting: bool = True) -> None:
        logger.debug("measured %s: %s", kind.key, found.microseconds or found.why_none)
        measurements.remember(kind.key, self._topology, found, lasting=lasting)

    def _try_to_measure(self, missing: Sequence[Kind]) -> str | None:
        """Returns why it could not."""
        self._topic = digest([kind.key for kind in missing], sorted(self._topology.devices))
        self._module = backends.load_gpu(self._topology.platform)
        if jax.process_index() not in self._processes:
            return "this process has none of the devices"
        if len(self._processes) > 1 and not self._is_in_main_thread:
            return "with several processes, only the main thread measures"
        try:
            with loading.alone():
                with self._meeting("start", _SECONDS_FOR_OTHERS) as bootstrap:
                    if obstacles := _together(bootstrap)(_wait_until_idle):
                        return obstacles[0]
                with self._meeting("measure", self._module.timeout()) as bootstrap:
                    self._measure_all(missing, bootstrap)
        except Exception as error:
            logger.debug("a measurement failed", exc_info=True)
            return str(error).removeprefix("jaxreduce: ").splitlines()[0]
        return None

    def _measure_all(self, missing: Sequence[Kind], bootstrap: Bootstrap | None) -> None:
        together, deadline = _together(bootstrap), time.monotonic() + SECONDS
        waiting, faults = collections.deque(missing), collections.Counter[str]()

        def has_time() -> bool:
            """A kind that has shown a fault is finished, so that a tested kernel can run it."""
            return bool(faults) or not together(lambda: ["late"] * (time.monotonic() > deadline))

        try:
            while waiting and has_time():
                try:
                    for _ in self._measure_some(waiting, together):
                        faults.clear()
                        if not has_time():
                            break
                except KernelFault as fault:
                    self._note(fault, faults)
                    self._attempts += 1  # the old communicators may have failed
        finally:
            self._free_communicators(bootstrap)
        for kind in waiting:
            reason = "the program's other calls took all the time"
            self._remember(kind, Measurement({}, reason, self._program))

    def _measure_some(self, waiting: collections.deque[Kind], together: Together) -> Iterator[None]:
        """Yields after each kind that it has taken off the queue."""
        with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as compilers:
            contests = [
                self._begin(kind, together, compilers) for kind in [*waiting][:_KINDS_AT_ONCE]
            ]
        for contest in contests:
            if contest:
                times = contest.run(together)  # a set-up that has failed may work in a later run
                self._remember(waiting[0], Measurement(times), lasting=bool(contest.trials))
            else:
                reason = "the devices have too little free memory"
                self._remember(waiting[0], Measurement({}, reason), lasting=False)
            waiting.popleft()
            yield

    def _begin(self, kind: Kind, together: Together, compilers: Any) -> Contest | None:
        """The communicators are set up here, in an order that all processes share."""
        request, topology = kind.example, discovery.topology_of(self._devices)
        if together(
            lambda: ["full"] * (_free_bytes(self._devices) < _BUFFERS * request.whole_bytes)
        ):
            return None
        name = f"trial {self._attempts} {self._topic}"
        timeout = min(_SECONDS_FOR_A_PEER, self._module.timeout())
        trials = []
        for kernel in kinds.contenders(request, topology):
            with contextlib.suppress(SetupError):
                communicators.ensure(topology, f"{kernel.transport} {name}", request.groups)
                trials.append(Trial(kernel, name, timeout))
        return Contest(Programs(request, self._devices, self._flags), trials, compilers)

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

    def _free_communicators(self, bootstrap: Bootstrap | None) -> None:
        held = (key for key, in_use, _ in self._module.communicators() if in_use)
        if any(name.endswith(self._topic) for name, _ in held):
            gc.collect()
        communicators.discard(self._module, self._topic, bootstrap)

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


def _wait_until_idle() -> list[str]:
    """A running program may wait for what the host does only after this compilation."""
    deadline = time.monotonic() + _SECONDS_FOR_OTHERS / 2
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # it has been donated meanwhile
            while not (array.is_deleted() or array.is_ready()):
                if time.monotonic() > deadline:
                    return ["other programs were still running"]
                time.sleep(0.005)
    return []


def _free_bytes(devices: Sequence[Any]) -> float:
    """An allocator without a pool reports no limit."""
    own = [d.memory_stats() or {} for d in devices if d.process_index == jax.process_index()]
    return min(x.get("bytes_limit", float("inf")) - x.get("bytes_in_use", 0) for x in own)
