"""What `swap_psum` adds to the tracing and lowering of a Flax and Optax step with 200 arrays."""

import gc
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

RANKS, LAYERS, REPEATS = 8, 100, 5


class Model(nn.Module):
    """A kernel and a bias for each layer."""

    widths: tuple[int, ...]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.widths:
            x = jnp.tanh(nn.Dense(width)(x))
        return x


def make_step(model: Model, style: str) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """A step that knows nothing of jaxreduce, and the types of its arguments."""
    optimizer = optax.adam(1e-3)
    batch = jax.ShapeDtypeStruct((4 * RANKS, 16), jnp.float32)
    params = jax.eval_shape(model.init, jax.random.key(0), batch)
    state = jax.eval_shape(optimizer.init, params)
    specs = jax.tree.map(
        lambda x: P("data") if style == "FSDP" and x.ndim else P(), (params, state)
    )

    def loss(params: Any, batch: jax.Array) -> jax.Array:
        if style == "FSDP":
            params = lax.all_gather(params, "data", tiled=True)
        outputs: Any = model.apply(params, batch)
        return lax.pmean(jnp.mean(outputs**2), "data")

    def step(params: Any, state: Any, batch: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, batch)
        if style == "unchecked":
            gradients = lax.pmean(gradients, "data")
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    sharded = jax.shard_map(
        step,
        mesh=jax.sharding.Mesh(jax.devices("cpu"), ("data",)),
        in_specs=(*specs, P("data")),
        out_specs=(*specs, P()),
        check_vma=style != "unchecked",
    )
    return sharded, (params, state, batch)


def lower(step: Callable[..., Any], args: tuple[Any, ...]) -> tuple[float, int]:
    """Seconds of CPU time from empty caches, and the number of native calls."""
    jax.clear_caches()
    gc.collect()
    start = time.process_time()
    lowered = jax.jit(step).lower(*args)
    seconds = time.process_time() - start
    return seconds, len(re.findall("custom_call @jaxreduce", lowered.as_text()))


def main() -> None:
    jax.config.update("jax_num_cpu_devices", RANKS)
    print(f"jax {jax.__version__}; {2 * LAYERS} arrays; median seconds of CPU time")
    print("step      shapes compression   lax swapped ratio native calls")
    alike, distinct = Model((64,) * LAYERS), Model(tuple(range(8, 401, 8)) * 2)
    cases: list[tuple[str, Model, Any]] = [
        ("checked", alike, None),
        ("checked", alike, "q8"),
        ("checked", distinct, None),
        ("unchecked", alike, None),
        ("FSDP", alike, None),
        ("FSDP", distinct, None),
    ]
    for style, model, compression in cases:
        step, args = make_step(model, style)
        plain, swapped = [], []
        for _ in range(REPEATS):
            plain.append(lower(step, args)[0])
            seconds, calls = lower(jr.swap_psum(step, compression=compression), args)
            swapped.append(seconds)
        shapes = len({x.shape for x in jax.tree.leaves(args[0])})
        before, after = statistics.median(plain), statistics.median(swapped)
        print(
            f"{style:9} {shapes:6} {compression or 'none':>11} {before:5.2f} {after:7.2f} "
            f"{after / before:4.2f}x {calls:12}",
            flush=True,
        )


if __name__ == "__main__":
    main()
