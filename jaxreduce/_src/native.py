"""The calls to the native kernels, as they are traced during lowering."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxreduce._src import packing
from jaxreduce._src.choice import Native
from jaxreduce._src.options import Options

_VECTOR_BYTES = 16  # the GPU kernels move whole vectors


def all_reduce(
    xs: Sequence[jax.Array], place: Native, options: Options, *, mean: bool
) -> list[jax.Array]:
    def reduce(flat: jax.Array) -> jax.Array:
        if place.platform == "cuda":
            flat = packing.pad(flat, _VECTOR_BYTES // flat.dtype.itemsize)
        return _call("all_reduce", _like(flat), place)(
            flat, algorithm=options.algorithm or "auto", mean=mean
        )

    return packing.map_packed(reduce, xs)


def barrier(xs: Sequence[jax.Array], place: Native) -> list[jax.Array]:
    aliases = {i: i for i in range(len(xs))}
    return _call("barrier", [_like(x) for x in xs], place, input_output_aliases=aliases)(*xs)


def _like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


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
