"""Generates the tables of ragged exchanges and the routings of experts, and checks failures."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import IS_SPLIT, NATIVE, ON_CUDA, ON_GPU, needs_xla_collectives, run
from jax import lax
from jax._src import dispatch

import jaxreduce as jr

needs_xlas_ragged = [
    needs_xla_collectives,
    pytest.mark.skipif(IS_SPLIT, reason="XLA's hangs on a shared GPU"),
]


def every_exchange(x, **options):
    """Of a matrix with a multiple of the ranks for its rows. Each result is that matrix again."""
    ranks, rank = lax.axis_size("i"), lax.axis_index("i")
    sizes = jnp.full(ranks, len(x) // ranks, jnp.int32)
    tables = sizes * jnp.arange(ranks, dtype=jnp.int32), sizes, sizes * rank, sizes
    options |= NATIVE

    there = jr.all_to_all(x, "i", 0, 0, tiled=True, **options)
    back = jr.ragged_all_to_all(there, jnp.zeros_like(x), *tables, axis_name="i", **options)
    around = x
    for step in (1, -1):
        around = jr.ppermute(
            around, "i", [(r, (r + step) % ranks) for r in range(ranks)], **options
        )
    experts = (jnp.arange(2 * len(x), dtype=jnp.int32).reshape(-1, 2) + rank) % (3 * ranks)
    tokens, routed = jr.moe_dispatch(x, experts, "i", num_experts=3 * ranks, **options)
    return (
        back,
        around,
        jr.moe_combine(tokens, jnp.full(experts.shape, 0.5), routed, "i", **options),
    )


def expect_failure(words, function, *stacked, options=NATIVE):
    """After a GPU's kernel, some rank's result is NaN, and the error is left for `check`.

    Without `options`, the call sends nothing."""
    native = options and options == NATIVE
    if not (ON_CUDA and native):
        if ON_GPU:  # where the fallback may name no rank
            words = re.sub(r"rank \d", lambda rank: f"({rank[0]}|a rank|a peer)", words)
        with pytest.raises(Exception, match=words):
            run(function, *stacked, native=native)
        dispatch.runtime_tokens.clear()  # or JAX raises a callback's error again at exit
        return
    try:
        ys = run(function, *stacked, native=native)
        assert any(np.isnan(y).all() for y in ys)
    except jax.errors.JaxRuntimeError:  # a later call of the program has seen the failure
        pass
    with pytest.raises(RuntimeError, match=words):
        jr.check()
    jr.release()


def ragged_tables(sizes, seed=0):
    """From sizes `[sender, receiver, slice]`: the rows of an operand and an output, and the four
    tables. The slices lie in a random order, with gaps."""
    rng, ranks = np.random.default_rng(seed), len(sizes)

    def lay_out(lengths):
        order, starts = rng.permutation(lengths.size), np.zeros(lengths.size, np.int32)
        ends = np.cumsum(lengths.ravel()[order] + rng.integers(0, 2, lengths.size))
        starts[order] = ends - lengths.ravel()[order]
        return starts.reshape(lengths.shape)

    received = sizes.swapaxes(0, 1)
    input_offsets, arriving = (np.stack([*map(lay_out, s)]) for s in (sizes, received))
    tables = input_offsets, sizes, arriving.swapaxes(0, 1), received
    rows = (input_offsets + sizes).max() + 1, (arriving + received).max() + 1
    return rows, [x.reshape(ranks, -1).astype(np.int32) for x in tables]


def routing(kind, ranks, tokens, top_k, experts, seed=0):
    rng, shape = np.random.default_rng(seed), (ranks, tokens, top_k)
    return {
        "uniform": rng.random((ranks, tokens, experts)).argsort(-1)[..., :top_k],
        "repeats and holes": rng.integers(-1, experts, shape),
        "empty experts": rng.integers(0, experts, shape) // 2 * 2,
        "empty ranks": np.where(
            np.arange(ranks)[:, None, None], rng.integers(0, experts // ranks, shape), -1
        ),
        "one expert": np.full(shape, experts - 1),
        "no expert": np.full(shape, -1),
    }[kind].astype(np.int32)
