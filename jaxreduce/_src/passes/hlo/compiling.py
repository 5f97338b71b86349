"""Runs the pass inside JAX's compilations.

XLA calls a registered pass for every program, on a thread of its choice, and tells it nothing but
the program. So a program that is ours to edit carries a token, which leads to its `Compilation`.
"""

import contextlib
import contextvars
import dataclasses
import functools
import hashlib
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.extend
from jax.extend.mlir import ir

from jaxreduce._src import compiler_compat
from jaxreduce._src.core import programs
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.lowering.selection import Native
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes import ragged_gradients
from jaxreduce._src.passes.hlo import overlapping, padding, settings, streams
from jaxreduce._src.passes.hlo.module import Module
from jaxreduce._src.passes.hlo.planning import Decision, Operand, Planner, Request
from jaxreduce._src.passes.hlo.rewriting import Rewriter
from jaxreduce._src.runtime import backends, discovery, peer_info
from jaxreduce._src.version import __version__

_TOKEN = "jaxreduce_compilation"  # a frontend attribute of the module
# It copies the operands of a combined all-reduce into one buffer, and the results out again.
_PACKING_PASS = "all-reduce-contiguous"
# A combined sum starts only with its last gradient. A slow link should not idle until then.
_COMBINING_ON_HOST = "xla_gpu_all_reduce_combine_threshold_bytes", 4 << 20
# On CPUs, jax 0.10 drops the barrier of a `checkpoint`, and its scheduler starts all that it can.
# A recomputed collective of lax's is merged with its original, but ours would be held beside it.
_LATE_RECOMPUTATION = "xla_cpu_scheduler_type", 1  # the one that saves memory
_SEVERAL_STREAMS = "xla_gpu_experimental_enable_collective_multi_streaming"
# A GPU's streams share 32 queues, so a kernel could be queued behind a peer's that waits for it.
_MOST_OVERLAPPING_ON_A_GPU = 4

observers: list[Callable[[Any], None]] = []  # each gets the executables that are made under enable


@dataclasses.dataclass(eq=False)
class Compilation:
    planner: Planner | None  # None if jaxreduce is not enabled, and only its own calls are moved
    has_streams: bool
    has_one_stream: bool  # for all collectives
    can_overlap: bool
    requests: list[Request] = dataclasses.field(default_factory=list)
    decisions: list[Decision] = dataclasses.field(default_factory=list)
    error: Exception | None = None  # XLA would turn it into one of its own

    def rewrite(self, module: Module) -> None:
        if self.planner:
            self.requests, self.decisions = [], []
            needs_roles = bool(self.planner.settings.options.compression)
            Rewriter(module, len(self.planner.devices), needs_roles=needs_roles).run(self._decide)
        if self.has_streams:
            if self.can_overlap:
                overlapping.overlap_api_calls(module)
            streams.arrange(
                module, can_overlap=self.can_overlap, has_one_stream=self.has_one_stream
            )

    def note(self) -> bytes:
        """What the persistent cache stores under JAX's own key."""
        return json.dumps(self.requests).encode()

    def replay(self, note: bytes) -> None:
        """Decides again for a stored program, which also sets up its communicators."""
        self.requests, self.decisions = [], []
        for operation, groups, operands, obstacle in json.loads(note):
            self._decide(Request(operation, groups, [Operand(*x) for x in operands], obstacle))

    def key_suffix(self) -> str:
        """Tells apart the executables that one program has under different decisions."""
        return _digest(self.decisions)

    def _decide(self, request: Request) -> Decision:
        assert self.planner
        self.requests.append(request)
        self.decisions.append(self.planner.decide(request))
        return self.decisions[-1]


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
    chosen, client = settings.current.value, devices[0].client
    if module in programs.modules and client.platform == "cpu" and jax.__version_info__ < (0, 11):
        compiler_compat.default_xla_flag(options, *_LATE_RECOMPUTATION)
    if len(devices) == 1 or not (chosen or _has_calls_to_move(module, client, options)):
        return compile(module)
    if backends.platform_of(client) not in PLATFORMS:
        warn_once(f"jaxreduce.enable has no kernels for these devices: {devices[0].device_kind}.")
        return compile(module)
    if reason := why_no_hook(client.platform):
        raise RuntimeError(reason)
    _register(client.platform)
    module = ragged_gradients.corrected(module) if chosen else module

    obstacle, is_gpu = _obstacle(options), client.platform == "gpu"
    is_lossy = chosen and codecs.lossy(chosen.options.compression)
    paddings = padding.find(module, options) if is_lossy else ()
    planner = chosen and Planner(chosen, devices, obstacle, paddings)
    if planner and is_gpu and isinstance(selected := planner.for_large_sums, Native):
        compiler_compat.disable_xla_pass(options, _PACKING_PASS)
        if selected.transport == "host":
            compiler_compat.default_xla_flag(options, *_COMBINING_ON_HOST)
    compilation = Compilation(
        planner,
        has_streams=is_gpu and not obstacle,
        has_one_stream=_SEVERAL_STREAMS not in compiler_compat.flags_of(options),
        can_overlap=is_gpu and discovery.most_on_one_gpu(devices) <= _MOST_OVERLAPPING_ON_A_GPU,
    )
    with _registered(compilation, _identity(module, devices, chosen)) as token:
        executable = compile(_with_token(module, token))
    if compilation.error:
        raise compilation.error
    for observe in observers if chosen else ():
        observe(executable)
    return executable


