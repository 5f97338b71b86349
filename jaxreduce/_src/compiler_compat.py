"""The hooks in JAX's lowering, its compiler and its caches. These are private too; see compat.py.

None is in place before `install_hooks`, so a change in JAX can't reach a program that only imports
jaxreduce.
"""

import functools
import gc
import inspect
import os
import shlex
import threading
import traceback
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from types import FrameType
from typing import Any, ParamSpec

from jaxreduce._src import compat

P = ParamSpec("P")

_pending: list[Callable[[], None]] = []
_installing = threading.Lock()


def install_hooks() -> None:
    """For `enable` and `swap_psum`, and for each operation of ours that is traced."""
    with _installing:
        while _pending:
            with compat.deferring_errors():
                _pending.pop(0)()


def has_hooks() -> bool:
    return not _pending


def _on_first_use(install: Callable[P, None]) -> Callable[P, None]:
    @functools.wraps(install)
    def postpone(*args: P.args, **kwargs: P.kwargs) -> None:
        _pending.append(functools.partial(install, *args, **kwargs))

    return postpone


def _wrap(owner: Any, name: str, hook: Callable[..., Any], *parameters: str) -> None:
    """`hook` gets the values of `parameters`, after a function that goes on with any new ones.

    They go by name, because JAX adds and removes others. If one is gone, nothing is wrapped.
    """
    function = getattr(owner, name)
    # A cache of JAX's has no signature, but it holds the function.
    held = (x for x in gc.get_referents(function) if getattr(x, "__name__", None) == name)
    signature = inspect.signature(function if inspect.isfunction(function) else next(held))
    if missing := set(parameters) - set(signature.parameters):
        raise AttributeError(f"{name} has no parameter {min(missing)}")

    @functools.wraps(function)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        call.apply_defaults()

        def go_on(**changes: Any) -> Any:
            """It may be kept and called again, in any thread. It forgets the replaced values."""
            nonlocal call
            call = own = inspect.BoundArguments(signature, OrderedDict(call.arguments | changes))
            return function(*own.args, **own.kwargs)

        return hook(go_on, *(call.arguments[parameter] for parameter in parameters))

    setattr(owner, name, hooked)


@_on_first_use
def lower_for_each_device_list(applies: Callable[[Any], bool]) -> None:
    """If a program's jaxpr `applies`, a permuted mesh no longer reuses another mesh's lowering.

    JAX has a list of primitives for this, but refuses a program with one of them and two meshes.
    """
    from jax._src.interpreters import pxla

    latest = threading.local()

    def remember(go_on: Any) -> Any:  # JAX calls this just before it lowers
        latest.devices = go_on()
        return latest.devices

    def lower(go_on: Any, jaxpr: Any, count: int, known: Any) -> Any:
        if getattr(latest, "devices", None) is None or not applies(jaxpr):
            return go_on()
        devices = tuple(latest.devices)
        if count != len(devices) or known not in (None, devices):
            raise compat.IncompatibleJaxError("a program's devices are no longer listed first")
        return go_on(device_assignment=devices)

    _wrap(pxla, "_create_device_list", remember)
    _wrap(
        pxla, "_cached_lowering_to_hlo", lower, "closed_jaxpr", "num_devices", "device_assignment"
    )


@_on_first_use
def around_lowering(hook: Callable[[Any, Callable[[Any], Any]], Any]) -> None:
    """`hook` gets a program's jaxpr and a function that lowers it or an edit of it."""
    from jax._src.interpreters import mlir

    def lower(go_on: Any, jaxpr: Any) -> Any:
        return hook(jaxpr, lambda edited: go_on(jaxpr=edited))

    _wrap(mlir, "lower_jaxpr_to_module", lower, "jaxpr")


def present_options() -> Callable[[], AbstractContextManager[object]]:
    """Returns what gives any thread the values that JAX's options now have in this one."""
    from jax._src import config

    values = [(x, x.value) for x in vars(config).values() if isinstance(x, config.State)]

    @contextmanager
    def restored() -> Iterator[None]:
        with ExitStack() as stack:
            for option, value in values:
                if option.value != value:
                    stack.enter_context(option(value))
            yield

    return restored


@_on_first_use
def around_compiling(hook: Callable[..., Any]) -> None:
    """`hook` gets a module, its devices, its options, and a function that compiles a module.

    A module from another lowering needs that one's `callbacks`, because it names them by position.
    """
    from jax._src import compiler

    def compile(go_on: Any, module: Any, devices: Any, options: Any, callbacks: Any) -> Any:
        def compile_edited(edited: Any, callbacks: Any = callbacks) -> Any:
            return go_on(computation=edited, host_callbacks=callbacks)

        return hook(module, list(devices), options, compile_edited)

    parameters = "computation", "executable_devices", "compile_options", "host_callbacks"
    _wrap(compiler, "compile_or_get_cached", compile, *parameters)


