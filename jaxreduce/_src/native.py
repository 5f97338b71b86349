"""The calls to the native kernels, as they are traced during lowering."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src import codec, packing
from jaxreduce._src.choice import Native
from jaxreduce._src.options import Options

Arrays = Sequence[jax.Array]

_VECTOR_BYTES = 16  # the GPU kernels move whole vectors


def all_reduce(xs: Arrays, place: Native, options: Options, *, mean: bool) -> Arrays:
    return _reduce("all_reduce", xs, place, options, mean=mean, rank_dimensions=0)


def reduce_scatter(xs: Arrays, place: Native, options: Options) -> Arrays:
    """From `[ranks, ...]` to `[...]`."""
    return _reduce("reduce_scatter", xs, place, options, mean=False, rank_dimensions=1)


def all_gather(xs: Arrays, place: Native) -> Arrays:
    """From `[...]` to `[ranks, ...]`."""

    def gather(flat: jax.Array) -> jax.Array:
        flat = _whole_vectors(flat, place)
        result = jax.ShapeDtypeStruct((len(place.groups[0]), *flat.shape), flat.dtype)
        return _call("all_gather", result, place)(flat, has_nan=_has_nan(flat.dtype))

    gathered = packing.map_packed(gather, [_whole_bytes(x) for x in xs])
    return [y.astype(x.dtype) for x, y in zip(xs, gathered, strict=True)]


def barrier(xs: Arrays, place: Native) -> Arrays:
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs]
    aliases = {i: i for i in range(len(xs))}
    return _call("barrier", results, place, input_output_aliases=aliases)(*xs)


def _reduce(
    name: str, xs: Arrays, place: Native, options: Options, *, mean: bool, rank_dimensions: int
) -> Arrays:
    def reduce(flat: jax.Array) -> jax.Array:
        flat = _whole_vectors(flat, place)
        return _call(name, jax.ShapeDtypeStruct(flat.shape[-1:], flat.dtype), place)(
            flat,
            algorithm=options.algorithm or "auto",
            compression=options.compression or "none",
            mean=mean,
        )

    alignment = codec.BLOCK if options.compression else 1
    return packing.map_packed(reduce, xs, rank_dimensions=rank_dimensions, alignment=alignment)


def _whole_vectors(x: jax.Array, place: Native) -> jax.Array:
    return packing.pad(x, _VECTOR_BYTES // x.dtype.itemsize) if place.platform == "cuda" else x


def _whole_bytes(x: jax.Array) -> jax.Array:
    """XLA packs values of less than a byte, so they travel in a type that holds them exactly."""
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) >= 8:
        return x
    return x.astype(jnp.bfloat16 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int8)


def _has_nan(dtype: np.dtype) -> bool:
    """Whether a value with all bits set, which a failed kernel leaves, is NaN."""
    value = np.frombuffer(b"\xff" * dtype.itemsize, dtype)
    return bool(jnp.issubdtype(dtype, jnp.inexact) and np.isnan(value).all())


def _call(name: str, results: Any, place: Native, **ffi_options: Any) -> Any:
    groups = {
        "devices": np.concatenate(place.groups, dtype=np.int32),
        "group_sizes": np.array([len(group) for group in place.groups], np.int32),
    }

    def call(*operands: jax.Array, **attributes: Any) -> Any:
        if place.platform == "cuda":
            # See Gate in ffi/cuda_module.cc. XLA merges equal calls only if they have an operand.
            gate = jax.ffi.ffi_call("jaxreduce_gate", jax.ShapeDtypeStruct((), np.int32))
            operands = (*operands, gate(np.int32(0), **groups))
        target = jax.ffi.ffi_call(f"jaxreduce_{name}", results, **ffi_options)
        return target(*operands, **groups, **attributes)

    return call
