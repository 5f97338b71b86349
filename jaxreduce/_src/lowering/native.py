"""Runs a collective's operands through its native kernel: packed, padded, and unpacked again."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning.selection import Native

# XLA fuses a slice into what reads it, but compiles a kernel for each. Beyond this many, a sum
# or a gather unpacks by itself.
_MOST_SLICES = 16


def emit(
    spec: CollectiveSpec,
    xs: Arrays,
    selected: Native,
    origin: Any,
    *,
    compression: str | None = None,
    **keywords: Any,
) -> Arrays:
    layout = spec.operand_has_ranks, codecs.block_size(compression)

    def launch(bucket: list[jax.Array]) -> Arrays:
        flat = packing.pack(bucket, *layout)
        call = custom_calls.describe_collective(
            spec, selected, flat.dtype, flat.shape[-1], origin, compression=compression, **keywords
        )
        operand = packing.pad(flat, call.operands[0].shape[-1])
        if len(bucket) <= _MOST_SLICES or spec.is_exchange:
            return packing.unpack(call.emit(operand)[0], bucket, *layout)
        shapes = [spec.result_shape(x.shape, len(selected.groups[0])) for x in bucket]
        return call.unpacking(shapes).emit(operand)[1:]

    ys = packing.map_buckets(launch, [in_whole_bytes(x) for x in xs])
    return [y.astype(x.dtype) for x, y in zip(xs, ys, strict=True)]


def in_whole_bytes(x: jax.Array) -> jax.Array:
    """XLA packs values of less than a byte, so they travel in a type that holds them exactly."""
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) >= 8:
        return x
    return x.astype(jnp.bfloat16 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int8)
