"""`swap_psum`: traces a function, rewrites its jaxpr, and runs that instead."""

import dataclasses
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, overload

from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core.options import Algorithm, Compression, Implementation, Options
from jaxreduce._src.core.replica_groups import AxisName
from jaxreduce._src.passes.jaxpr import branches, diagnostics, rewriting, staging
from jaxreduce._src.passes.jaxpr.config import SwapConfig
from jaxreduce._src.passes.where import Where, validated

F = TypeVar("F", bound=Callable[..., Any])


@overload
def swap_psum(
    fn: F,
    *,
    axes: AxisName | None = None,
    where: Where = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> F: ...


@overload
def swap_psum(
    *,
    axes: AxisName | None = None,
    where: Where = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Callable[[F], F]: ...


def swap_psum(
    fn: Callable[..., Any] | None = None,
    *,
    axes: AxisName | None = None,
    where: Where = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Returns `fn` with the collectives of `lax` replaced by their namesakes.

    That includes the sums that `grad` inserts. Independent small calls share a launch. Calls that
    already use jaxreduce keep their options, so swaps can be nested. Collectives along an axis of
    `vmap` are not replaced. Those in a branch or a loop whose predicate may differ within their
    group stay XLA's.

    Args:
      fn: a function that calls `shard_map`, or runs inside one. Unless it is jitted, it is traced
        at each call, so it sees Python's state as it is then. Its arguments that aren't arrays are
        static. A function from `jit` or `pmap` keeps its options. Without `fn`, this returns a
        decorator.
      axes: a mesh axis, or a tuple of them, to limit the swap to. None means all axes.
      where: which transfers `compression` applies to. None means sums of gradients and of
        activations, and other sums of 1 MiB or more, but never a statistic such as BatchNorm's
        mean. For "lossless", it means all. "gradients" means those alone, and "all" means every
        sum, gather and exchange of floats. All three leave out arrays that do not fill a block of
        the codec. A function gets a `Transfer` for each, and returns whether to compress it.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
        is_swapped=True,
    )
    config = SwapConfig(_as_tuple(axes), options, validated(where, compression))
    return functools.partial(_swap, config=config) if fn is None else _swap(fn, config)


def _as_tuple(axes: AxisName | None) -> tuple[Hashable, ...] | None:
    if axes is None:
        return None
    names = tuple(axes) if isinstance(axes, tuple | list | set | frozenset) else (axes,)
    if not names:
        raise ValueError(f"jaxreduce.swap_psum: {axes=} names no axis. Pass None for all of them.")
    return names


def _swap(fn: Callable[..., Any], config: SwapConfig) -> Callable[..., Any]:
    if not callable(fn):
        raise TypeError(
            f"jaxreduce.swap_psum takes a function, not {fn!r}. Pass axes and options by keyword."
        )
    compiler_compat.install_hooks()
    swapped = _rewritten(fn, config)
    wrap = functools.partial(_rewritten, config=config)
    jitted = compat.under_jit(fn, wrap) or compat.under_pmap(fn, wrap)
    return swapped if jitted is None else _Jitted(swapped, jitted)


class _Jitted:
    """The swap of a function from `jit` or `pmap`.

    It is a class because `functools.wraps` would copy a function's `lower` to `jax.grad` of it.
    """

    def __init__(self, around_jit: Callable[..., Any], under_jit: Any) -> None:
        functools.update_wrapper(self, around_jit, updated=())
        self._around_jit, self._under_jit = around_jit, under_jit

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # From under its jit, the swap couldn't see that it is being differentiated.
        function = self._around_jit if staging.is_differentiated() else self._under_jit
        return function(*args, **kwargs)

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        if name not in ("lower", "trace", "eval_shape", "clear_cache"):
            raise AttributeError(name)
        return getattr(self._under_jit, name)


def _rewritten(fn: Callable[..., Any], config: SwapConfig) -> Callable[..., Any]:
    def edit(jaxpr: Any) -> Any:
        here = dataclasses.replace(config, differentiated=staging.is_differentiated())
        name = getattr(fn, "__name__", "the function")
        diagnostics.check(jaxpr, here, name)
        rewritten = rewriting.rewrite(jaxpr, here)
        diagnostics.check_compression(rewritten, here, name)
        return rewritten

    return functools.wraps(fn, updated=())(staging.edited(fn, edit))


compiler_compat.around_lowering(lambda jaxpr, lower: lower(branches.leave_divergent(jaxpr)))
