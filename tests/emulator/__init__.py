"""Makes jaxreduce take CPU devices for CUDA ones, and run their calls on the emulator."""

import dataclasses
import functools
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import jax
from jax._src import compiler

from jaxreduce._src import backends, choice
from jaxreduce._src.groups import Groups

from . import ordering


def install(build):
    """`build` is the folder with the emulated `_cuda`. Call before JAX starts its devices."""
    # A handler blocks until its peers have run theirs, so XLA needs threads to spare.
    os.environ.setdefault("PJRT_NPROC", "32")
    os.environ.setdefault("JAXREDUCE_WORKSPACE_BYTES", str(2**21))
    _import_as("jaxreduce._src._cuda", next(Path(build).glob("_cuda.*.so")))

    @_around(backends, "load")
    def load_cuda_for_the_cpu(load, platform):
        with _on_cpu("register_ffi_type"), _on_cpu("register_ffi_target"):
            return load("cuda")

    @_around(choice, "choose")
    def choose_for_cuda(choose, ctx, *args, **kwargs):
        if tuple(ctx.platforms or ctx.module_context.platforms) == ("cpu",):
            ctx = dataclasses.replace(ctx, platforms=("cuda",))
        return choose(ctx, *args, **kwargs)

    @_around(Groups, "devices")
    def devices_as_gpus(devices, *args):
        return [[_Gpu(device) for device in group] for group in devices(*args)]

    @_around(compiler, "compile_or_get_cached")
    def compile_in_order(compile, backend, module, *args, **kwargs):
        return compile(backend, ordering.one_call_at_a_time(module), *args, **kwargs)


@dataclasses.dataclass(frozen=True)
class _Gpu:
    cpu: jax.Device
    platform = "gpu"

    def __getattr__(self, name):
        return getattr(self.cpu, name)


def _import_as(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


def _around(owner, name):
    """Replaces a function by the decorated one, which gets the original as its first argument."""

    def replace(wrapper):
        original = getattr(owner, name)
        replacement = functools.wraps(original)(lambda *a, **k: wrapper(original, *a, **k))
        setattr(owner, name, replacement)

    return replace


def _on_cpu(name):
    register = getattr(jax.ffi, name)
    return mock.patch.object(
        jax.ffi, name, lambda key, value, *_, **__: register(key, value, "cpu")
    )
