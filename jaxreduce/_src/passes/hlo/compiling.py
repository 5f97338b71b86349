"""Runs the pass inside JAX's compilations.

XLA calls a registered pass for every program, on a thread of its choice, and tells it nothing but
the program. So a program that is ours to edit carries a token, which leads to its `Compilation`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.extend
from jax.extend.mlir import ir

from jaxreduce._src import compiler_compat
from jaxreduce._src.core import programs
from jaxreduce._src.core.digests import digest
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes import ragged_gradients
from jaxreduce._src.passes.hlo import flags, serialized, settings
from jaxreduce._src.passes.hlo.compilation import Compilation
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import padding
from jaxreduce._src.passes.hlo.late.deciding import Decider
from jaxreduce._src.passes.hlo.measuring.session import Session
from jaxreduce._src.passes.hlo.ragged_dots import replacing as ragged_dots
from jaxreduce._src.planning.plans import Fallback, Launch
from jaxreduce._src.runtime import backends, discovery, loading
from jaxreduce._src.version import __version__

_TOKEN = "jaxreduce_compilation"  # a frontend attribute of the module
# A GPU's streams share 32 queues, so a kernel could be queued behind a peer's that waits for it.
_MOST_OVERLAPPING_ON_A_GPU = 4

observers: list[Callable[[Any], None]] = []  # each gets the executables that are made under enable

_by_token: dict[str, Compilation] = {}
_ongoing = contextvars.ContextVar[Compilation | None]("compilation", default=None)


def why_no_hook(platform: str) -> str | None:
    """Why this JAX cannot run a pass for the platform."""
    needed = (0, 10, 2) if platform == "cpu" else (0, 11, 0)
    xla = getattr(jax.extend, "xla", None)
    if hasattr(xla, "register_hlo_module_transformation") and jax.__version_info__ >= needed:
        return None
    return (
        f"jaxreduce.enable needs jax {'.'.join(map(str, needed))} or later for {platform.upper()} "
        f"programs, and jax {jax.__version__} has no hook for it. Upgrade jax, or use swap_psum."
    )


def was_enabled(module: Module) -> bool:
    """Whether it was compiled under `enable`."""
    return module.proto.frontend_attributes.map.get(_TOKEN, "").startswith("enabled")


def _compile(module: ir.Module, devices: Sequence[Any], options: Any, compile: Any) -> Any:
    with settings.of_this_compilation() as chosen, loading.compiling(devices):
        client, has_calls = devices[0].client, module in programs.modules
        chosen = chosen if len(devices) > 1 or ragged_dots.are_in(module) else None
        if has_calls and client.platform == "cpu":
            flags.recompute_late(options)
        if chosen and backends.platform_of(client) in PLATFORMS:
            return _compile_enabled(module, devices, options, compile, chosen)
        if chosen and len(devices) > 1:
            kind = devices[0].device_kind
            warn_once(f"jaxreduce.enable has no kernels for these devices: {kind}.")
        return _compile_with_guards(module, devices, options, compile, has_calls)


def _compile_with_guards(
    module: ir.Module, devices: Sequence[Any], options: Any, compile: Any, has_calls: bool
) -> Any:
    """For a program whose collectives are not to be replaced."""
    if has_calls and _is_cuda(client := devices[0].client):
        if not why_no_hook(client.platform):
            return _attempt(module, devices, options, compile, None)
        _guard_without_pass(devices, options)
    return compile(module)


def _is_cuda(client: Any) -> bool:
    return client.platform == "gpu" and backends.platform_of(client) == "cuda"


def _guard_without_pass(devices: Sequence[Any], options: Any) -> None:
    """The ranks of a process can then be kept from deadlock only by meeting at every launch."""
    if sum(device.process_index == jax.process_index() for device in devices) > 1:
        flags.use_no_graphs(options)
        with contextlib.suppress(backends.UnavailableError):  # the calls are then XLA's
            backends.load_gpu("cuda").keep_cold()


def _compile_enabled(
    module: ir.Module, devices: Sequence[Any], options: Any, compile: Any, chosen: settings.Settings
) -> Any:
    has_calls, is_parallel = module in programs.modules, len(devices) > 1
    if is_parallel and (reason := why_no_hook(devices[0].client.platform)):
        raise RuntimeError(reason)
    session = None
    if chosen.tune and not discovery.has_mock_hosts():
        session = Session(devices, options.env_option_overrides, _signature(module))
    if replaced := ragged_dots.replace(module, devices, chosen.options, session):
        module = replaced.lowered.module
        compile = functools.partial(compile, callbacks=replaced.lowered.host_callbacks)
    module = ragged_gradients.corrected(module) if is_parallel else module
    module = _with_attributes(module, replaced.attributes) if replaced else module
    if is_parallel:
        executable = _compile_with_pass(module, devices, options, compile, chosen, session)
    else:
        executable = _compile_with_guards(module, devices, options, compile, has_calls)
    for observe in () if chosen.trial else observers:
        observe(executable)
    return executable


def _compile_with_pass(
    module: ir.Module,
    devices: Sequence[Any],
    options: Any,
    compile: Any,
    chosen: settings.Settings,
    session: Session | None,
) -> Any:
    is_lossy = codecs.coarsest(chosen.options.compressions.values())
    decider = Decider(
        chosen,
        devices,
        flags.obstacle(options),
        padding.find(module, options) if is_lossy else (),
        session,
    )

    def attempt(link: str | None) -> Any:
        with compiler_compat.restoring_flags(options):
            if link and devices[0].platform == "gpu":
                flags.leave_sums_unpacked(options, link)
            return _attempt(module, devices, options, compile, decider)

    if chosen.trial:
        return attempt("nvlink")  # whose flags divide no sum
    executable = attempt(guess := decider.link_for_large_sums())
    if (link := decider.link_for_large_sums()) != guess:  # the pass has just measured them
        executable = attempt(link)
    return executable


def _attempt(
    module: ir.Module, devices: Sequence[Any], options: Any, compile: Any, decider: Decider | None
) -> Any:
    platform, chosen = devices[0].client.platform, decider.settings if decider else None
    is_gpu = platform == "gpu"
    sharers = discovery.most_on_one_gpu(devices) if is_gpu else 1
    if sharers > 1:
        flags.serialize_graphs(options)
    compilation = Compilation(
        decider,
        module,
        [device.id for device in devices],
        is_for_gpus=is_gpu,
        has_streams=is_gpu and not flags.obstacle(options),
        has_one_stream=flags.has_one_stream(options),
        can_overlap=is_gpu and sharers <= _MOST_OVERLAPPING_ON_A_GPU,
        shares_gpus=sharers > 1,
        fuses=is_gpu and bool(chosen and chosen.fuse),
    )
    for stage in compilation.edits():
        _register(stage, platform)
    with _registered(compilation, _identity(module, devices, chosen)) as token:
        executable = compile(_with_attributes(module, {_TOKEN: token}))
    if compilation.error:
        raise compilation.error
    if compilation.failure and decider and compilation.fuses:  # a fused call needs both stages
        warn_once(
            f"jaxreduce compiles a program again without fusing, because {compilation.failure}."
        )
        unfused = dataclasses.replace(decider.settings, fuse=False)
        return _attempt(
            module, devices, options, compile, dataclasses.replace(decider, settings=unfused)
        )
    if compilation.failure:
        _report_failure(compilation.failure, chosen)
    return executable


def _report_failure(failure: str, chosen: settings.Settings | None) -> None:
    if not chosen:
        warn_once(f"{failure}, so its calls neither overlap other work nor have all their guards.")
    elif chosen.options.requirements.must_be_native:
        Launch(Fallback(failure), chosen.options).accept()
    else:
        without = f", without {given}" if (given := chosen.options.given()) else ""
        warn_once(f"jaxreduce leaves a program's collectives to XLA{without}, because {failure}.")


def _signature(module: ir.Module) -> str:
    """It tells most programs apart, and is the same in all processes and runs."""
    main = ir.SymbolTable(module.operation)["main"]
    return digest(
        str(module.operation.attributes["sym_name"]), str(main.attributes["function_type"])
    )


def _identity(module: ir.Module, devices: Sequence[Any], chosen: settings.Settings | None) -> str:
    """Through the token, this is part of the persistent cache's key. All processes agree on it."""
    ids = [device.id for device in devices]
    facts: list[object] = [__version__, _signature(module), ids, chosen and chosen.fuse]
    if chosen and callable(chosen.where):  # it sees source lines, which JAX's key leaves out
        facts += [chosen.options.given(), module.operation.get_asm(enable_debug_info=True)]
    elif chosen:
        facts += [chosen.options.given(), repr(chosen.where)]
        if chosen.options.compressions:  # nor does that key tell our fallbacks from calls of `lax`
            text = str(module.operation.get_asm(enable_debug_info=True))
            facts += [text.count(programs.OWN_SCOPE)]
    return f"{'enabled' if chosen else 'api'}.{digest(facts)}"