def _has_calls_to_move(module: ir.Module, client: Any, options: Any) -> bool:
    is_cuda = client.platform == "gpu" and backends.platform_of(client) == "cuda"
    return is_cuda and module in programs.modules and not (why_no_hook("gpu") or _obstacle(options))


def _obstacle(options: Any) -> str | None:
    if peer_info.CONCURRENT in compiler_compat.flags_of(options):
        return f"XLA would run several calls at once under {peer_info.CONCURRENT}"
    if jax.config.values["jax_share_binary_between_hosts"] and jax.process_count() > 1:
        return "only one process compiles under jax_share_binary_between_hosts"
    if options.num_replicas > 1:
        return "the program has replicas instead of partitions"
    return None


def _identity(module: ir.Module, devices: Sequence[Any], chosen: settings.Settings | None) -> str:
    """Through the token, this is part of the persistent cache's key. All processes agree on it."""
    name = str(module.operation.attributes["sym_name"])
    facts: list[object] = [__version__, name, [d.id for d in devices]]
    if chosen and callable(chosen.where):  # it sees source lines, which JAX's key leaves out
        facts += [chosen.options.given(), module.operation.get_asm(enable_debug_info=True)]
    elif chosen:
        facts += [chosen.options.given(), repr(chosen.where)]
    return f"{'enabled' if chosen else 'api'}.{_digest(facts)}"


def _digest(facts: Any) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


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


def _with_token(module: ir.Module, token: str) -> ir.Module:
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
            others | {_TOKEN: ir.StringAttr.get(token)}
        )
        return copy


@functools.cache
def _register(platform: str) -> None:
    """This late, XLA has combined, laid out and scheduled its collectives, and we keep all that."""
    jax.extend.xla.register_hlo_module_transformation(
        _transform,
        name="jaxreduce",
        stage=jax.extend.xla.PipelineStage.POST_SCHEDULER,
        platforms="cuda" if platform == "gpu" else platform,
    )


def _transform(serialized: bytes) -> bytes | None:
    if _TOKEN.encode() not in serialized:
        return None
    module = Module(serialized)
    if not (compilation := _by_token.get(module.proto.frontend_attributes.map.get(_TOKEN, ""))):
        return None
    try:
        compilation.rewrite(module)
        return module.serialize()
    except Exception as error:
        compilation.error = error
        return None


def _read(key: str, notes: Any, read: Callable[[str], Any]) -> Any:
    if not (compilation := _ongoing.get()):
        return read(key)
    if (note := notes.get(key)) is None:
        return None
    try:
        compilation.replay(note)
    except ValueError:  # the compilation will raise it again
        return None
    return read(f"{key}-{compilation.key_suffix()}")


def _write(key: str, notes: Any, write: Callable[[str], None]) -> None:
    if not (compilation := _ongoing.get()):
        write(key)
    elif not compilation.error:
        write(f"{key}-{compilation.key_suffix()}")
        notes.put(key, compilation.note())


compiler_compat.around_compiling(_compile)
compiler_compat.around_persistent_cache(_read, _write)
compiler_compat.recompile_when_changed(lambda: settings.current.value)
