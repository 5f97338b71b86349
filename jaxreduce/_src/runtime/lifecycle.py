"""`check` and `release`."""

import contextlib
import gc
import time

import jax

from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.runtime import backends, communicators, unloading
from jaxreduce._src.runtime.extension import GpuExtension


def check() -> None:
    """Raises a `RuntimeError` that names the rank at fault if any group has failed.

    A GPU kernel that gives up on a peer can only return NaN, and the group's next run raises. Call
    this after the last results are ready, to detect a failure without running again.
    """
    for module in backends.loaded().values():
        module.check()


def release() -> int:
    """Frees the workspaces that no compiled program needs, and returns their size in bytes.

    It first waits for running programs. On GPUs it also empties JAX's caches, so jitted functions
    compile again on their next call. A program from `.compile()` that you still hold keeps its
    workspaces and stays usable. A failed group can be used again once it has been freed.

    Call it while no other thread runs or compiles, and in all processes or none.
    """
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError, ValueError):  # the result of a failed call
            array.block_until_ready()
    freed = 0
    for platform, module in backends.loaded().items():
        module.forget_failures()
        if PLATFORMS[platform].has_communicators:
            jax.clear_caches()
            gc.collect()
            unloading.unload_dropped(gpu := backends.load_gpu(platform), waits=True)
            _let_failed_runs_end(gpu)
            freed += communicators.release(gpu)
    return freed


def _let_failed_runs_end(module: GpuExtension) -> None:
    """JAX raises one rank's error while the others still run, and leaves no array to wait for.

    The wait is brief, because the caller may hold a program, and other processes wait meanwhile.
    """
    try:
        module.check()
    except RuntimeError:
        deadline = time.monotonic() + min(2, module.timeout() / 2)
        while time.monotonic() < deadline and any(used for _, used, _ in module.communicators()):
            time.sleep(0.01)
            unloading.unload_dropped(module)
