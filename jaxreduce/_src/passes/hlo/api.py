"""`enable` and `disable`."""

import functools
import importlib.metadata
from contextlib import AbstractContextManager

import jax

from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core.options import Algorithm, Compression, Implementation, Options, require
from jaxreduce._src.passes.hlo import compiling, settings
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.passes.where import Where, validated
from jaxreduce._src.runtime import measurements


def enable(
    *,
    where: Where = None,
    fuse: bool = True,
    tune: bool = True,
    compression: Compression | None = None,
    forward_compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> AbstractContextManager[object]:
    """Gives jaxreduce's kernels to every program that is compiled from now on.

    They replace the reductions, gathers and exchanges in the compiled program, whether XLA
    inserted them or the program called `lax`. They also replace `lax.ragged_dot` and its gradients,
    on one device or in a `shard_map`. A call stays XLA's if the kernels can't run it, or would be
    slower. `explain` gives the reason. Functions that were jitted before are compiled again at
    their next call.

    The settings hold for all threads, and replace earlier ones. `with jr.enable():` restores the
    earlier ones at the end of the block. With several processes, call it in each. It does not start
    JAX's devices, so it can come before `jax.distributed.initialize`.

    Args:
      where: which transfers `compression` applies to, as in `swap_psum`.
      fuse: on GPUs, runs a collective beside the matmul that it feeds or follows, if nothing else
        would hide it. A small sum runs with its norm and its matmuls. It also merges repeated
        gathers, and the slices and casts next to a gather or a scatter. With `False`, collectives
        are only replaced one for one.
      tune: on GPUs, times the kernels and XLA for each kind of call when a program first has it,
        checks their results, and takes the fastest. The times are kept for later runs. With
        `False`, only the tuning file and the defaults decide.
      compression: as in `psum`. It is skipped for calls that are too small to gain from it.
      forward_compression: the codec of the gathers, in place of `compression`. It applies to all of
        them, unless `where` is a function.
      deterministic: also takes the sums for which XLA is likely to be faster, and warns if a sum
        of floats has to stay XLA's.
      algorithm: as in `psum`. A large launch for several arrays is never one-shot.
      implementation: "native" also takes the collectives for which XLA is likely to be faster, and
        makes it an error if a gather or a sum of floats has to stay XLA's. "xla" takes none.

    Raises:
      RuntimeError: if the installed jax can't run a pass. GPUs need jax 0.11 or later. Also
        inside a jitted function, because the settings hold for whole programs.
    """
    options = Options(
        compression=compression,
        forward_compression=forward_compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    return _change_to(checked_settings(options, where, fuse, tune))


def disable() -> AbstractContextManager[object]:
    """Ends `enable`. In a `with` statement, it does so until the end of the block."""
    return _change_to(None)


def checked_settings(options: Options, where: Where, fuse: bool, tune: bool) -> Settings:
    require("fuse", fuse, (False, True))
    require("tune", tune, (False, True))
    measurements.are_wanted()  # which raises if the variable is wrong
    compiler_compat.install_hooks()
    compat.raise_deferred_error()
    if reason := compiling.why_no_hook("gpu" if _may_use_gpus() else "cpu"):
        raise RuntimeError(reason)
    if options.requirements.must_be_xla and options != Options(implementation="xla"):
        raise ValueError(
            f"jaxreduce: {options.given()} can't be followed in a compiled program, because XLA's "
            "collectives take no options. Remove implementation='xla', or use swap_psum."
        )
    codec = options.compression or options.forward_compression
    return Settings.of(options, validated(where, codec), fuse, tune)


def _may_use_gpus() -> bool:
    """As far as that can be told before JAX has started its devices."""
    return jax.config.values["jax_platforms"] != "cpu" and _has_cuda_plugin()


@functools.cache
def _has_cuda_plugin() -> bool:
    return any("cuda" in x for x in importlib.metadata.entry_points(group="jax_plugins").names)


def _change_to(new: Settings | None) -> AbstractContextManager[object]:
    if new is not settings.current.value and compat.staging_trace():
        raise RuntimeError(
            "jaxreduce.enable and disable hold for whole programs, so they can't be used inside a "
            "jitted function. Put them around its call. To choose for one sum, use jr.psum, or "
            "enable's where=."
        )
    return settings.Block(new)
