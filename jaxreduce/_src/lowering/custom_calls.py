"""The calls to the native kernels, as they are traced during lowering."""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering.selection import Native
from jaxreduce._src.numerics.codecs import block_int
from jaxreduce._src.numerics.fp8 import Recipe

_VECTOR_BYTES = 16  # the GPU kernels move whole vectors
_COUNTS = jax.ShapeDtypeStruct((256,), np.uint32)  # scratch memory; see cpp/gpu/protocol/progress.h
_MAXIMA = jax.ShapeDtypeStruct((1024,), np.float32)  # the same; see cpp/gpu/quantize/quantize.h


def all_reduce(xs: Arrays, selected: Native, options: Options, *, mean: bool) -> Arrays:
    return _reduce("all_reduce", xs, selected, options, mean=mean, rank_dimensions=0)


def reduce_scatter(xs: Arrays, selected: Native, options: Options, *, mean: bool = False) -> Arrays:
    """From `[ranks, ...]` to `[...]`."""
    return _reduce("reduce_scatter", xs, selected, options, mean=mean, rank_dimensions=1)


def all_gather(xs: Arrays, selected: Native, options: Options) -> Arrays:
    """From `[...]` to `[ranks, ...]`."""

    def gather(flat: jax.Array) -> jax.Array:
        flat = _whole_vectors(flat, selected)
        result = jax.ShapeDtypeStruct((len(selected.groups[0]), *flat.shape), flat.dtype)
        return _call("all_gather", result, selected)(flat, has_nan=_has_nan(flat.dtype))

    gathered = packing.map_packed(gather, [_whole_bytes(x) for x in xs])
    return [y.astype(x.dtype) for x, y in zip(xs, gathered, strict=True)]


def all_reduce_norm(
    x: jax.Array,
    residual: jax.Array,
    weight: jax.Array,
    *,
    selected: Native,
    options: Options,
    eps: float,
    fp8: bool,
) -> Arrays:
    """The total, then the norm or its q and scale."""
    width = x.shape[-1]
    multiple = block_int.BLOCK if options.compression else _VECTOR_BYTES // x.dtype.itemsize
    rows = [packing.pad(y.reshape(-1, width), multiple) for y in (x, residual)]
    weight = packing.pad(weight if weight.dtype == x.dtype else weight.astype("float32"), multiple)
    results = [
        jax.ShapeDtypeStruct(rows[0].shape, x.dtype),
        jax.ShapeDtypeStruct(rows[0].shape, jnp.float8_e4m3fn if fp8 else x.dtype),
        jax.ShapeDtypeStruct((*x.shape[:-1], 1), np.float32),
    ]
    *padded, scale = _call("all_reduce_norm", results, selected)(
        *rows, weight, width=np.int32(width), eps=np.float64(eps), **_sum_attributes(options)
    )
    total, normed = (y[:, :width].reshape(x.shape) for y in padded)
    return [total, normed, scale] if fp8 else [total, normed]


def quantize_fp8(x: jax.Array, parameter: jax.Array, recipe: Recipe) -> Arrays:
    per_token = recipe.scaling == "per_token"
    rows = x.reshape(-1, x.shape[-1] if per_token else x.size)
    results = [
        jax.ShapeDtypeStruct(rows.shape, recipe.dtype),
        jax.ShapeDtypeStruct((*x.shape[:-1], 1) if per_token else (), np.float32),
        _MAXIMA,
    ]
    q, scale, _ = _call("quantize_fp8", results, None)(rows, parameter, scaling=recipe.scaling)
    return [q.reshape(x.shape), scale]


def all_gather_matmul(lhs: jax.Array, rhs: jax.Array, selected: Native, dot: DotConfig) -> Arrays:
    """The products `[ranks, ..., n]`, and the gathered operand."""
    rows = (len(selected.groups[0]), *lhs.shape[:-1])
    results = [jax.ShapeDtypeStruct((*rows, width), lhs.dtype) for width in rhs.shape[::-1]]
    call = _call("all_gather_matmul", [*results, _COUNTS], selected, input_layouts=_layouts(dot))
    return call(lhs, rhs, column_major_b=dot.column_major)[:2]


