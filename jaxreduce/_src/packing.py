"""Packs a pytree's small leaves together, so that they share one launch."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

SMALL_BYTES = 1 << 20  # copying a larger leaf in and out costs more than a launch of its own
BUCKET_BYTES = 32 << 20  # bounds the memory that the copies take


def map_packed(
    function: Callable[[jax.Array], jax.Array], xs: Sequence[jax.Array]
) -> list[jax.Array]:
    """Applies an elementwise `function` of flat arrays to all of `xs`, in few calls.

    The function may return more values than it was given; those are dropped.
    """
    results = list(xs)
    for bucket in _buckets(xs):
        flats = [xs[i].ravel() for i in bucket]
        packed = function(jnp.concatenate(flats))
        start = 0
        for i, flat in zip(bucket, flats, strict=True):
            results[i] = packed[start : start + xs[i].size].reshape(xs[i].shape)
            start += flat.size
    return results


def pad(x: jax.Array, multiple: int) -> jax.Array:
    """Adds zeros until `multiple` divides the last dimension."""
    missing = -x.shape[-1] % multiple
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def _buckets(xs: Sequence[jax.Array]) -> list[list[int]]:
    buckets: list[list[int]] = []
    filling: dict[np.dtype, tuple[list[int], int]] = {}
    for i, x in enumerate(xs):
        if x.size == 0:
            continue
        if x.nbytes > SMALL_BYTES:
            buckets.append([i])
            continue
        bucket, filled = filling.get(x.dtype, ([], BUCKET_BYTES))
        if filled + x.nbytes > BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(i)
        filling[x.dtype] = bucket, filled + x.nbytes
    return buckets
