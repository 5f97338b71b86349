"""Keeps one thread from loading code onto a GPU while another launches our calls.

cpp/gpu/collectives/launch_guard.h says why that could deadlock.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

from jaxreduce._src import compiler_compat
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.runtime import backends
from jaxreduce._src.runtime.extension import GpuExtension


@contextlib.contextmanager
def compiling(devices: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as block:
        if module := _module_for(devices):
            module.begin_compiling()
            block.callback(module.end_compiling)
        yield


@contextlib.contextmanager
def _first_run(devices: Sequence[Any]) -> Iterator[None]:
    with contextlib.ExitStack() as block:
        if module := _module_for(devices):
            ids = [device.id for device in devices] if len(devices) > 1 else []
            block.callback(module.end_loading, module.begin_loading(ids))
        yield


def _module_for(devices: Sequence[Any]) -> GpuExtension | None:
    platform = backends.platform_of(devices[0].client) if devices and devices[0].client else ""
    is_in_use = platform in backends.loaded() and PLATFORMS[platform].has_communicators
    return backends.load_gpu(platform) if is_in_use else None


compiler_compat.around_first_runs(_first_run)
