"""Turns the faults that a fallback finds in its indices into errors."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.lowering import custom_calls


def unless_failed(
    result: jax.Array, faults: jax.Array, messages: Sequence[str], context: LoweringContext | None
) -> jax.Array:
    """Fails the program if any of `faults[kind, *ranks]` is true.

    `messages[kind]` has a field for each of those ranks. `context` is None before lowering.
    """
    failed = faults.any()
    if context and context.is_for_gpus:
        is_inexact = jnp.issubdtype(result.dtype, jnp.inexact)
        if context.is_exported and is_inexact and custom_calls.has_nan(result.dtype):
            return jnp.where(failed, jnp.nan, result)  # `jax.export` refuses both ways to raise
        if _can_assert(context):
            lax.cond(failed, lambda: _assert_on_gpu(faults, messages), lambda: None)
            return result
    passed = lax.cond(failed, lambda: _raise_on_host(faults, messages), lambda: True)
    return jnp.where(passed, result, jnp.zeros_like(result))


def _can_assert(context: LoweringContext) -> bool:
    """XLA's partitioner can refuse a side effect unless one `shard_map` has all the axes."""
    mesh = context.mesh
    return mesh is not None and not mesh.manual_axes and context.manual_axes == {*mesh.axis_names}


def _assert_on_gpu(faults: jax.Array, messages: Sequence[str]) -> None:
    """XLA's assertion has a fixed message, so it names no rank.

    A callback does, but it keeps the program out of the persistent cache, and from being compiled
    on a machine without GPUs.
    """
    token = jax.typeof(lax.create_token())
    check = jax.ffi.ffi_call("__xla_gpu_assert", token, has_side_effect=True)
    for found, message in zip(faults, messages, strict=True):
        check(~found.any(), error_msg=f"jaxreduce: {message.format('a rank', 'a peer')}.")


def _raise_on_host(faults: jax.Array, messages: Sequence[str]) -> jax.Array:
    def raise_first(found: Any) -> np.bool_:
        for kind, *ranks in np.argwhere(found).tolist():
            raise ValueError(f"jaxreduce: {messages[kind].format(*(f'rank {r}' for r in ranks))}.")
        return np.True_

    def call(found: jax.Array) -> jax.Array:
        return jax.pure_callback(raise_first, np.True_, found, vmap_method="sequential")

    mesh = jax.sharding.get_abstract_mesh()
    if not (mesh.manual_axes and (rest := set(mesh.axis_names) - set(mesh.manual_axes))):
        return call(faults)
    # JAX has no callbacks in a mesh that is only partly manual.
    whole = jax.P()
    return jax.shard_map(call, in_specs=whole, out_specs=whole, axis_names=rest, check_vma=False)(
        faults
    )
