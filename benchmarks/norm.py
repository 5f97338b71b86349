"""`psum_rms_norm` with FP8, beside our `psum` followed by XLA's norm and quantization."""

import functools
import itertools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from fp8 import with_xla
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

CALLS = 25  # in one turn of the loop
TURNS = 80 if jax.default_backend() == "gpu" else 1


def fused(x: jax.Array, residual: jax.Array, weight: jax.Array) -> Any:
    return jr.psum_rms_norm(x, residual, weight, "i", fp8=True, implementation="native")


def in_steps(x: jax.Array, residual: jax.Array, weight: jax.Array) -> Any:
    total = jr.psum(x, "i", implementation="native") + residual
    wide = total.astype(jnp.float32)
    normed = wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * weight
    return with_xla(normed.astype(x.dtype), axis=-1), total


def chain(step: Callable[..., Any], x: jax.Array) -> Any:
    """The total is the next input. The residual takes back what the other ranks add."""
    weight, residual = x[0], x * (1 - lax.axis_size("i"))

    def turn(_: int, last: Any) -> Any:
        total, results = last[1], []
        for _ in range(CALLS):
            # As in a model, a call can't begin before the last one's norm is done.
            normed, total = lax.optimization_barrier(step(total, residual, weight))
            results.append(normed)
        return jr.barrier(results, "i")[-1], total  # so that XLA can drop none of them

    return lax.fori_loop(0, TURNS, turn, step(x, residual, weight))[0]


def microseconds(ranks: int, tokens: int, width: int) -> list[float]:
    """The median time a call of each side. They take turns."""
    mesh = Mesh(np.array(jax.devices()[:ranks]), ("i",))
    values = np.random.default_rng(0).integers(-8, 9, (tokens, width)).astype(jnp.bfloat16)
    x = jax.device_put(np.tile(values, (ranks, 1)), NamedSharding(mesh, P("i")))
    spec: dict[str, Any] = {
        "mesh": mesh,
        "in_specs": P("i"),
        "out_specs": P("i"),
        "check_vma": False,
    }
    sides = [jax.jit(jax.shard_map(functools.partial(chain, f), **spec)) for f in (fused, in_steps)]
    wide = values.astype(np.float32)
    exact = wide / np.sqrt(np.mean(wide**2, -1, keepdims=True)) * wide[0]
    for side in sides:
        q, scale = jax.device_get(side(x))
        error = (q.astype(np.float32) * scale).reshape(ranks, tokens, width) - exact
        assert np.sqrt(np.mean(error**2) / np.mean(exact**2)) < 0.04  # FP8 itself has 0.027
    times: list[list[float]] = [[], []]
    for _, (side, samples) in itertools.product(range(9), zip(sides, times, strict=True)):
        start = time.perf_counter()
        jax.block_until_ready(side(x))
        samples.append(time.perf_counter() - start)
    return [statistics.median(samples[2:]) / (TURNS * CALLS + 1) * 1e6 for samples in times]


def main() -> None:
    print(f"{jax.devices()[0].device_kind}; bfloat16; microseconds per call")
    print("ranks tokens  width    fused in steps  speedup")
    for ranks, width, tokens in itertools.product((2, 4, 8), (4096, 8192), (1, 8, 32)):
        if ranks <= jax.device_count():
            own, other = microseconds(ranks, tokens, width)
            print(f"{ranks:5} {tokens:6} {width:6} {own:8.2f} {other:8.2f} {other / own:7.2f}x")


if __name__ == "__main__":
    main()
