"""Groups a pytree's small leaves, so that they share one launch."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

SMALL_BYTES = 1 << 20  # copying a larger leaf in and out costs more than a launch of its own
BUCKET_BYTES = 8 << 20  # bounds the memory that the copies take


def map_packed(
    function: Callable[[jax.Array], jax.Array],
    xs: Sequence[jax.Array],
    *,
    rank_dimensions: int = 0,
    alignment: int = 1,
) -> list[jax.Array]:
    """Applies `function` to all of `xs`, none of them empty, in few calls.

    All but the first `rank_dimensions` of each array are flattened into a last dimension, along
    which arrays are joined, each starting at a multiple of `alignment`. The function must keep
    positions along that dimension. It may add to its end, and change the dimensions before it.
    """
    results = list(xs)
    for bucket in buckets(xs):
        flats = [xs[i].reshape(*xs[i].shape[:rank_dimensions], -1) for i in bucket]
        packed, start = function(jnp.concatenate([pad(x, alignment) for x in flats], -1)), 0
        for i, length in zip(bucket, (x.shape[-1] for x in flats), strict=True):
            shape = packed.shape[:-1] + xs[i].shape[rank_dimensions:]
            results[i] = packed[..., start : start + length].reshape(shape)
            start += round_up(length, alignment)
    return results


def round_up(length: int, multiple: int) -> int:
    return length + -length % multiple


def pad(x: jax.Array, multiple: int) -> jax.Array:
    """Adds zeros until `multiple` divides the last dimension."""
    missing = -x.shape[-1] % multiple
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing else x


def whole_byte_dtype(dtype: Any) -> Any:
    """XLA packs values of less than a byte, so they travel in a byte that holds them exactly."""
    if dtype == np.bool or jax.dtypes.itemsize_bits(dtype) >= 8:
        return dtype
    return np.dtype(jnp.float8_e4m3fn if jnp.issubdtype(dtype, jnp.floating) else jnp.int8)


def describe(xs: Sequence[Any]) -> str:
    shapes = [f"{x.dtype}{list(x.shape)}".replace(" ", "") for x in xs]
    return ", ".join(shapes) if len(xs) <= 3 else f"{shapes[0]} and {len(xs) - 1} more"


def nbytes(xs: Iterable[Any]) -> int:
    """The total size of arrays, or of their types."""
    return sum(x.size * x.dtype.itemsize for x in xs)


def buckets(xs: Sequence[Any], growth: int = 1) -> list[list[int]]:
    """Positions in `xs`: each large array alone, and the small ones of a dtype together.

    A bucket's result is `growth` times as large as its operands, and has to fit too.
    """
    buckets: list[list[int]] = []
    filling: dict[np.dtype, tuple[list[int], int]] = {}
    for i, x in enumerate(xs):
        size = nbytes([x])
        if size > SMALL_BYTES:
            buckets.append([i])
            continue
        size *= growth
        bucket, filled = filling.get(x.dtype, ([], BUCKET_BYTES))
        if filled + size > BUCKET_BYTES:
            bucket, filled = [], 0
            buckets.append(bucket)
        bucket.append(i)
        filling[x.dtype] = bucket, filled + size
    return buckets
