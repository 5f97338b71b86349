"""Runs a collective's operands through its native kernel: packed, padded, and unpacked again."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.lowering.selection import Native
from jaxreduce._src.numerics import codecs


def emit(
    spec: CollectiveSpec,
    xs: Arrays,
    selected: Native,
    origin: Any,
    *,
    compression: str | None = None,
    mean: bool = False,
) -> Arrays:
    def launch(flat: jax.Array) -> jax.Array:
        call = custom_calls.describe_collective(
            spec, selected, flat.dtype, flat.shape[-1], origin, compression=compression, mean=mean
        )
        return call.emit(packing.pad(flat, call.operands[0].shape[-1]))[0]

    ys = packing.map_packed(
        launch,
        [_in_whole_bytes(x) for x in xs],
        rank_dimensions=spec.operand_has_ranks,
        alignment=codecs.block_size(compression),
    )
    return [y.astype(x.dtype) for x, y in zip(xs, ys, strict=True)]


def _in_whole_bytes(x: jax.Array) -> jax.Array:
    """XLA packs values of less than a byte, so they travel in a type that holds them exactly."""
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) >= 8:
        return x
    return x.astype(jnp.bfloat16 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int8)
