"""GPT-2's perplexity when it reads one token at a time. Run it on GPUs, with PYTHONPATH=examples.

It compares bfloat16 with XLA's sums, bfloat16 with fused sums, and float32 with the same weights.
"""

import argparse
import contextlib
import functools
import operator
from pathlib import Path
from typing import Any

import gpt2
import jax
import jax.numpy as jnp
import numpy as np
from gpt2_jit import Whole
from gpt2_model import Cache, Model, Shape, Weights
from jax import lax

import jaxreduce as jr

RANKS, WINDOW = 2, 512


def surprise(shape: Shape, weights: Weights, window: jax.Array, caches: list[Cache]) -> jax.Array:
    """The mean over all tokens but the first."""

    def turn(caches: list[Cache], at: jax.Array) -> tuple[list[Cache], jax.Array]:
        logits, caches = Whole(shape, None, weights)(window[at][None], at, caches)
        is_token = jnp.arange(logits.shape[-1]) < shape.vocabulary  # the rest is padding
        log_p = jax.nn.log_softmax(logits[0].astype(np.float32), where=is_token)
        return caches, -log_p[window[at + 1]]

    with jax.default_matmul_precision("float32"):  # a GPU's default is TensorFloat-32
        return lax.scan(turn, caches, jnp.arange(len(window) - 1))[1].mean()


def report(shape: Shape, weights: Weights, windows: np.ndarray) -> None:
    rounded = {name: x.astype(jnp.bfloat16) for name, x in weights.items()}
    model = Model(shape, rounded, jax.devices()[:RANKS])
    modes: list[tuple[str, Any, Any]] = [
        ("float32", np.float32, contextlib.nullcontext),
        ("bfloat16", jnp.bfloat16, contextlib.nullcontext),
        (
            "bfloat16, fused",
            jnp.bfloat16,
            functools.partial(jr.enable, implementation="native", tune=False),
        ),
    ]
    for name, dtype, mode in modes:
        cast = operator.methodcaller("astype", dtype)
        own, caches = jax.tree.map(cast, (model.weights, model.empty_caches(WINDOW)))
        with mode():
            score = (
                jax.jit(functools.partial(surprise, shape)).lower(own, windows[0], caches).compile()
            )
        perplexity = np.exp(np.mean([score(own, window, caches) for window in windows]))
        fused = sum("norm" in row.fused for row in jr.explain(score))
        print(f"{name}: {perplexity:.4f}, with {fused} of {2 * shape.layers} sums fused")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help=f"UTF-8, of more than {WINDOW} tokens")
    parser.add_argument("--model", default="openai-community/gpt2")
    args = parser.parse_args()
    shape, vocabulary, weights = gpt2.load(args.model)
    tokens = np.array(vocabulary.encode(args.text.read_text("utf-8")), np.int32)
    report(shape, weights, np.lib.stride_tricks.sliding_window_view(tokens, WINDOW + 1)[::WINDOW])


if __name__ == "__main__":
    main()
