"""Operands without values. experts/test_experts.py has those of a dispatch and a combine."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import run

import jaxreduce as jr


def every_operation(x, **options):
    sizes, weight = jnp.zeros(2, int), jnp.ones((x.shape[1], 3))
    return [
        *(f(x, "i", **options) for f in (jr.psum, jr.pmean, jr.all_gather)),
        jr.psum_scatter(x, "i", tiled=True, **options),
        jr.all_to_all(x, "i", 0, 1, tiled=True, **options),
        jr.ppermute(x, "i", [(0, 1)], **options),
        jr.ragged_all_to_all(x, x, *[sizes] * 4, axis_name="i", **options),
        jr.psum_with_feedback(x, x, "i", **options),
        jr.psum_rms_norm(x, x, weight[:, 0], "i", **options),
        *(
            f(x, weight, "i", fp8=fp8, **options)
            for f in (jr.all_gather_matmul, jr.matmul_psum_scatter)
            for fp8 in (False, True)
        ),
        jr.dequantize_fp8(*jr.quantize_fp8(x, axis=-1)),
        jr.barrier(x, "i"),
    ]


@pytest.mark.parametrize("shape", [(0, 4), (2, 0)])
@pytest.mark.parametrize("compression", [None, "q4"])
def test_results_and_gradients_are_empty_or_zero(shape, compression):
    def function(x, unit):  # XLA takes no shard_map whose operands are all empty
        ys, pullback = jax.vjp(lambda y: every_operation(y, compression=compression), x)
        return unit, ys, pullback(ys)[0]

    _, ys, gradient = run(function, np.ones((2, *shape), np.float32), np.ones(2), native=None)
    assert gradient.shape == (2, *shape)
    assert ys[-3].shape == (2, shape[0] // 2, 3)
    assert not any(y.any() for y in jax.tree.leaves(ys))
