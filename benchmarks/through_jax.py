"""What `jit` and `shard_map` add to the bare kernel, for ranks that share one GPU."""

import statistics
import subprocess
import time
from importlib import resources

import jax
import jax.numpy as jnp
import numpy as np
import plans
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

CALLS = 1000
SIZES = [4 << 10, 64 << 10, 1 << 20]


def bare_microseconds(ranks: int, calls: int) -> np.ndarray:
    command = [resources.files("jaxreduce") / "_bin" / "chain", ranks, calls, *SIZES]
    table = "\n".join(plans.lines())
    output = subprocess.check_output([*map(str, command)], input=table, text=True, timeout=60)
    return np.array(output.split(), float)


def jax_microseconds(mesh: Mesh, size: int, calls: int) -> float:
    def chain(x: jax.Array) -> jax.Array:
        for _ in range(calls):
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
    return statistics.median(times[4:]) / calls * 1e6  # the first runs compile and record graphs


def main() -> None:
    mesh = Mesh(np.array(jax.devices("gpu")), ("i",))
    print(
        f"{mesh.size} x {mesh.devices[0].device_kind}; {CALLS} chained calls; microseconds per call"
    )

    def added(calls: int) -> tuple[np.ndarray, np.ndarray]:
        bare = bare_microseconds(mesh.size, calls)
        return bare, np.array([jax_microseconds(mesh, size, calls) for size in SIZES]) - bare

    # Two lengths tell what a call adds from what the start and the end of a program add.
    (bare, long), (_, short) = added(CALLS), added(CALLS // 4)
    per_call = (4 * long - short) / 3
    print("     KiB    bare   added  by a call  by the program, in all")
    for size, *times in zip(SIZES, bare, long, per_call, (long - per_call) * CALLS, strict=True):
        print("{:8} {:7.2f} {:7.2f} {:10.2f} {:23.0f}".format(size >> 10, *times))


if __name__ == "__main__":
    main()
