"""What `jit` and `shard_map` add to the bare kernel, for ranks that share one GPU."""

import statistics
import subprocess
import time
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

CALLS = 1000
SIZES = [4 << 10, 64 << 10, 1 << 20]


def bare_microseconds(ranks: int) -> list[float]:
    command = [resources.files("jaxreduce") / "_bin" / "chain", ranks, CALLS, *SIZES]
    return list(map(float, subprocess.check_output(list(map(str, command)), timeout=60).split()))


def jax_microseconds(mesh: Mesh, size: int) -> float:
    def chain(x: jax.Array) -> jax.Array:
        for _ in range(CALLS):
            x = jr.pmean(x, "i", implementation="native")  # a sum would overflow
        return x

    values = np.random.default_rng(0).integers(-16, 16, (mesh.size, size // 2))
    x = jax.device_put(values.astype(jnp.bfloat16).ravel(), NamedSharding(mesh, P("i")))
    run = jax.jit(
        jax.shard_map(chain, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    )
    times = []
    for _ in range(15):
        start = time.perf_counter()
        run(x).block_until_ready()
        times.append(time.perf_counter() - start)
    assert (np.asarray(run(x)).reshape(values.shape) == values.mean(0)).all()
    return statistics.median(times[4:]) / CALLS * 1e6  # the first runs compile and record graphs


def main() -> None:
    mesh = Mesh(np.array(jax.devices("gpu")), ("i",))
    print(
        f"{mesh.size} x {mesh.devices[0].device_kind}; {CALLS} chained calls; microseconds per call"
    )
    print("     KiB    bare through JAX   added")
    for size, bare in zip(SIZES, bare_microseconds(mesh.size), strict=True):
        through = jax_microseconds(mesh, size)
        print(f"{size >> 10:8} {bare:7.2f} {through:11.2f} {through - bare:7.2f}")


if __name__ == "__main__":
    main()
