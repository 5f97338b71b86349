"""Makes jaxreduce take CPU devices for CUDA ones, and run their calls on the emulator."""

import dataclasses
import functools
import importlib.util
import os
import sys
from pathlib import Path

import jax
from jax._src import compiler

from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.lowering import wrong_indices
from jaxreduce._src.passes.hlo.compiling import Compilation
from jaxreduce._src.runtime import backends, nvml

from . import ordering


def install(build):
    """`build` is the folder with the emulated `_cuda`. Call before JAX starts its devices."""
    # A handler blocks until its peers have run theirs, so XLA needs threads to spare.
    os.environ.setdefault("PJRT_NPROC", "32")
    os.environ.setdefault("JAXREDUCE_WORKSPACE_BYTES", str(2**21))
    _import_as("jaxreduce._src._cuda", next(Path(build).glob("_cuda.*.so")))

    jax.ffi.register_ffi_type = _for_cpus(jax.ffi.register_ffi_type)
    jax.ffi.register_ffi_target = _for_cpus(jax.ffi.register_ffi_target)
    backends.platform_of = lambda _: "cuda"
    nvml.describe = _nvml_facts
    wrong_indices._can_assert = lambda _: False  # XLA has its assertion only on GPUs

    @_around(LoweringContext, "of")
    def lower_for_cuda(of, ctx):
        return dataclasses.replace(of(ctx), platforms=("cuda",))

    @_around(compiler, "compile_or_get_cached")
    def compile_in_order(compile, backend, module, *args, **kwargs):
        return compile(backend, ordering.one_call_at_a_time(module), *args, **kwargs)

    @_around(Compilation, "rewrite")
    def rewrite_in_order(rewrite, compilation, module):
        rewrite(compilation, module)
        ordering.chain_scheduled_calls(module)


def _nvml_facts(bus):
    has_nvlink = os.environ.get("EMULATOR_NVLINK", "1") == "1"
    others = {f"EEEE:{number:02X}:00.0": has_nvlink for number in range(12)}
    del others[bus]
    return nvml.Facts(f"GPU {bus}", "emulated", others, has_nvlink)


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


def _for_cpus(register):
    def register_for_cpus(name, value, platform="cpu", *args, **kwargs):
        return register(name, value, "cpu" if "jaxreduce" in name else platform, *args, **kwargs)

    return register_for_cpus