@_on_first_use
def around_persistent_cache(on_read: Callable[..., Any], on_write: Callable[..., None]) -> None:
    """Each hook gets the key, the cache of bytes, and a function that goes on with some key.

    `on_read` returns what that function does, or None for a miss.
    """
    from jax._src import compilation_cache as cache

    open_cache = cache._get_cache

    def read(go_on: Any, key: str, backend: Any) -> Any:
        stored = open_cache(backend)
        return (stored and on_read(key, stored, lambda k: go_on(cache_key=k))) or (None, None)

    def write(go_on: Any, key: str, backend: Any) -> None:
        if stored := open_cache(backend):
            on_write(key, stored, lambda k: go_on(cache_key=k))

    _wrap(cache, "get_executable_and_time", read, "cache_key", "backend")
    _wrap(cache, "put_executable_and_time", write, "cache_key", "backend")


@_on_first_use
def around_serializing(hook: Callable[[Any, bytes], Any]) -> None:
    """`hook` gets an executable and its bytes, and returns what is pickled in their place."""
    from jax.experimental import serialize_executable

    def identify(go_on: Any, value: Any) -> Any:
        found = go_on()
        return ("exec", hook(value, found[1])) if found and found[0] == "exec" else found

    _wrap(serialize_executable._JaxPjrtPickler, "persistent_id", identify, "obj")


@_on_first_use
def recompile_when_changed(state: Callable[[], AbstractContextManager[object]]) -> None:
    """A lowered program is compiled within `state()`, and keeps its executable while that stays."""
    from jax._src.interpreters import pxla

    def compile(go_on: Any, lowering: Any) -> Any:
        with state() as now:
            if getattr(lowering, "_jaxreduce_state", None) is not now:
                lowering._executable, lowering._jaxreduce_state = None, now
            return go_on()

    _wrap(pxla.MeshComputation, "compile", compile, "self")


@_on_first_use
def around_slow_launches(context: Callable[[Any, bool], AbstractContextManager[object]]) -> None:
    """A run that misses JAX's fast path is launched within `context(executable, is_first)`."""
    from jax._src.interpreters import pxla

    started = weakref.WeakSet[Any]()

    def launch(go_on: Any, program: Any) -> Any:
        with context(program.xla_executable, program not in started):
            started.add(program)
            return go_on()

    _fast_path_key()
    _wrap(pxla.ExecuteReplicated, "__call__", launch, "self")


def bypass_fast_path(bypasses: bool) -> None:
    """Makes each jitted function's next call miss it, in all threads. That traces nothing."""
    _fast_path_key().set_global(object() if bypasses else None)


@functools.cache
def _fast_path_key() -> Any:
    from jax._src import config

    return config.config_ext.Config("jaxreduce_fast_path", None, include_in_jit_key=True)


def pending_calls(top: FrameType | None) -> Iterator[FrameType]:
    """A thread's calls of jitted functions that have missed the fast path, from the innermost."""
    frames = (frame for frame, _ in traceback.walk_stack(top)) if top else ()
    return (frame for frame in frames if frame.f_code.co_name.endswith("cache_miss"))


@contextmanager
def restoring_flags(options: Any) -> Iterator[None]:
    """Undoes what the functions around this one do to a compilation's options."""
    debug = options.executable_build_options.debug_options
    before = options.env_option_overrides, debug.xla_disable_hlo_passes
    try:
        yield
    finally:
        options.env_option_overrides, debug.xla_disable_hlo_passes = before


def disable_xla_pass(options: Any, name: str) -> None:
    debug = options.executable_build_options.debug_options
    debug.xla_disable_hlo_passes = ",".join(filter(None, [debug.xla_disable_hlo_passes, name]))


def xla_flags(options: Any = None) -> dict[str, str]:
    """The values of this process's flags, and of one compilation's.

    XLA_FLAGS holds the former, or else the name of a file that does.
    """
    text = os.environ.get("XLA_FLAGS", "").strip()
    words = shlex.split(text if not text or text.startswith("-") else Path(text).read_text())
    pairs = (word.removeprefix("--").partition("=") for word in words)
    own = {name: str(value) for name, value in options.env_option_overrides} if options else {}
    return {name: value if has_value else "true" for name, has_value, value in pairs} | own


def set_xla_flag(options: Any, name: str, value: int | str) -> None:
    """For one compilation."""
    options.env_option_overrides = [*options.env_option_overrides, (name, value)]


def default_xla_flag(options: Any, name: str, value: int | str) -> None:
    """The same, unless the user has set it."""
    if name not in xla_flags(options):
        set_xla_flag(options, name, value)


def serialized_hlo(executable: Any) -> bytes:
    """The optimized program, as an HloModuleProto."""
    return executable.hlo_modules()[0].as_serialized_hlo_module_proto()
