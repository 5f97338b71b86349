"""`check` and `release`."""

import contextlib
import gc

import jax

from jaxreduce._src.runtime import backends, communicators


def check() -> None:
    """Raises a `RuntimeError` that names the rank at fault if any group has failed.

    A GPU kernel that gives up on a peer can only return NaN; the group's next run raises. Call
    this once the last results are ready, to hear of a failure without running again.
    """
    for module in backends.loaded().values():
        module.check()


def release() -> int:
    """Frees the workspaces that no compiled program needs, and returns their size in bytes.

    On GPUs it first empties JAX's caches, so jitted functions compile again
    when they are next called. A program that you hold, from `.compile()`, keeps its workspaces.
    A failed group that is freed starts afresh.

    Call it while no other thread runs or compiles, and in all processes or none.
    """
    for array in jax.live_arrays():
        with contextlib.suppress(RuntimeError, ValueError):  # the result of a failed call
            array.block_until_ready()
    modules = backends.loaded()
    if cpu := modules.get("cpu"):
        cpu.forget_failures()
    if not (cuda := modules.get("cuda")):
        return 0
    before = sum(size for _, _, size in cuda.groups())
    jax.clear_caches()
    gc.collect()
    communicators.release(cuda)
    return before - sum(size for _, _, size in cuda.groups())
