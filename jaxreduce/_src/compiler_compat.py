"""The hooks in JAX's compiler and its caches. These are private too; see compat.py."""

import functools
from collections.abc import Callable
from typing import Any

from jaxreduce._src import compat


def around_compiling(hook: Callable[..., Any]) -> None:
    """`hook` gets a module, its devices, its options, and a function that compiles a module."""
    with compat.deferring_errors():
        from jax._src import compiler

        compile: Any = compiler.compile_or_get_cached

        @functools.wraps(compile)
        def hooked(backend: Any, module: Any, devices: Any, options: Any, *args: Any) -> Any:
            def finish(module: Any) -> Any:
                return compile(backend, module, devices, options, *args)

            return hook(module, list(devices.flat), options, finish)

        vars(compiler).update(compile_or_get_cached=hooked)


def around_persistent_cache(on_read: Callable[..., Any], on_write: Callable[..., None]) -> None:
    """Each hook gets the key, the cache of bytes, and a function that goes on with some key.

    `on_read` returns what that function does, or None for a miss.
    """
    with compat.deferring_errors():
        from jax._src import compilation_cache as cache

        read, write, open_cache = (
            cache.get_executable_and_time,
            cache.put_executable_and_time,
            cache._get_cache,
        )

        @functools.wraps(read)
        def hooked_read(key: str, options: Any, backend: Any, *args: Any) -> Any:
            stored = open_cache(backend)
            found = stored and on_read(key, stored, lambda key: read(key, options, backend, *args))
            return found or (None, None)

        @functools.wraps(write)
        def hooked_write(key: str, name: str, executable: Any, backend: Any, *args: Any) -> None:
            if stored := open_cache(backend):
                on_write(key, stored, lambda key: write(key, name, executable, backend, *args))

        vars(cache).update(
            get_executable_and_time=hooked_read, put_executable_and_time=hooked_write
        )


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


def serialized_hlo(executable: Any) -> bytes:
    """The optimized program, as an HloModuleProto."""
    return executable.hlo_modules()[0].as_serialized_hlo_module_proto()
