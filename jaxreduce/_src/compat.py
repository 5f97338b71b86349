"""Everything that jaxreduce takes from JAX's private modules.

Each function imports what it needs when it is called, so a rename in JAX cannot break
`import jaxreduce`. tests/test_compat.py checks every function against the installed JAX.
"""

import contextlib
import functools
import inspect
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, ParamSpec, TypeVar

import jax
import numpy as np

P = ParamSpec("P")
T = TypeVar("T")

_PACKAGE = os.path.dirname(__file__) + os.sep

# These equation parameters hold derivative rules that JAX traces only when it needs them.
# A thunk returns a jaxpr. A function is called on arrays.
RULE_THUNKS = {
    "custom_jvp_call": "jvp_jaxpr_fun",
    "custom_vjp_call": "fwd_jaxpr_thunk",
    "remat_opt": "fun_jaxpr_thunk",
    "linear_call": "transpose_thunk",
}
RULE_FUNCTIONS = {"custom_vjp_call": "bwd", "custom_lin": "bwd"}

_import_errors: list[Exception] = []


class IncompatibleJaxError(RuntimeError):
    def __init__(self, cause: object) -> None:
        super().__init__(
            f"jaxreduce does not work with jax {jax.__version__}, whose internals have changed: "
            f"{cause}. Install a version of jax that jaxreduce's requirements allow."
        )


def _private(function: Callable[P, T]) -> Callable[P, T]:
    """Turns a missing name into an error that gives JAX's version."""

    @functools.wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return function(*args, **kwargs)
        except (AttributeError, ImportError) as error:
            raise IncompatibleJaxError(error) from error

    return checked


@contextlib.contextmanager
def deferring_errors() -> Iterator[None]:
    """For the rules and hooks that are put into JAX. `raise_deferred_error` reports."""
    try:
        yield
    except Exception as error:
        _import_errors.append(error)


def raise_deferred_error() -> None:
    if _import_errors:
        raise IncompatibleJaxError(_import_errors[0]) from _import_errors[0]


def accept_unreduced_operands(primitive: Any) -> None:
    """From jax 0.12, unreduced values are rewritten to varying ones before a program is lowered."""

    @_private
    def rewrite(*xs: Any, **params: Any) -> list[Any]:
        avals: list[Any] = [jax.typeof(x) for x in xs]
        results, _ = primitive.abstract_eval(*avals, **params)
        lowered = [aval.lower_val(x)[0] for aval, x in zip(avals, xs, strict=True)]
        ys = primitive.bind(*lowered, **params)
        return [aval.raise_val(y) for aval, y in zip(results, ys, strict=True)]

    primitive.is_high = _private(lambda *avals, **_: any(aval.is_high for aval in avals))
    primitive.to_lojax = rewrite


@_private
def on_every_backend(hook: Callable[[Any], None]) -> None:
    """Calls `hook` with each client that JAX has started or will start, under JAX's lock."""
    from jax._src import xla_bridge

    start = xla_bridge._init_backend  # jax 0.11 dropped its public hook

    @functools.wraps(start)
    def start_and_call(*args: Any, **kwargs: Any) -> Any:
        client = start(*args, **kwargs)
        hook(client)
        return client

    with xla_bridge._backend_lock:
        for client in xla_bridge._backends.values():
            hook(client)
        xla_bridge._init_backend = start_and_call


@_private
def wait_after_launching(applies: Callable[[Any], bool]) -> None:
    """If a loaded executable `applies`, each call of it returns only once it has ended."""
    from jax._src.interpreters import pxla

    build = pxla.UnloadedMeshExecutable.build_unsafe_call

    @functools.wraps(build)
    def build_and_wrap(program: Any) -> Any:
        launch = build(program)

        def launch_and_wait(*args: Any) -> Any:  # JAX's fast path skips only its own launcher
            results = launch(*args)
            refs = [*args, *program.mut.in_mut] if program.mut else []
            with contextlib.suppress(RuntimeError, ValueError):  # the results raise it when used
                jax.block_until_ready([results, [x._refs._buf for x in refs if type(x) is jax.Ref]])
            return results

        return launch_and_wait if applies(program.xla_executable) else launch

    setattr(pxla.UnloadedMeshExecutable, build.__name__, build_and_wrap)


