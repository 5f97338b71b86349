"""Keeps one thread from loading code onto a GPU while another launches our calls.

cpp/gpu/collectives/launch_guard.h says why that could deadlock.
"""

import contextlib
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jaxreduce._src import compiler_compat
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.runtime import backends, unloading
from jaxreduce._src.runtime.extension import GpuExtension

_SECONDS_TO_REACH_XLA = 0.005  # for a call that has just been let through

_changed = threading.Condition()
_compilers: list[threading.Thread] = []
_paused: list[threading.Thread] = []  # compilers that wait, and so load nothing
_timers: list[threading.Thread] = []


@contextlib.contextmanager
def compiling(devices: Sequence[Any]) -> Iterator[None]:
    """Other threads' runs wait meanwhile, in Python. In XLA they would block its autotuner."""
    if not (module := _module_for(devices)):
        yield
        return
    with contextlib.ExitStack() as block:
        if threading.active_count() > 1:
            with _changed:
                _wait_for_timers(module)
                block.enter_context(_among(_compilers, threading.current_thread()))
            time.sleep(_SECONDS_TO_REACH_XLA)
            module.end_loading(module.begin_loading([]))  # the runs that have begun are launched
        unloading.unload_dropped(module)
        yield


def paused(compiler: threading.Thread) -> contextlib.AbstractContextManager[None]:
    return _among(_paused, compiler)


@contextlib.contextmanager
def alone(patience: float) -> Iterator[bool]:
    """For a thread that times programs. Other threads' runs and new compilations wait meanwhile.

    Gives whether the compilations that had begun have ended or paused.
    """
    with _among(_timers, threading.current_thread()):
        time.sleep(_SECONDS_TO_REACH_XLA)
        with _changed:
            is_alone = _changed.wait_for(lambda: {*_compilers} <= {*_paused}, patience)
        yield is_alone


@contextlib.contextmanager
def _among(threads: list[threading.Thread], thread: threading.Thread) -> Iterator[None]:
    def apply(change: Callable[[threading.Thread], None]) -> None:
        with _changed:
            change(thread)
            compiler_compat.bypass_fast_path(bool(_compilers or _timers))
            _changed.notify_all()

    apply(threads.append)
    try:
        yield
    finally:
        apply(threads.remove)


def _wait_for_timers(module: GpuExtension) -> None:
    if _timers and threading.current_thread() not in _timers:
        with _changed:
            _changed.wait_for(lambda: not _timers, module.timeout() / 2)


@contextlib.contextmanager
def _launching(executable: Any, is_first: bool) -> Iterator[None]:
    """Surrounds each first run, and every run that begins during a compilation."""
    devices = executable.local_devices()
    with contextlib.ExitStack() as block:
        if module := _module_for(devices):
            ids = [device.id for device in devices] if len(devices) > 1 else []
            _wait_for_timers(module)
            if (
                ids
                and not _timers
                and _others_compile()
                and PREFIX.encode() in compiler_compat.serialized_hlo(executable)
            ):
                with _changed:  # peers in other processes must not time out meanwhile
                    _changed.wait_for(lambda: not _others_compile(), module.timeout() / 2)
            if is_first:
                unloading.hold(executable)
                block.callback(module.end_loading, module.begin_loading(ids))
        yield


def _others_compile() -> bool:
    return any(thread is not threading.current_thread() for thread in _compilers)


def _module_for(devices: Sequence[Any]) -> GpuExtension | None:
    platform = backends.platform_of(devices[0].client) if devices and devices[0].client else ""
    is_in_use = platform in backends.loaded() and PLATFORMS[platform].has_communicators
    return backends.load_gpu(platform) if is_in_use else None


compiler_compat.around_slow_launches(_launching)