@contextlib.contextmanager
def _registered(compilation: Compilation, identity: str) -> Iterator[str]:
    tokens = (f"{identity}.{number}" for number in itertools.count())
    token = next(t for t in tokens if _by_token.setdefault(t, compilation) is compilation)
    outer = _ongoing.set(compilation)
    try:
        yield token
    finally:
        _ongoing.reset(outer)
        del _by_token[token]


def _with_attributes(module: ir.Module, added: Mapping[str, str]) -> ir.Module:
    """A copy, because JAX keeps the module and may compile it again."""
    with module.context, module.operation.location:
        copy, attributes = ir.Module.create(), module.operation.attributes
        for operation in module.body:
            operation.operation.clone(ir.InsertionPoint(copy.body))
        for name in attributes:
            copy.operation.attributes[name] = attributes[name]
        name = "mhlo.frontend_attributes"
        present: Any = attributes[name] if name in attributes else ()  # noqa: SIM401, it has no get
        others = {x.name: x.attr for x in present}
        copy.operation.attributes[name] = ir.DictAttr.get(
            others | {key: ir.StringAttr.get(value) for key, value in added.items()}
        )
        return copy


def register(name: str, stage: str, platform: str, edit: Callable[[bytes], bytes | None]) -> None:
    """XLA then gives it every program of that platform, as a serialized HloModuleProto."""
    jax.extend.xla.register_hlo_module_transformation(
        edit,
        name=name,
        stage=jax.extend.xla.PipelineStage[stage],
        platforms="cuda" if platform == "gpu" else platform,
    )