@_private
def distributed_store() -> Any:
    """The key-value store of `jax.distributed`, or None."""
    from jax._src import distributed

    return distributed.global_state.client


@_private
def source_line(eqn: Any) -> str:
    """The innermost line behind an equation that is not in JAX or jaxreduce."""
    from jax._src import source_info_util

    for frame in source_info_util.user_frames(eqn.source_info.traceback):
        if is_user_file(frame.file_name):
            return f"{os.path.basename(frame.file_name)}:{frame.start_line}"
    return "?"


@_private
def is_backward(eqn: Any, inherited: bool) -> bool:
    """Whether an equation is part of a backward pass, and not a recomputation within one."""
    from jax._src.source_info_util import Transform

    for scope in reversed(eqn.source_info.name_stack.stack):
        if scope.name == ("transpose" if isinstance(scope, Transform) else "rematted_computation"):
            return isinstance(scope, Transform)
    return inherited


@_private
def is_linear(primitive: Any) -> bool:
    from jax._src.interpreters import ad

    return primitive in ad.primitive_transposes or primitive in ad.fancy_transposes


@_private
def is_user_file(path: str) -> bool:
    """False for JAX, jaxreduce, the standard library, and libraries that ask JAX to skip them."""
    from jax._src import source_info_util

    return source_info_util.is_user_filename(path) and not path.startswith(_PACKAGE)


@_private
def context_of(eqn: Any) -> AbstractContextManager[Any]:
    """Restores the mesh and the settings under which an equation was traced."""
    return eqn.ctx.manager


def check_rule_parameters(eqn: Any) -> None:
    """If JAX renamed one of them, `swap_psum` would skip a derivative rule without a word."""
    for table in (RULE_THUNKS, RULE_FUNCTIONS):
        if (name := table.get(eqn.primitive.name)) and name not in eqn.params:
            raise IncompatibleJaxError(f"{eqn.primitive.name} has no parameter {name!r}")


@_private
def program_name(ctx: Any) -> str:
    """The name of the jitted function that a lowering rule is called for."""
    return ctx.module_context.module.operation.attributes["sym_name"].value


