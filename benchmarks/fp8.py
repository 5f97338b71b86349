"""`quantize_fp8` beside XLA's fused code for the same formula, and beside a copy."""

import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxreduce as jr

ON_GPU = jax.default_backend() == "gpu"
SHAPES = [(16, 8192), (512, 4096), (8192, 8192), (32768, 8192), (8192, 28672)][: 5 if ON_GPU else 3]
# The arguments, and the bytes that a value has to move.
MODES: dict[str, tuple[dict[str, Any], int]] = {
    "static": ({"scale": 0.01}, 3),
    "per tensor": ({}, 5),
    "per token": ({"axis": -1}, 3),
}


def with_xla(x: jax.Array, scale: Any = None, axis: int | None = None) -> tuple[jax.Array, Any]:
    """As a user would write it: faster than implementation="xla", which is exact."""
    if scale is None:
        amax = abs(x).max(axis, keepdims=axis is not None).astype(jnp.float32)
        scale = jnp.maximum(amax / 448, 1 / (448 * 512))
    scaled = x.astype(jnp.float32) * (1 / scale) if axis is None else x.astype(jnp.float32) / scale
    return jnp.clip(scaled, -448, 448).astype(jnp.float8_e4m3fn), scale


def microseconds(function: Callable[[jax.Array], Any], x: jax.Array) -> float:
    """The median time: of the kernels on a GPU, and of the whole call on a CPU."""
    if ON_GPU:
        from jax.experimental.mosaic.gpu import profiler

        times: Any = profiler.measure(function, iterations=15)(x)[1]
        return statistics.median(times) * 1e3
    jitted, times = jax.jit(function), []
    for _ in range(8):
        start = time.perf_counter()
        jax.block_until_ready(jitted(x))
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:]) * 1e6


def main() -> None:
    inputs = [jax.random.normal(jax.random.key(0), shape, jnp.bfloat16) for shape in SHAPES]
    words = jnp.ones(inputs[-1].size // 2, jnp.uint32)
    copy = 2 * words.nbytes / microseconds(jnp.invert, words)
    kind = jax.devices()[0].device_kind
    print(f"{kind}; bfloat16; microseconds. A copy moves {copy / 1e3:.0f} GB/s.")
    print("shape           mode        jaxreduce       XLA  speedup  of the copy's rate")
    for x in inputs:
        for name, (mode, moved) in MODES.items():
            ours = functools.partial(jr.quantize_fp8, **mode, implementation="native")
            theirs = functools.partial(with_xla, **mode)
            # XLA's division is approximate, so a few of its codes may differ.
            codes = [np.asarray(jax.jit(f)(x)[0]).view(np.uint8) for f in (ours, theirs)]
            assert (codes[0] != codes[1]).mean() < 0.01
            own, other = microseconds(ours, x), microseconds(theirs, x)
            print(
                f"{x.shape!s:15} {name:11} {own:9.1f} {other:9.1f} {other / own:7.2f}x "
                f"{moved * x.size / own / copy:5.0%}"
            )


if __name__ == "__main__":
    main()