@functools.cache
def _register(stage: str, platform: str) -> None:
    register(f"jaxreduce_{stage.lower()}", stage, platform, functools.partial(_transform, stage))


def _transform(stage: str, program: bytes) -> bytes | None:
    if _TOKEN.encode() not in program:
        return None
    module = Module(program)
    compilation = _by_token.get(module.proto.frontend_attributes.map.get(_TOKEN, ""))
    return compilation.transform(stage, module) if compilation else None


def _read(key: str, notes: Any, read: Callable[[str], Any]) -> Any:
    if not (compilation := _ongoing.get()):
        return read(key)
    if (note := notes.get(key)) is None:
        return None
    try:
        compilation.replay(note)
    except ValueError:  # the compilation will raise it again
        return None
    executable, seconds = read(f"{key}-{compilation.key_suffix()}")
    if executable is None:
        compilation.forget()
    else:
        compilation.failure = None
    return executable, seconds


def _write(key: str, notes: Any, write: Callable[[str], None]) -> None:
    if not (compilation := _ongoing.get()):
        write(key)
    elif not compilation.failure:
        write(f"{key}-{compilation.key_suffix()}")
        notes.put(key, compilation.note())


# As the outermost hook, it lowers again through those of programs.py and ragged_gradients.py.
compiler_compat.around_lowering(ragged_dots.lower_and_remember)
compiler_compat.around_compiling(_compile)
compiler_compat.around_persistent_cache(_read, _write)
compiler_compat.around_serializing(serialized.with_its_needs)
compiler_compat.recompile_when_changed(settings.of_this_compilation)