@_private
def is_exported(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


@_private
def enclosing_shard_map(ctx: Any) -> tuple[Any, frozenset[Hashable]] | None:
    """The mesh and the manual axes that a lowering rule is called under, if there are any."""
    axes = ctx.module_context.axis_context
    return (axes.mesh, axes.manual_axes) if hasattr(axes, "mesh") else None


@_private
def program_devices(ctx: Any) -> tuple[int, bool]:
    """Outside `shard_map`: the program's device count, and whether it knows its devices."""
    axes = ctx.module_context.axis_context
    return axes.num_devices, axes.device_assignment is not None


@_private
def tiles(sharding: Any, ndim: int) -> list[int]:
    """Into how many parts a sharding that XLA chose divides each dimension."""
    hlo = sharding._to_xla_hlo_sharding(ndim)
    return list(hlo.tile_assignment_dimensions()[:ndim]) if hlo.is_tiled() else [1] * ndim


@_private
def select_dimensions(sharding: Any, ndim: int, sources: Sequence[int | None]) -> Any:
    """A sharding that divides dimension i as `sharding` does `sources[i]`. None stays whole."""
    from jax._src.lib import xla_client

    hlo, counts = sharding._to_xla_hlo_sharding(ndim), tiles(sharding, ndim)
    if not hlo.is_tiled():
        return sharding
    kept = [d for d in sources if d is not None]
    devices = np.array(hlo.tile_assignment_devices()).reshape(*counts, -1)
    devices = np.moveaxis(devices, kept, range(len(kept)))
    devices = devices.reshape(*(1 if d is None else counts[d] for d in sources), -1)
    copies = [xla_client.OpSharding.Type.REPLICATED]
    selected = xla_client.HloSharding.subgroup_with_device_ordering(devices.copy(), copies)
    return type(sharding)(sharding._device_assignment, selected)


@_private
def checks_vma() -> bool:
    """Whether the enclosing `shard_map` tracks the axes that values vary over."""
    from jax._src import config

    return config._check_vma.value


@_private
def checking_vma(check: bool) -> AbstractContextManager[Any]:
    from jax._src import config

    return config._check_vma(check)


@_private
def types_omit_axes_of_size_one() -> bool:
    from jax._src import config

    return config.remove_size_one_mesh_axis_from_type.value


def unchecked_gather_stays_invarying() -> bool:
    """Whether `lax.all_gather(to="invarying")` keeps its own gradient under check_vma=False."""
    return jax.__version_info__ < (0, 12)


@_private
def is_bound(axis: Hashable) -> bool:
    from jax._src import core

    return core.get_axis_env().axis_exists(axis)


@_private
def axis_effects(axes: Iterable[Hashable]) -> set[Any]:
    """Tells JAX that an operation depends on these axes, even if its operands do not."""
    from jax._src import core

    return {core.NamedAxisEffect(axis) for axis in axes}


@_private
def without_axis_effects(effects: Iterable[Any]) -> set[Any]:
    """The effects whose order matters."""
    from jax._src import core

    return {effect for effect in effects if not isinstance(effect, core.NamedAxisEffect)}


@_private
def staging_trace() -> Any | None:
    """The trace that puts the caller's operations into a jaxpr. None if they run at once."""
    return next(filter(_stages, _open_traces()), None)


@_private
def is_being_staged(tracer: Any) -> bool:
    """Whether it belongs to the jaxpr that the caller's operations go into."""
    return tracer._trace is staging_trace()


@_private
def nan_error() -> Any:
    """What a primitive raises under `jax_debug_nans`. `jit` turns it into a public error."""
    from jax._src import api_util

    return api_util.InternalFloatingPointError


@_private
def is_differentiating() -> bool:
    """Whether the caller runs under `grad` or `jvp`, with no `jit` or loop in between."""
    from jax._src.interpreters import ad

    traces = itertools.takewhile(lambda trace: not _stages(trace), _open_traces())
    return any(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in traces)


def _open_traces() -> Iterator[Any]:
    from jax._src import core

    trace: Any = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def _stages(trace: Any) -> bool:
    from jax._src.interpreters import partial_eval

    return isinstance(trace, partial_eval.DynamicJaxprTrace)


@_private
def under_jit(function: Any, wrap: Callable[[Any], Any]) -> Any | None:
    """Turns `jax.jit(f, ...)` into `jax.jit(wrap(f), ...)`. None for any other function."""
    from jax._src import pjit

    # Ask for the type, because `functools.wraps` copies a jitted function's attributes.
    jitted: type[Any] = type(jax.jit(lambda: None))
    if not isinstance(function, jitted):
        return None
    return pjit._cpp_pjit(wrap(function._fun), function._jit_info)


@_private
def under_pmap(function: Any, wrap: Callable[[Any], Any]) -> Any | None:
    """The same for `jax.pmap`, which places its arguments only if nothing traces it."""
    if getattr(getattr(function, "__code__", None), "co_qualname", "") != "pmap.<locals>.wrapped":
        return None
    given = inspect.getclosurevars(inspect.getclosurevars(function).nonlocals["infer_params"])[0]
    static, donated = given["static_broadcasted_tuple"], given["donate_tuple"]
    dynamic = [i for i in range(len(static) + max(donated, default=0) + 1) if i not in static]
    return jax.pmap(
        wrap(function.__wrapped__),
        out_axes=given["out_axes_tree"].unflatten(given["out_axes_flat"]),
        static_broadcasted_argnums=static,
        donate_argnums=[dynamic[i] for i in donated],
        **{key: given[key] for key in ("axis_name", "in_axes", "devices", "backend", "axis_size")},
    )
