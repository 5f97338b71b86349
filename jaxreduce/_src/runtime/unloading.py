"""Keeps a program that its user has dropped, until no run is being launched.

Unloading a program takes the driver's lock, as loading one does. XLA holds a program while it runs,
so a thread of XLA's would unload `jax.jit(lambda: ...)()` in the middle of the next run's launches.
"""

import atexit
import contextlib
import sys
import time
from typing import Any

import jax

from jaxreduce._src.runtime.extension import GpuExtension

_FEW = 16  # dropped programs, which are not worth a wait for running ones
_SECONDS_FOR_RUNS = 2

_held: set[Any] = set()
atexit.register(_held.clear)  # they hold JAX's client, which it frees next


def hold(executable: Any) -> None:
    if executable.client.local_device_count() > 1:
        _held.add(executable)


def unload_dropped(module: GpuExtension, waits: bool = False) -> None:
    """They stay if a program still runs, because that may be one of them."""
    if not (dropped := _dropped()):
        return
    if wait_until_idle(_SECONDS_FOR_RUNS if waits or len(dropped) > _FEW else 0):
        with contextlib.ExitStack() as block:
            block.callback(module.end_loading, module.begin_loading([]))
            _held.difference_update(dropped)
            dropped.clear()


def wait_until_idle(seconds: float) -> bool:
    """A running program may wait for what the host does only later, so this can give up."""
    deadline = time.monotonic() + seconds
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError):  # it has been donated meanwhile
            while not (array.is_deleted() or array.is_ready()):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.005)
    return True


def _dropped() -> list[Any]:
    """An executable takes no weak reference. Three are the set's, the list's and the call's."""
    executables = [*_held]
    counts = [*map(sys.getrefcount, executables)]
    return [x for x, count in zip(executables, counts, strict=True) if count == 3]
