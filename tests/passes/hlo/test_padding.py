"""No lossy codec takes an array that XLA has padded."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import compile_enabled, place
from harness import make_mesh, normal
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.core.log import warn_once

pytestmark = [pytest.mark.x64, pytest.mark.filterwarnings("error:jaxreduce")]


def cosines(x, weights):
    """It sums along "i". Its columns are sharded along "j", and a padding of zeros gives NaN."""
    weights = lax.with_sharding_constraint(weights, P("i", "j"))
    unit = weights / jnp.linalg.norm(weights, axis=0, keepdims=True)
    return lax.with_sharding_constraint(x @ unit, P(None, "j"))


def run_q8(function, width):
    """Returns the result of `function(x, weights)`, and the row of its largest sum."""
    warn_once.cache_clear()
    mesh = make_mesh(i=2, j=2)
    args = place(normal((1024, 64)), mesh, None, "i"), place(normal((64, width)), mesh)
    with jax.set_mesh(mesh):
        compiled = compile_enabled(function, *args, compression="q8")
    sums = [row for row in jr.explain(compiled) if row.operation == "psum"]
    return compiled(*args), max(sums, key=lambda row: row.bytes_sent)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: jax.nn.logsumexp(cosines(x, w), 1),
        lambda x, w: jnp.tanh(cosines(x, w))[:, 2:1000],
        lambda x, w: cosines(x, w).T.reshape(-1),
        lambda x, w: lax.map(lambda y: cosines(y, w).max(1), jnp.stack([x, -x])),
    ],
    ids=["reduced", "sliced", "reshaped", "in a loop"],
)
def test_a_padded_sum_stays_exact(function):
    with pytest.warns(RuntimeWarning, match="pads a dimension of 1001 to cut it into 2 shards"):
        result, row = run_q8(function, 1001)
    assert not row.codec and "XLA pads" in row.reason
    assert np.isfinite(result).all()


@pytest.mark.skipif(jax.__version_info__ >= (0, 12, 1), reason="this jax has no GSPMD")
def test_under_gspmd_every_sum_stays_exact():
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with pytest.warns(RuntimeWarning, match="Turn jax_use_shardy_partitioner on"):
            result, row = run_q8(lambda x, w: jax.nn.logsumexp(cosines(x, w), 1), 1001)
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
    assert (row.codec, row.reason) == (None, "not compressed: GSPMD may pad any array")
    assert np.isfinite(result).all()


def test_masks_and_slices_of_an_even_program_are_no_padding():
    def function(x, w):
        y = jnp.where(jnp.arange(1000)[None] < 999, cosines(x, w), 0)
        pair = jnp.stack([y[:, 0], y[:, 1]], 1).sum(0)
        return y[:-1] * pair[0] / pair[1]

    assert run_q8(function, 1000)[1].codec == "q8"


def test_a_sum_that_cannot_hold_the_uneven_dimension_is_compressed():
    def function(x, w):
        return cosines(x, w[:, :1000]), lax.with_sharding_constraint(w, P(None, "j")).sum(1)

    assert run_q8(function, 1001)[1].codec == "q8"


def test_a_program_with_a_partly_manual_call():
    @jax.shard_map(in_specs=P(None, "i"), out_specs=P(), axis_names={"i"})
    def total(x):
        return jr.psum(x, "i")

    assert run_q8(lambda x, w: (cosines(x, w), total(x)), 1000)[1].codec == "q8"
