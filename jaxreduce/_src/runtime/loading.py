"""Keeps one thread from loading code onto a GPU while another launches our calls.

cpp/gpu/collectives/launch_guard.h says why that could deadlock.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxreduce._src import compiler_compat
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.runtime import backends


@contextlib.contextmanager
def onto(devices: Sequence[Any], *, runs: bool = False) -> Iterator[None]:
    """Surrounds a program's compilation, or else its first run."""
    platform = backends.platform_of(devices[0].client) if devices and devices[0].client else None
    if platform not in backends.loaded() or not PLATFORMS[platform].has_communicators:
        yield
        return
    module = backends.load_gpu(platform)
    ticket = module.begin_loading([d.id for d in devices] if runs and len(devices) > 1 else [])
    try:
        yield
    finally:
        module.end_loading(ticket)


compiler_compat.around_first_runs(lambda devices: onto(devices, runs=True))