def matmul_reduce_scatter(
    lhs: jax.Array, rhs: jax.Array, selected: Native, options: Options, dot: DotConfig
) -> jax.Array:
    shape = (*lhs.shape[:-1], rhs.shape[1])
    results = [jax.ShapeDtypeStruct(s, lhs.dtype) for s in (shape[1:], shape)]
    call = _call(
        "matmul_reduce_scatter", [*results, _COUNTS], selected, input_layouts=_layouts(dot)
    )
    compression = options.compression or "none"
    return call(lhs, rhs, column_major_b=dot.column_major, compression=compression)[0]


def async_input_matmul(
    a: jax.Array, b: jax.Array, signals: jax.Array, pivot: np.int32, dot: DotConfig
) -> jax.Array:
    result = jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype)
    call = _call("async_input_matmul", result, None, input_layouts=_layouts(dot))
    return call(a, b, signals, column_major_b=dot.column_major, pivot=pivot)


def copy_when_raised(x: jax.Array, signals: jax.Array) -> jax.Array:
    return _call("copy_when_raised", jax.ShapeDtypeStruct(x.shape, x.dtype), None)(x, signals)


def barrier(xs: Arrays, selected: Native) -> Arrays:
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs]
    aliases = {i: i for i in range(len(xs))}
    return _call("barrier", results, selected, input_output_aliases=aliases)(*xs)


def _reduce(
    name: str, xs: Arrays, selected: Native, options: Options, *, mean: bool, rank_dimensions: int
) -> Arrays:
    def reduce(flat: jax.Array) -> jax.Array:
        flat = _whole_vectors(flat, selected)
        result = jax.ShapeDtypeStruct(flat.shape[-1:], flat.dtype)
        return _call(name, result, selected)(flat, **_sum_attributes(options, mean=mean))

    alignment = block_int.BLOCK if options.compression else 1
    return packing.map_packed(reduce, xs, rank_dimensions=rank_dimensions, alignment=alignment)


def _sum_attributes(options: Options, *, mean: bool = False) -> dict[str, Any]:
    algorithm, compression = options.algorithm or "auto", options.compression or "none"
    return {"algorithm": algorithm, "compression": compression, "mean": mean}


def _whole_vectors(x: jax.Array, selected: Native) -> jax.Array:
    return packing.pad(x, _VECTOR_BYTES // x.dtype.itemsize) if selected.platform == "cuda" else x


def _whole_bytes(x: jax.Array) -> jax.Array:
    """XLA packs values of less than a byte, so they travel in a type that holds them exactly."""
    if x.dtype == bool or jax.dtypes.itemsize_bits(x.dtype) >= 8:
        return x
    return x.astype(jnp.bfloat16 if jnp.issubdtype(x.dtype, jnp.floating) else jnp.int8)


def _has_nan(dtype: np.dtype) -> bool:
    """Whether a value with all bits set, which a failed kernel leaves, is NaN."""
    value = np.frombuffer(b"\xff" * dtype.itemsize, dtype)
    return bool(jnp.issubdtype(dtype, jnp.inexact) and np.isnan(value).all())


def _layouts(dot: DotConfig) -> list[Any]:
    """For a matmul's two operands, and its prologue or signals."""
    return [None, (1, 0) if dot.column_major else None, None]


def _call(name: str, results: Any, selected: Native | None, **ffi_options: Any) -> Any:
    """`place` is None for a call that involves no other rank."""
    members = selected.groups if selected else []
    groups = {
        "devices": np.array([device for group in members for device in group], np.int32),
        "group_sizes": np.array([len(group) for group in members], np.int32),
    }

    def call(*operands: jax.Array, **attributes: Any) -> Any:
        types = [(x.shape, x.dtype.name) for x in operands]
        kind = selected and selected.origin, name, types, [*map(str, attributes.values())]
        attributes["fingerprint"] = np.uint32(zlib.crc32(repr(kind).encode()))
        if selected and selected.platform == "cuda":
            # See Gate in ffi/gpu/module.cc. XLA merges equal calls only if they have an operand.
            gate = jax.ffi.ffi_call("jaxreduce_gate", jax.ShapeDtypeStruct((), np.int32))
            operands = (*operands, gate(np.int32(0), **groups, fingerprint=np.uint32(0)))
        target = jax.ffi.ffi_call(f"jaxreduce_{name}", results, **ffi_options)
        return target(*operands, **groups, **attributes)

    # In a function with unused calls on empty arrays, XLA takes every FFI call for an untyped one,
    # and finds no handler. So ours get a function of their own.
    return lambda *operands, **attributes: jax.jit(functools.partial(call, **attributes))(*operands)
