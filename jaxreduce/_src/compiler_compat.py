"""The hooks in JAX's compiler and its caches. These are private too; see compat.py."""

import functools
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from jaxreduce._src import compat


def _wrap(module: Any, name: str, hook: Callable[..., Any], *parameters: str) -> None:
    """`hook` gets a function that goes on with another first one of `parameters`, and their values.

    They go by name, because JAX adds and removes others. If one is gone, nothing is wrapped.
    """
    function = getattr(module, name)
    signature = inspect.signature(function)
    if missing := set(parameters) - set(signature.parameters):
        raise AttributeError(f"{name} has no parameter {min(missing)}")

    @functools.wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments

        def go_on(first: Any) -> Any:
            return function(**given | {parameters[0]: first})

        return hook(go_on, *(given[parameter] for parameter in parameters))

    setattr(module, name, hooked)


def around_compiling(hook: Callable[..., Any]) -> None:
    """`hook` gets a module, its devices, its options, and a function that compiles a module."""
    with compat.deferring_errors():
        from jax._src import compiler

        def compile(go_on: Any, module: Any, devices: Any, options: Any) -> Any:
            return hook(module, list(devices), options, go_on)

        parameters = "computation", "executable_devices", "compile_options"
        _wrap(compiler, "compile_or_get_cached", compile, *parameters)


def around_persistent_cache(on_read: Callable[..., Any], on_write: Callable[..., None]) -> None:
    """Each hook gets the key, the cache of bytes, and a function that goes on with some key.

    `on_read` returns what that function does, or None for a miss.
    """
    with compat.deferring_errors():
        from jax._src import compilation_cache as cache

        open_cache = cache._get_cache

        def read(go_on: Any, key: str, backend: Any) -> Any:
            stored = open_cache(backend)
            return (stored and on_read(key, stored, go_on)) or (None, None)

        def write(go_on: Any, key: str, backend: Any) -> None:
            if stored := open_cache(backend):
                on_write(key, stored, go_on)

        _wrap(cache, "get_executable_and_time", read, "cache_key", "backend")
        _wrap(cache, "put_executable_and_time", write, "cache_key", "backend")


def recompile_when_changed(state: Callable[[], object]) -> None:
    """A lowered program remembers its executable. It now does so only while `state()` stays."""
    with compat.deferring_errors():
        from jax._src.interpreters import pxla

        lowering: Any = pxla.MeshComputation
        compile = lowering.compile

        @functools.wraps(compile)
        def hooked(self: Any, *args: Any, **kwargs: Any) -> Any:
            if getattr(self, "_jaxreduce_state", None) is not state():
                self._executable, self._jaxreduce_state = None, state()
            return compile(self, *args, **kwargs)

        lowering.compile = hooked


def disable_xla_pass(options: Any, name: str) -> None:
    debug = options.executable_build_options.debug_options
    debug.xla_disable_hlo_passes = ",".join(filter(None, [debug.xla_disable_hlo_passes, name]))


def xla_flags() -> str:
    """The flags of this process. XLA_FLAGS holds them, or else the name of a file that does."""
    flags = os.environ.get("XLA_FLAGS", "").strip()
    return flags if not flags or flags.startswith("-") else Path(flags).read_text()


def flags_of(options: Any) -> str:
    """Those of this process, and of one compilation."""
    own = [f"--{name}={value}" for name, value in options.env_option_overrides]
    return " ".join([xla_flags(), *own])


def default_xla_flag(options: Any, name: str, value: int) -> None:
    """Sets it for one compilation, unless the user has."""
    if name not in flags_of(options):
        options.env_option_overrides = [*options.env_option_overrides, (name, value)]


def serialized_hlo(executable: Any) -> bytes:
    """The optimized program, as an HloModuleProto."""
    return executable.hlo_modules()[0].as_serialized_hlo_module_proto()
