"""The matmul of a fused small sum, alone on one whole GPU, beside XLA's and beside a copy.

Each side replays a CUDA graph of calls, which take turns with so many weights that none are cached.
Both matmuls end with a rounded product, so ours includes XLA's sum of its parts.
"""

import argparse
import concurrent.futures
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import loops
import numpy as np
from jax import lax

from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.planning import fused_sums
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.runtime import backends
from jaxreduce._src.tools.tables import format_table

# Tokens, k, n and the weights' type.
SHAPES = [
    *((m, 4096, 2048, "bfloat16") for m in (1, 8, 64)),
    *((m, 4096, 3584, "bfloat16") for m in (1, 8, 32, 64)),
    *((8, 3584, 8192, "bfloat16"), (8, 8192, 7168, "bfloat16"), (16, 2880, 5760, "float16")),
    *((8, 4096, 4096, "int8"), (64, 4096, 7168, "int8"), (1, 4096, 32768, "bfloat16")),
]
CALLS, TURNS, BYTES_IN_TURN = 48, 20, 380e6
IN_ORDER = {"xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"}


def parts(x: jax.Array, w: jax.Array) -> jax.Array:
    splits = fused_sums.splits(len(w), w.shape[1:], jax.devices()[0].core_count)
    result = jax.ShapeDtypeStruct((splits, len(x), w.shape[1]), np.float32)
    tables: dict[str, Any] = {"parts": np.int32(0), "terms": np.int32([1, 2, -1])}
    call = custom_calls.describe("skinny_matmul", Native("cuda"), [x, w], [result], **tables)
    return call.emit(x, w)[0]


def ours(x: jax.Array, w: jax.Array) -> jax.Array:
    return parts(x, w).sum(0).astype(x.dtype)


def theirs(x: jax.Array, w: jax.Array) -> jax.Array:
    return x @ w.astype(x.dtype)


def copy(x: jax.Array, w: jax.Array) -> jax.Array:
    """It reads half of the weights and writes as much, so it moves as many bytes."""
    return w[: len(w) // 2] + x[0, 0].astype(w.dtype)


def prepare(m: int, k: int, n: int, dtype: str) -> list[Callable[[], Any]]:
    first, *keys = jax.random.split(jax.random.key(0), 1 + CALLS)
    count = math.ceil(BYTES_IN_TURN / (k * n * jnp.dtype(dtype).itemsize))
    x = jax.random.normal(first, (m, k), "bfloat16" if dtype == "int8" else dtype)
    ws = [(8 * jax.random.normal(key, (k, n))).astype(dtype) for key in keys[:count]]

    def side(function: Callable[..., jax.Array]) -> Callable[[], Any]:
        def turns(x: jax.Array, ws: Sequence[jax.Array]) -> list[jax.Array]:
            def turn(number: Any, _: Any) -> list[jax.Array]:
                # Each has an operand of its own, or XLA would merge them, or make them only once.
                own = [x + jnp.astype((number + i) % CALLS, x.dtype) / 8 for i in range(CALLS)]
                pairs = lax.optimization_barrier([*zip(own, itertools.cycle(ws), strict=False)])
                return [*itertools.starmap(function, pairs)]

            zeros = [jnp.zeros(y.shape, y.dtype) for y in jax.eval_shape(turn, 0, None)]
            return lax.fori_loop(0, TURNS, turn, zeros)

        return functools.partial(jax.jit(turns).lower(x, ws).compile(IN_ORDER), x, ws)

    return [*map(side, (copy, theirs, ours, parts))]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    backends.load("cuda")
    with concurrent.futures.ThreadPoolExecutor() as compilers:
        prepared = [*compilers.map(lambda shape: prepare(*shape), SHAPES)]
    rows = []
    for (m, k, n, dtype), sides in zip(SHAPES, prepared, strict=True):
        expected, actual = (np.asarray(side()[-1], np.float32) for side in sides[1:3])
        assert np.linalg.norm(actual - expected) < 0.01 * np.linalg.norm(expected)
        times = [1e6 * x / CALLS / TURNS for x in loops.seconds_in_a_loop(sides, 0.02)]
        copying, xla, whole, kernel = times
        size = k * n * jnp.dtype(dtype).itemsize / 1e6
        ratios = f"{xla / whole:.2f}x", f"{copying / kernel:.0%}"
        rows.append([m, f"{k} x {n} {dtype}", f"{size:.0f}", *(f"{x:.1f}" for x in times), *ratios])
    names = (
        "tokens",
        "weights",
        "MB",
        "copy",
        "XLA",
        "ours",
        "kernel",
        "speedup",
        "of a copy's rate",
    )
    print(format_table(names, [[*map(str, row)] for row in rows]))


if __name__ == "__main__":
    main()
