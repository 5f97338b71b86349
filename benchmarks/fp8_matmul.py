"""`all_gather_matmul` with `fp8=True`, quantization included, beside our bfloat16 one.

On one GPU, run it in tests/split_gpu/run.sh.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import loops
import numpy as np
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.tools.tables import format_table

# Of the gathered tokens and of a rank's weights.
SHAPES = [(8192, 8192, 3584), (4096, 4096, 4096), (8192, 8192, 1280), (2048, 8192, 7168)]


def multiply(x: jax.Array, ws: Any, *, fp8: bool, transposed: bool) -> jax.Array:
    return jr.all_gather_matmul(x, ws[1].T if transposed else ws[0], "i", fp8=fp8)


def measure(m: int, k: int, n: int) -> list[float]:
    """FP8 is timed on weights `[k, n]`, which it has to transpose, and on weights `[n, k]`."""
    specs = P("i"), P(None, "i")
    args: list[Any] = [
        jax.device_put(jax.random.normal(jax.random.key(i), shape, jnp.bfloat16), specs[i])
        for i, shape in enumerate([(m, k), (k, n * jax.device_count())])
    ]
    args[1], versions = (args[1], args[1].T), []
    for fp8, transposed in ((False, False), (True, False), (True, True)):
        sharded = jax.shard_map(
            functools.partial(multiply, fp8=fp8, transposed=transposed),
            in_specs=(specs[0], (specs[1], P("i"))),
            out_specs=specs[1],
        )
        versions.append(jax.jit(sharded).lower(*args).compile())
        assert "jaxreduce_all_gather_matmul" in (versions[-1].as_text() or "")
    plain, *coded = (np.asarray(version(*args))[::61].astype(np.float32) for version in versions)
    error = max(float(np.linalg.norm(y - plain) / np.linalg.norm(plain)) for y in coded)
    assert error < 0.05, error
    slow, *fast = loops.seconds_in_a_loop([functools.partial(f, *args) for f in versions])
    return [m, k, n, round(1e6 * slow), *(slow / time for time in fast), error]


if __name__ == "__main__":
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}")
    with jax.set_mesh(Mesh(np.array(jax.devices()), ("i",))):
        rows = [measure(*shape) for shape in SHAPES]
    print(format_table(["M", "K", "N", "bfloat16 us", "speedup", "from [n, k]", "error"], rows))
