"""GPT-2 continues a prompt under automatic sharding, with XLA's collectives and with jaxreduce's.

The model calls no collective. Its weights are sharded, and `jit` does the rest.
"""

import argparse
import functools
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from gpt2_model import Cache, Model, Rank, Shape, Weights
from jax import lax

import jaxreduce as jr

WARM_UP_RUNS, TIMED_RUNS = 2, 5


class Whole(Rank):
    """The layers of `Rank` on whole weights, which need no sums over ranks."""

    def embed(self, tokens: jax.Array) -> jax.Array:
        return self.weights["wte.weight"][tokens]

    def row_parallel(self, name: str, x: jax.Array) -> jax.Array:
        return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]


@functools.partial(jax.jit, static_argnums=(0, 1))
def generate(
    shape: Shape, count: int, weights: Weights, prompt: jax.Array, caches: list[Cache]
) -> jax.Array:
    """The next `count` tokens, where each is the likeliest."""

    def feed(tokens: jax.Array, start: Any, caches: list[Cache]) -> tuple[jax.Array, list[Cache]]:
        logits, caches = Whole(shape, None, weights)(tokens, start, caches)
        is_token = jnp.arange(logits.shape[-1]) < shape.vocabulary  # the rest is padding
        return jnp.where(is_token, logits[-1], -jnp.inf).argmax(keepdims=True), caches

    def turn(carry: Any, position: jax.Array) -> tuple[Any, jax.Array]:
        carry = feed(carry[0], position, carry[1])
        return carry, carry[0][0]

    with jax.default_matmul_precision("float32"):  # a GPU's default is TensorFloat-32
        first = feed(prompt, 0, caches)
        _, rest = lax.scan(turn, first, len(prompt) + jnp.arange(count - 1))
    return jnp.concatenate([first[0], rest])


def timed(run: Callable[[], jax.Array]) -> tuple[list[int], float]:
    """The tokens, and how many of them it writes in a second."""
    seconds = []
    for _ in range(WARM_UP_RUNS + TIMED_RUNS):
        start = time.perf_counter()
        tokens = run().tolist()
        seconds.append(time.perf_counter() - start)
    return tokens, len(tokens) / statistics.median(seconds[WARM_UP_RUNS:])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    gpt2.add_model_arguments(parser)
    parser.add_argument("--prompt", default=gpt2.PROMPT)
    parser.add_argument("--tokens", type=gpt2.positive, default=32, help="how many to write")
    args = parser.parse_args(argv)
    shape, vocabulary, weights = gpt2.load_or_exit(args)
    prompt = vocabulary.encode(args.prompt)
    gpt2.check_prompt(prompt, args.tokens, shape)

    devices = gpt2.pick_devices(args.ranks, shape)
    model = Model(shape, weights, devices)  # which shards the weights and the caches
    caches = model.empty_caches(len(prompt) + args.tokens)
    arguments = shape, args.tokens, model.weights, np.array(prompt, np.int32), caches
    expected, their_rate = timed(lambda: generate(*arguments))
    with jr.enable():
        tokens, rate = timed(lambda: generate(*arguments))
        explanation = jr.explain(generate.lower(*arguments).compile())

    print(vocabulary.decode(prompt + tokens))
    print(f"On {args.ranks} x {devices[0].device_kind}, {explanation.summary()}.")
    print(
        f"{their_rate:.1f} tokens a second with XLA's collectives, and {rate:.1f} with jaxreduce's"
    )
    if tokens != expected:
        sys.exit(f"XLA's collectives write instead:\n{vocabulary.decode(prompt + expected)}")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", gpt2.MAX_RANKS)
    main()
