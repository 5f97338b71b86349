"""Every operation, with its form in plain JAX and its right result, for `doctor` and `bench`.

Inputs are small integers, so that sums are exact in any order.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxreduce as jr
from jaxreduce._src.core.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    COLLECTIVES,
    REDUCE_SCATTER,
    CollectiveSpec,
)
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import xla_fallback
from jaxreduce._src.numerics.codecs import CODECS, LOSSLESS

AXIS = "ranks"
DTYPE = np.dtype(jnp.bfloat16)
_EXPERTS = 8  # on each rank


@dataclasses.dataclass(frozen=True)
class Variant:
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: float = 0  # of the relative L2 error
    transport: str | None = None  # in place of JAXREDUCE_TRANSPORT


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    ours: Callable[..., jax.Array]  # from the operands and a variant's options
    theirs: Callable[..., jax.Array]
    expected: Callable[[np.ndarray], np.ndarray]  # from and to the ranks' values, stacked
    variants: Mapping[str, Variant] = dataclasses.field(default_factory=lambda: {"": Variant()})
    rounding: float = 0  # a tolerance for both sides
    bus_bytes: Callable[[int, int], float] | None = None  # from a rank's bytes and the ranks
    collective: bool = True
    multiplies: bool = False  # it takes a matrix too
    experts: int = 0  # it takes that many matrices instead
    scatters: bool = False
    dtype: np.dtype = DTYPE

    def with_its_dtype(self) -> contextlib.AbstractContextManager[Any]:
        return jax.enable_x64() if self.dtype.itemsize >= 8 else contextlib.nullcontext()


def operands(case: Case, ranks: int, size: int) -> list[np.ndarray]:
    """About `size` bytes per rank. A matmul's matrix i rotates the columns by i + 1."""
    width = 4096 if size >= 1 << 20 and jax.default_backend() == "gpu" else 256
    step = ranks if case.scatters else 1
    rows = max(size // case.dtype.itemsize // width // step, 1) * step
    drawn = np.random.default_rng(0).integers(-3, 4, (ranks, rows, width), np.int8)
    values = (drawn + 1j * drawn[..., ::-1] if case.dtype.kind == "c" else drawn).astype(case.dtype)
    if not case.multiplies:
        return [values]
    shifts = [np.roll(np.eye(width, dtype=DTYPE), i + 1, 1) for i in range(case.experts or 1)]
    matrices = np.stack(shifts) if case.experts else shifts[0]
    return [values, np.broadcast_to(matrices, (ranks, *matrices.shape))]


def _unit(x: Any) -> Any:
    return x / ((x * x).mean(-1, keepdims=True) + 1e-6) ** 0.5


def _per_token(x: Any) -> Any:
    return x / (abs(x).max(-1, keepdims=True) / 448)


def _scatter_with_lax(x: jax.Array) -> jax.Array:
    return lax.psum_scatter(x, AXIS, tiled=True)


def _gather_with_lax(x: jax.Array) -> jax.Array:
    return lax.all_gather(x, AXIS, tiled=True)


def _ragged(x: jax.Array, **options: Any) -> jax.Array:
    """An all-to-all, with two slices for each rank."""
    ranks = lax.axis_size(AXIS)
    rows = len(x) // ranks
    sizes = jnp.array([rows // 3, rows - rows // 3] * ranks, jnp.int32)
    starts = sizes.cumsum(dtype=jnp.int32) - sizes
    tables = starts, sizes, starts % rows + rows * lax.axis_index(AXIS), sizes
    return jr.ragged_all_to_all(x, jnp.zeros_like(x), *tables, axis_name=AXIS, **options)


def _experts(x: jax.Array, **options: Any) -> jax.Array:
    """Sends each token to two experts. Those of rank r multiply it by r + 1."""
    count = _EXPERTS * lax.axis_size(AXIS)
    chosen = jnp.arange(2 * len(x)).reshape(2, -1).T % count
    tokens, routing = jr.moe_dispatch(x, chosen, AXIS, num_experts=count, **options)
    outputs = tokens * (lax.axis_index(AXIS) + 1).astype(x.dtype)
    weights = 0.5 / (chosen // _EXPERTS + 1).astype(float)
    return jr.moe_combine(outputs, weights, routing, AXIS, **options)


def _of_experts(rows: int) -> np.ndarray:
    """The expert of each row. The later ones get more."""
    return (np.sqrt(np.arange(rows) / rows) * _EXPERTS).astype(np.int32)


def _group_sizes(x: jax.Array) -> jax.Array:
    return jnp.array(np.bincount(_of_experts(len(x)), minlength=_EXPERTS), np.int32)


def _rotated_by_experts(xs: np.ndarray) -> np.ndarray:
    experts = _of_experts(xs.shape[1])
    return np.hstack([np.roll(xs[:, experts == i], i + 1, -1) for i in range(_EXPERTS)])


def _collective(spec: CollectiveSpec) -> Case:
    """With a variant for each algorithm and for host memory. The all-reduce has its codecs too."""
    variants = {name: Variant({"algorithm": name}) for name in spec.algorithms}
    variants["host"] = Variant(transport="host")
    if spec is ALL_REDUCE:
        variants[LOSSLESS] = Variant({"compression": LOSSLESS})
        variants |= {
            name: Variant({"compression": name}, c.tolerance) for name, c in CODECS.items()
        }
    else:
        variants = {"": Variant()} | variants

    def call(module: Any, x: jax.Array, **options: Any) -> jax.Array:
        arguments = spec.example_arguments(lax.axis_size(AXIS))
        return getattr(module, spec.function)(x, AXIS, **arguments, **options)

    return Case(
        spec.function,
        functools.partial(call, jr),
        functools.partial(call, lax),
        spec.reference,
        variants,
        bus_bytes=spec.bytes_sent,
        scatters=spec.operand_has_ranks,
    )


PSUM = _collective(ALL_REDUCE)

CASES = [
    PSUM,
    Case(
        "pmean",
        lambda x, **options: jr.pmean(x, AXIS, **options),
        lambda x: lax.pmean(x, AXIS),
        lambda xs: ALL_REDUCE.reference(xs) / len(xs),
        rounding=0.01,
        bus_bytes=ALL_REDUCE.bytes_sent,
    ),
    *(
        dataclasses.replace(PSUM, name=f"psum_{dtype}", variants={"": Variant()}, dtype=dtype)
        for dtype in map(np.dtype, ("float64", "complex128", "int8"))
    ),
    *(_collective(spec) for spec in COLLECTIVES if spec is not ALL_REDUCE),
    Case(
        "ragged_all_to_all",
        _ragged,
        lambda x: lax.all_to_all(x, AXIS, 0, 0, tiled=True),
        ALL_TO_ALL.reference,
        bus_bytes=ALL_TO_ALL.bytes_sent,
        scatters=True,
    ),
    Case(
        "moe",
        _experts,
        functools.partial(_experts, implementation="xla"),
        lambda xs: xs,
        rounding=0.01,
    ),
    Case(
        "barrier",
        lambda x, **_: jr.barrier(x, AXIS),
        lambda x: xla_fallback.barrier([x], ReplicaGroups.over("barrier", AXIS))[0],
        lambda xs: xs,
    ),
    Case(
        "all_gather_matmul",
        lambda x, w, **options: jr.all_gather_matmul(x, w, AXIS, **options),
        lambda x, w: _gather_with_lax(x) @ w,
        lambda xs: np.roll(ALL_GATHER.reference(xs), 1, -1),
        multiplies=True,
    ),
    Case(
        "matmul_psum_scatter",
        lambda x, w, **options: jr.matmul_psum_scatter(x, w, AXIS, **options),
        lambda x, w: _scatter_with_lax(x @ w),
        lambda xs: np.roll(REDUCE_SCATTER.reference(xs), 1, -1),
        multiplies=True,
        scatters=True,
    ),
    Case(
        "async_input_matmul",
        lambda x, w, **_: jr.async_input_matmul(x, w, jnp.ones(1, jnp.uint32)),
        jnp.dot,
        lambda xs: np.roll(xs, 1, -1),
        collective=False,
        multiplies=True,
    ),
    Case(
        "ragged_dot",
        lambda x, w, **options: jr.ragged_dot(x, w, _group_sizes(x), **options),
        lambda x, w: lax.ragged_dot(x, w, _group_sizes(x)),
        _rotated_by_experts,
        collective=False,
        multiplies=True,
        experts=_EXPERTS,
    ),
    Case(
        "psum_rms_norm",
        lambda x, **options: jr.psum_rms_norm(x, x, jnp.ones(x.shape[-1]), AXIS, **options)[0],
        lambda x: _unit((lax.psum(x, AXIS) + x).astype(np.float32)).astype(x.dtype),
        lambda xs: _unit(ALL_REDUCE.reference(xs) + xs.astype(np.float32)),
        rounding=0.01,
        bus_bytes=ALL_REDUCE.bytes_sent,
    ),
    Case(
        "quantize_fp8",
        lambda x, **options: jr.quantize_fp8(x, axis=-1, **options)[0],
        lambda x: _per_token(x.astype(np.float32)).astype(jnp.float8_e4m3fn),
        lambda xs: _per_token(xs.astype(np.float32)),
        rounding=0.06,
        collective=False,
    ),
]
