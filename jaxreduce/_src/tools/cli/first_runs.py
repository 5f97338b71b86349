"""Programs in which XLA loads code or builds a graph while collectives are under way.

A driver can deadlock in those, and only in a process that has not loaded that code yet.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.tools.cli.runner import WrongResultError, outcome_of

AXES = ("rows", "columns")
_WIDTH = 256
_HEIGHT = 8  # a small sum waits on few SMs, and leaves a shared GPU room for a peer's matmul
_FUSED_HEIGHT = 2048  # a smaller sum is not fused
_TURNS = 4
_RUNS = 4  # the last two are warm

Sum = Callable[[jax.Array, Any], jax.Array]


@dataclasses.dataclass(frozen=True)
class Program:
    name: str
    rows: int  # of its mesh
    function: Callable[[Sum, jax.Array], jax.Array]
    expected: Callable[[np.ndarray], np.ndarray]  # from the values, stacked as the mesh is


def _rotate(x: jax.Array, dtype: Any) -> jax.Array:
    """Moves the columns by one, exactly, with a matmul. Each dtype needs other kernels."""
    shift = np.roll(np.eye(_WIDTH, dtype=dtype), 1, 1)
    return jnp.dot(x.astype(dtype), shift).astype(x.dtype)


def _matmuls(psum: Sum, x: jax.Array) -> jax.Array:
    return _rotate(psum(_rotate(x, jnp.bfloat16), AXES), jnp.float32)


def _scan(psum: Sum, x: jax.Array) -> jax.Array:
    def turn(total: jax.Array, _: None) -> tuple[jax.Array, None]:
        for _repeat in range(3):  # enough for XLA to make a graph of it
            total = psum(jnp.roll(total, 1, -1) + x, AXES) % 7
        return total, None

    return lax.scan(turn, x, length=_TURNS)[0]


def _scan_in_numpy(xs: np.ndarray) -> np.ndarray:
    total = xs
    for _ in range(3 * _TURNS):
        total = (np.roll(total, 1, -1) + xs).sum((0, 1), keepdims=True) % 7
    return total


def _both_axes(psum: Sum, x: jax.Array) -> jax.Array:
    return psum(_rotate(psum(x, "columns"), jnp.float16) * x, "rows")


PROGRAMS = [
    Program("matmul, psum, matmul", 1, _matmuls, lambda xs: np.roll(xs.sum((0, 1)), 2, -1)),
    Program("psum in a scan", 1, _scan, _scan_in_numpy),
    Program(
        "psum on a 2-D mesh",
        2,
        _both_axes,
        lambda xs: (np.roll(xs.sum(1, keepdims=True), 1, -1) * xs).sum(0),
    ),
]


def check(program: Program, ranks: int) -> str:
    """Runs it on that many devices, on the kernels if they can run. Returns what ran."""
    mesh, xs, operand = _operand(program.rows, ranks, _HEIGHT, np.float32)
    try:
        function = _jit(program.function, mesh, functools.partial(jr.psum, implementation="native"))
        lowered = function.lower(operand)
    except ValueError:
        function = _jit(program.function, mesh, jr.psum)
        lowered = function.lower(operand)
    row = jr.explain(function, operand)[0]

    # XLA loads its own matmuls before a run, but cuBLAS loads at its first call.
    _run(lowered.compile({"xla_gpu_enable_triton_gemm": False}), operand, program.expected(xs))
    return outcome_of(row)


def check_fused(ranks: int) -> str:
    """The same for a matmul and its `lax.psum`, of which `enable` makes one call."""
    mesh, xs, operand = _operand(1, ranks, _FUSED_HEIGHT, jnp.bfloat16)
    lowered = _jit(lambda psum, x: psum(_rotate(x, x.dtype), AXES), mesh, lax.psum).lower(operand)
    return _check_enabled(lowered, operand, np.roll(xs.astype(np.float32).sum((0, 1)), 1, -1))


def check_fused_small_sum(ranks: int) -> str:
    """The same for a matmul of a few tokens, its sum, and a reduction along the rows."""
    mesh, xs, operand = _operand(1, ranks, _HEIGHT, jnp.bfloat16)
    weights = np.roll(np.eye(_WIDTH, dtype=xs.dtype), 1, 1)

    def centred(total: Any) -> Any:
        wide = total.astype(np.float32)
        return wide - wide.sum(-1, keepdims=True) / _WIDTH

    lowered = _jit(lambda psum, x: centred(psum(x @ weights, AXES)), mesh, lax.psum).lower(operand)
    return _check_enabled(lowered, operand, centred(np.roll(xs.sum((0, 1)), 1, -1)))


def _check_enabled(lowered: Any, operand: jax.Array, expected: np.ndarray) -> str:
    try:
        with jr.enable(tune=False, implementation="native"):
            compiled = lowered.compile()
    except ValueError as error:  # XLA then runs such programs
        return str(error).removeprefix("jaxreduce: ")
    _run(compiled, operand, expected)
    (row,) = jr.explain(compiled)
    return outcome_of(row) + ", fused" * bool(row.fused)


def _operand(rows: int, ranks: int, height: int, dtype: Any) -> tuple[Mesh, np.ndarray, jax.Array]:
    mesh = Mesh(np.reshape(jax.devices()[:ranks], (rows, -1)), AXES)
    shape = (*mesh.devices.shape, height, _WIDTH)
    xs = np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)
    return (
        mesh,
        xs,
        jax.make_array_from_callback(shape, NamedSharding(mesh, P(*AXES)), xs.__getitem__),
    )


def _run(compiled: Any, operand: jax.Array, expected: np.ndarray) -> None:
    expected = np.broadcast_to(expected, operand.shape)
    for run in range(1, _RUNS + 1):
        result = jax.block_until_ready(compiled(operand))
        jr.check()
        for shard in result.addressable_shards:
            if not np.array_equal(shard.data, expected[shard.index]):
                raise WrongResultError(f"run {run} is wrong on device {shard.device.id}")


def _jit(function: Callable[[Sum, jax.Array], jax.Array], mesh: Mesh, psum: Sum) -> Any:
    def on_rank(x: jax.Array) -> jax.Array:
        return function(psum, x[0, 0])[None, None]

    spec = P(*AXES)
    return jax.jit(
        jax.shard_map(on_rank, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=False)
    )
