"""`jaxreduce.psum` beside `lax.psum` on CPU devices."""

import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

CALLS_BY_SIZE = {4 << 10: 100, 1 << 20: 20, 16 << 20: 4}


def chain(psum: Callable[..., jax.Array], mesh: Mesh, calls: int) -> Callable[..., jax.Array]:
    def body(x: jax.Array) -> jax.Array:
        return lax.fori_loop(0, calls, lambda _, y: psum(y, "i") * (1 / mesh.size), x)

    return jax.jit(
        jax.shard_map(body, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    )


def microseconds(ranks: int, size: int) -> list[float]:
    """The median time a call of ours and of lax, which take turns."""
    mesh, calls = Mesh(np.array(jax.devices("cpu")[:ranks]), ("i",)), CALLS_BY_SIZE[size]
    values = np.random.default_rng(0).integers(-16, 16, (ranks, size // 4)).astype(np.float32)
    x = jax.device_put(values, NamedSharding(mesh, P("i")))
    ours = chain(lambda y, axis: jr.psum(y, axis, implementation="native"), mesh, calls)
    times: dict[Callable[..., jax.Array], list[float]] = {
        ours: [],
        chain(lax.psum, mesh, calls): [],
    }
    for run in times:
        assert (np.asarray(run(x)) == values.mean(0)).all()
    for _ in range(11):
        for run, samples in times.items():
            start = time.perf_counter()
            run(x).block_until_ready()
            samples.append((time.perf_counter() - start) / calls * 1e6)
    return [statistics.median(samples) for samples in times.values()]


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 8)
    print(f"jax {jax.__version__}; float32; microseconds per call")
    print("ranks      KiB jaxreduce  lax.psum speedup")
    speedups = []
    for ranks in (2, 8):
        for size in CALLS_BY_SIZE:
            ours, theirs = microseconds(ranks, size)
            speedups.append(theirs / ours)
            print(f"{ranks:5} {size >> 10:8} {ours:9.0f} {theirs:9.0f} {speedups[-1]:6.2f}x")
    print(f"geometric mean {statistics.geometric_mean(speedups):.2f}x")


if __name__ == "__main__":
    main()
