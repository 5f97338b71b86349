"""Compiling for CPUs takes most of the tests' time. This keeps executables, and optimizes less.

An executable is kept only if it follows from its key. JAX's own cache does not promise that: its
key covers neither our pass nor source lines. Some tests also need to find that cache unused.
"""

import contextlib
import functools
import hashlib
import os
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
from jax._src import cache_key, compiler
from jax.extend.mlir import ir

from jaxreduce._src.passes.hlo import compiling

FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jaxreduce/executables")
# While XLA compiles a program with one of these, it calls the pass or a rule for partitioning.
_SIGNS_OF_OUR_CODE = compiling._TOKEN, "CustomSPMDPartitioning"
# XLA shows every program to this module, also those that the pass must leave alone.
_HOOK = Path(compiling.__file__).read_bytes()
_KEPT_SECONDS = 14 * 24 * 3600
_UNOPTIMIZED = "JAX_DISABLE_MOST_OPTIMIZATIONS"  # JAX reads it once, on import
_CHEAP_CODE = [("xla_backend_optimization_level", 0), ("xla_llvm_disable_expensive_passes", True)]
if jax.__version_info__ < (0, 11):
    _CHEAP_CODE.append(("xla_cpu_use_fusion_emitters", False))


def install():
    compile = compiler.backend_compile_and_load

    @functools.wraps(compile)
    def load_or_compile(backend, module, devices, options, callbacks):
        if backend.platform == "cpu" and os.environ.get(_UNOPTIMIZED) == "1":
            options.env_option_overrides = [*options.env_option_overrides, *_CHEAP_CODE]
        is_wanted = FOLDER and not jax.config.jax_compilation_cache_dir
        if not is_wanted or backend.platform != "cpu" or callbacks:
            return compile(backend, module, devices, options, callbacks)
        text = module.operation.get_asm(enable_debug_info=False)
        if any(sign in text for sign in _SIGNS_OF_OUR_CODE):
            return compile(backend, module, devices, options, callbacks)
        key = cache_key.get(module, np.array(list(devices)), options, backend)
        file = FOLDER / hashlib.sha256(_HOOK + key.encode()).hexdigest()
        with contextlib.suppress(FileNotFoundError):
            os.utime(file)
            return backend.deserialize_executable(file.read_bytes(), devices, options)
        without_source_lines = ir.Module.parse(text, module.context)
        executable = compile(backend, without_source_lines, devices, options, callbacks)
        _store(file, executable.serialize())
        return executable

    compiler.backend_compile_and_load = load_or_compile


def optimize(wanted):
    """From now on, here and in new processes. It can't undo a variable that the user has set."""
    if jax.default_backend() == "cpu" and not jax.config.read(_UNOPTIMIZED.lower()):
        os.environ[_UNOPTIMIZED] = "0" if wanted else "1"


def forget_unused():
    for file in FOLDER.glob("*"):
        with contextlib.suppress(FileNotFoundError):
            if file.stat().st_mtime < time.time() - _KEPT_SECONDS:
                file.unlink()


def _store(file, content):
    """Other processes see the whole file or none."""
    FOLDER.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=FOLDER, delete=False) as unfinished:
        unfinished.write(content)
    os.replace(unfinished.name, file)
