"""All that we take from JAX's private modules."""

import functools
import itertools
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src import config, core, dispatch, distributed, pjit, source_info_util, xla_bridge
from jax._src.interpreters import ad, partial_eval
from jax._src.lib import xla_client
from jax.extend.core import Primitive

_PACKAGE = os.path.dirname(__file__) + os.sep


def require_devices_during_lowering(primitive: Primitive) -> None:
    """Without this, a permuted mesh under `jax.set_mesh` reuses the lowering of the last one."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def accept_unreduced_operands(primitive: Any) -> None:
    """From jax 0.12, unreduced values are rewritten to varying ones before a program is lowered."""

    def rewrite(*xs: Any, **params: Any) -> list[Any]:
        avals: list[Any] = [jax.typeof(x) for x in xs]
        results, _ = primitive.abstract_eval(*avals, **params)
        lowered = [aval.lower_val(x)[0] for aval, x in zip(avals, xs, strict=True)]
        ys = primitive.bind(*lowered, **params)
        return [aval.raise_val(y) for aval, y in zip(results, ys, strict=True)]

    primitive.is_high = lambda *avals, **_: any(aval.is_high for aval in avals)
    primitive.to_lojax = rewrite


def on_every_backend(hook: Callable[[Any], None]) -> None:
    """Calls `hook` with each client that JAX has started or will start, under JAX's lock."""
    start = xla_bridge._init_backend  # jax 0.11 dropped its hook for this

    @functools.wraps(start)
    def start_and_call(platform: str) -> Any:
        client = start(platform)
        hook(client)
        return client

    with xla_bridge._backend_lock:
        xla_bridge._init_backend = start_and_call
        for client in xla_bridge._backends.values():
            hook(client)


def distributed_store() -> Any:
    """The key-value store of `jax.distributed`, or None."""
    return distributed.global_state.client


def source_line(eqn: Any) -> str:
    """The innermost line behind an equation that is not in JAX or jaxreduce."""
    for frame in source_info_util.user_frames(eqn.source_info.traceback):
        if not frame.file_name.startswith(_PACKAGE):
            return f"{os.path.basename(frame.file_name)}:{frame.start_line}"
    return "?"


def tiles(sharding: Any, ndim: int) -> list[int]:
    """Into how many parts a sharding that XLA chose divides each dimension."""
    hlo = sharding._to_xla_hlo_sharding(ndim)
    return list(hlo.tile_assignment_dimensions()[:ndim]) if hlo.is_tiled() else [1] * ndim


def select_dimensions(sharding: Any, ndim: int, sources: Sequence[int | None]) -> Any:
    """A sharding that divides dimension i as `sharding` does `sources[i]`; None isn't divided."""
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


def checks_vma() -> bool:
    """Whether the enclosing `shard_map` tracks the axes that values vary over."""
    return config._check_vma.value


def unchecked_vma() -> AbstractContextManager[Any]:
    return config._check_vma(False)


def types_omit_axes_of_size_one() -> bool:
    return config.remove_size_one_mesh_axis_from_type.value


def unchecked_gather_stays_invarying() -> bool:
    """Whether `lax.all_gather(to="invarying")` keeps its own gradient under check_vma=False."""
    return jax.__version_info__ < (0, 12)


def is_bound(axis: Hashable) -> bool:
    return core.get_axis_env().axis_exists(axis)


def axis_effects(axes: Iterable[Hashable]) -> set[Any]:
    """Tells JAX that an operation depends on these axes, even if its operands don't."""
    return {core.NamedAxisEffect(axis) for axis in axes}


def without_axis_effects(effects: Iterable[Any]) -> set[Any]:
    """The effects whose order matters."""
    return {effect for effect in effects if not isinstance(effect, core.NamedAxisEffect)}


def checking_vma(check: bool) -> AbstractContextManager[Any]:
    return config._check_vma(check)


def staging_trace() -> Any | None:
    """The trace that puts the caller's operations into a jaxpr. None if they run at once."""
    return next(filter(_stages, _open_traces()), None)


def is_differentiating() -> bool:
    """Whether the caller runs under `grad` or `jvp`, with no `jit` or loop in between."""
    traces = itertools.takewhile(lambda trace: not _stages(trace), _open_traces())
    return any(isinstance(trace, ad.JVPTrace | ad.LinearizeTrace) for trace in traces)


def _open_traces() -> Iterator[Any]:
    trace: Any = core.trace_ctx.trace
    while trace is not None:
        yield trace
        trace = getattr(trace, "parent_trace", None)


def _stages(trace: Any) -> bool:
    return isinstance(trace, partial_eval.DynamicJaxprTrace)


def under_jit(function: Any, wrap: Callable[[Any], Any]) -> Any | None:
    """From `jax.jit(f, ...)` to `jax.jit(wrap(f), ...)`. None for any other function."""
    # Ask for the type, because `functools.wraps` copies a jitted function's attributes.
    jitted: type[Any] = type(jax.jit(lambda: None))
    if not isinstance(function, jitted):
        return None
    return pjit._cpp_pjit(wrap(function._fun), function._jit_info)
