"""Chains of `lax.psum` under `jr.enable` and without it, and the host's time for a warm step.

With `NVLINK=1 tests/split_gpu/run.sh`, the peer is XLA's own kernels. At 4 ranks those hang above
64 KiB, so give the largest size in KiB as an argument.
"""

import functools
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import loops
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model_trial import what_xla_uses

import jaxreduce as jr

CALLS, UNROLLED = 256, 64
KIBS = [base << shift for shift in range(11) for base in (4, 6)][:-1]
SUMS_IN_A_STEP, STEPS = 8, 2000


def mean(x: jax.Array) -> jax.Array:
    return lax.psum(x, "i") * (1 / lax.axis_size("i"))


def chain(link: Callable[[jax.Array], jax.Array], calls: int, mesh: Mesh) -> Any:
    def body(x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, calls, lambda _, x: link(x), x, unroll=UNROLLED)

    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    )


def operand(mesh: Mesh, kib: int) -> jax.Array:
    values = np.random.default_rng(0).integers(-16, 16, (mesh.size, kib * 512))
    return jax.device_put(values.astype(jnp.bfloat16), NamedSharding(mesh, P("i")))


def sweep(mesh: Mesh, largest: int) -> None:
    print("     KiB     XLA uses   XLA us  ours us  speedup  algorithm")
    speedups = []
    for kib in (kib for kib in KIBS if kib <= largest):
        x = operand(mesh, kib)
        lowered = chain(mean, CALLS, mesh).lower(x)
        theirs = lowered.compile()
        with jr.enable():
            ours = lowered.compile()
        for version in theirs, ours:
            assert (np.asarray(version(x)) == np.asarray(x, np.float32).mean(0)).all()
        seconds = loops.seconds_in_a_loop([functools.partial(f, x) for f in (theirs, ours)], 0.02)
        before, after = (1e6 * time / CALLS for time in seconds)
        speedups.append(before / after)
        print(
            f"{kib:8} {what_xla_uses(theirs):>12} {before:8.2f} {after:8.2f} "
            f"{speedups[-1]:7.2f}x  {jr.explain(ours)[0].algorithm or 'xla'}",
            flush=True,
        )
    print(f"The geometric mean is {statistics.geometric_mean(speedups):.2f}x.")


def host_microseconds(step: Any, x: jax.Array) -> float:
    """Until a call returns. The devices are idle at its start, so it never waits for them."""
    times = []
    for _ in range(STEPS):
        start = time.perf_counter()
        result = step(x)
        times.append(time.perf_counter() - start)
        result.block_until_ready()
    return 1e6 * statistics.median(times)


def host_times(mesh: Mesh) -> None:
    def alone(x: jax.Array) -> jax.Array:
        """As many kernels as `mean` has."""
        return lax.optimization_barrier(lax.optimization_barrier(jnp.roll(x, 1)) * 0.5)

    x = operand(mesh, 16)
    versions = {"without collectives": alone, "with XLA's": mean, "under enable": mean}
    steps = {name: chain(link, SUMS_IN_A_STEP, mesh) for name, link in versions.items()}
    rounds: dict[str, list[float]] = {name: [] for name in steps}
    for name in [*steps] * 3:
        with jr.enable() if name == "under enable" else jr.disable():
            rounds[name].append(host_microseconds(steps[name], x))
    times = ", ".join(f"{min(times):.1f} us {name}" for name, times in rounds.items())
    print(f"The host's time for a step with {SUMS_IN_A_STEP} sums: {times}.")


if __name__ == "__main__":
    devices = Mesh(np.array(jax.devices()), ("i",))
    print(f"jax {jax.__version__}; {devices.size} x {jax.devices()[0].device_kind}; bfloat16")
    host_times(devices)
    sweep(devices, int(sys.argv[1]) if sys.argv[1:] else KIBS[-1])
