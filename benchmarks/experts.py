"""Dispatch and combine, and a whole expert-parallel layer, beside their forms in plain JAX."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from plain_experts import AXIS, Dispatched, by_all_to_all, by_gather

import jaxreduce as jr
from jaxreduce._src.tools.tables import format_table

ROWS = jax.P(AXIS)

Form = Callable[[jax.Array, jax.Array, int, int], Dispatched]


def ours(x: jax.Array, experts: jax.Array, count: int, capacity: int) -> Dispatched:
    options: dict[str, Any] = {"axis_name": AXIS, "implementation": "native"}
    tokens, routing = jr.moe_dispatch(x, experts, num_experts=count, capacity=capacity, **options)
    return (
        tokens,
        routing.group_sizes,
        functools.partial(jr.moe_combine, routing=routing, **options),
    )


FORMS: dict[str, Form] = {"jaxreduce": ours, "gather": by_gather, "all-to-all": by_all_to_all}


def on_ranks(function: Callable[..., Any], in_specs: Any = ROWS) -> Any:
    return jax.shard_map(function, in_specs=in_specs, out_specs=ROWS)


def normal(seed: int, *shape: int, spec: Any = ROWS) -> jax.Array:
    return jax.random.normal(jax.random.key(seed), shape, jnp.bfloat16, out_sharding=spec)


def microseconds(programs: Sequence[Any], *args: Any, runs: int = 1) -> list[float]:
    """Each program's median time for a run. They take turns."""
    times: list[list[float]] = [[] for _ in programs]
    for _ in range(2 + 7):  # the first runs record graphs
        for program, samples in zip(programs, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready([program(*args) for _ in range(runs)])
            samples.append(time.perf_counter() - start)
    jr.check()
    return [statistics.median(samples[2:]) / runs * 1e6 for samples in times]


def assert_close(actual: Any, expected: Any) -> None:
    def squares(x: jax.Array) -> float:
        return float((x.astype(jnp.float32) ** 2).sum())

    for x, y in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert squares(x - y) <= 0.05**2 * squares(y)


def memory_rate(size: int) -> float:
    """The bytes that an elementwise kernel reads and writes in a microsecond."""
    with jax.set_mesh(None):
        negate = jax.jit(lambda x: lax.fori_loop(0, 20, lambda _, y: -y, x), donate_argnums=0)
        state = [jnp.ones(size // 4, jnp.float32)]

        def run() -> jax.Array:
            state[0] = negate(state[0])
            return state[0]

        (time,) = microseconds([run])
    return 2 * 20 * size / time


def round_trip(tokens: int, width: int, capacity: int, rate: float) -> list[Any]:
    """Top 8 of 64 experts, which return their tokens unchanged. Each call has another routing."""
    ranks, count, top_k = jax.device_count(), 64, 8
    calls, unrolled = (100, 5) if tokens <= 128 else (4, 1)
    choices = (
        np.random.default_rng(0).random((ranks * tokens, calls, count), np.float32).argsort(-1)
    )
    x, experts = normal(0, ranks * tokens, width), jax.device_put(choices[..., :top_k], ROWS)

    def chain(form: Form, x: jax.Array, experts: jax.Array) -> jax.Array:
        def call(x: jax.Array, chosen: jax.Array) -> tuple[jax.Array, None]:
            rows, _, combine = form(x, chosen, count, capacity)
            return combine(lax.optimization_barrier(rows), weights), None

        weights = jnp.full_like(experts[:, 0], 1 / top_k, jnp.float32)
        return lax.scan(call, x, experts.swapaxes(0, 1), unroll=unrolled)[0]

    programs = [jax.jit(on_ranks(functools.partial(chain, form))) for form in FORMS.values()]
    for program in programs:
        assert_close(program(x, experts), x)
    times = [time / calls for time in microseconds(programs, x, experts)]
    # A dispatch reads the tokens and writes every row. A combine reads the rows in use.
    limit = ranks * (2 * tokens + capacity + tokens * top_k) * width * 2 / rate
    return [tokens, capacity, *times, min(times[1:]) / times[0], limit / times[0]]


def gated_mlp(x: jax.Array, up: jax.Array, down: jax.Array, dot: Any) -> jax.Array:
    gate, value = jnp.split(dot(x, up), 2, -1)
    return dot(jax.nn.silu(gate) * value, down)


def ragged(
    module: Any, rows: jax.Array, sizes: jax.Array, up: jax.Array, down: jax.Array
) -> jax.Array:
    return gated_mlp(rows, up, down, functools.partial(module.ragged_dot, group_sizes=sizes))


def batched(rows: jax.Array, sizes: jax.Array, up: jax.Array, down: jax.Array) -> jax.Array:
    """Pads each expert's rows to an equal part of the capacity, which they have to fit in."""
    places = jnp.arange(len(rows) // len(sizes))[None]
    ends, starts = sizes.cumsum()[:, None], (sizes.cumsum() - sizes)[:, None]
    index = jnp.where(starts + places < ends, starts + places, len(rows))
    outputs = gated_mlp(rows.at[index].get(mode="fill", fill_value=0), up, down, jnp.matmul)
    return jnp.zeros_like(rows).at[index].set(outputs, mode="drop", unique_indices=True)


def training_step(tokens: int, width: int, hidden: int) -> None:
    """A router, and the top 8 of 64 gated MLPs: the gradients of the weights and of the input.

    The smaller capacity drops no token with this routing, and the larger one with any.
    """
    ranks, count, top_k = jax.device_count(), 64, 8
    small, large = tokens * top_k * 5 // 4, ranks * tokens * top_k
    params = (
        normal(1, width, count, spec=jax.P()) / width**0.5,
        normal(2, count, width, 2 * hidden) / width**0.5,
        normal(3, count, hidden, width) / hidden**0.5,
    )
    x = normal(0, ranks * tokens, width)

    def compile(form: Form, mlps: Any, capacity: int) -> Any:
        def layer(params: Any, x: jax.Array) -> jax.Array:
            router = jr.pvary(params[0], AXIS) if form is ours else params[0]
            logits = jnp.dot(x, router, preferred_element_type=jnp.float32)
            scores, experts = lax.top_k(logits, top_k)
            rows, sizes, combine = form(x, experts, count, capacity)
            return x + combine(mlps(rows, sizes, *params[1:]), jax.nn.softmax(scores))

        mapped = on_ranks(layer, ((jax.P(), ROWS, ROWS), ROWS))
        gradients = jax.grad(lambda *args: (mapped(*args).astype(jnp.float32) ** 2).sum(), (0, 1))
        return jax.jit(gradients).lower(params, x).compile()

    with_jr, with_lax = (functools.partial(ragged, module) for module in (jr, lax))
    programs = {
        ("gather", "padded", small): compile(by_gather, batched, small),
        ("gather", "lax.ragged_dot", small): compile(by_gather, with_lax, small),
        **{("jaxreduce", "jr.ragged_dot", n): compile(ours, with_jr, n) for n in (small, large)},
    }
    with jr.enable():
        programs["gather", "lax.ragged_dot, enabled", small] = compile(by_gather, with_lax, small)
    expected, *others = (jax.block_until_ready(step(params, x)) for step in programs.values())
    for actual in others:
        assert_close(actual, expected)
    times = microseconds([*programs.values()], params, x, runs=4)
    rows = [
        [*name, round(time), times[0] / time] for name, time in zip(programs, times, strict=True)
    ]
    print(format_table(["exchange", "matmul", "capacity", "us", "speedup"], rows))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shrink", type=int, default=1, help="divides the sizes")
    parser.add_argument("--tokens", type=int, nargs="*", default=[1, 128, 4096])
    parser.add_argument("--no-layer", action="store_true")
    args, ranks = parser.parse_args(argv), jax.device_count()
    rate = memory_rate((1 << 30) // args.shrink)
    print(f"{ranks} x {jax.devices()[0].device_kind}; bfloat16; the limit is {rate / 1e3:.0f} GB/s")
    with jax.set_mesh(jax.make_mesh((ranks,), (AXIS,))):
        rows = [
            round_trip(tokens, 7168 // args.shrink, capacity, rate)
            for tokens in args.tokens
            for capacity in (ranks * tokens * 8, tokens * 10)[: 2 if tokens >= 128 else 1]
        ]
        print(format_table(["tokens", "capacity", *FORMS, "speedup", "of the limit"], rows))
        if not args.no_layer:
            training_step(*(length // args.shrink for length in (4096, 2048, 768)))


if __name__ == "__main__":
    main()
