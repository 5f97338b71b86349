"""A shard_map that leaves some of the mesh's axes to JAX or XLA."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    NATIVE,
    ON_GPU,
    assert_same_bits,
    every_implementation,
    integers,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    xla_collectives,
)
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.x64


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], autouse=True)
def mesh(request):
    devices = make_mesh(j=2, i=4).devices[::-1, [2, 0, 3, 1]]
    with jax.set_mesh(Mesh(devices, ("j", "i"), axis_types=(request.param,) * 2)):
        yield request.param


def skip_if_jax_itself_gathers():
    if jax.__version_info__ < (0, 11) and jax.sharding.get_mesh().explicit_axes:
        pytest.skip("the values are right; jax 0.10 gathers the results of any such shard_map")


def run(function, xs, spec=P("i", None, "j")):  # noqa: B008
    """Each rank along "i" gets `xs[rank]`, whose last dimension is sharded along "j"."""

    def body(x):
        return jax.tree.map(lambda y: y[None], function(x[0]))

    mapped = jax.shard_map(body, in_specs=P("i"), out_specs=P("i"), axis_names={"i"})
    sharded = jax.device_put(xs, spec)
    compiled = jax.jit(mapped).lower(sharded).compile()
    return jax.device_get(compiled(sharded)), compiled


@every_implementation
@pytest.mark.parametrize(
    ("collective", "arguments", "expected"),
    [
        (jr.psum, {}, oracle.psum),
        (jr.pmean, {"algorithm": "two_shot"}, oracle.pmean),
        (jr.psum, {"compression": "q8"}, lambda xs: oracle.compressed_psum(xs, "q8")),
        (jr.psum_scatter, {}, oracle.psum),
        (jr.all_gather, {}, lambda xs: xs),
    ],
    ids=["psum", "pmean", "q8", "psum_scatter", "all_gather"],
)
def test_each_shard_goes_on_its_own(collective, arguments, expected, options):
    xs = normal((4, 4, 128))
    result, compiled = run(lambda x: collective(x, "i", **arguments, **options), xs)
    assert_same_bits(result, expected(xs))
    skip_if_jax_itself_gathers()
    assert not re.search(r"f32\[(\d+,)*128\]", compiled.as_text().split("\n", 1)[1])
    assert (len(native_calls(compiled)), bool(xla_collectives(compiled))) == (
        (1, False) if options == NATIVE else (0, True)
    )


@needs_xla_collectives
def test_a_pytree_and_its_gradient():
    def gradient(x):
        def loss(x):
            sums = jr.psum({"whole": x, "row": x[0], "none": x[:0], "ints": x.astype(int)}, "i")
            return (jr.pvary(sums["whole"], "i") * x).sum() + (jr.pvary(sums["row"], "i")).sum()

        return jax.grad(loss)(x)

    xs = integers((4, 3, 64), np.float32)
    result, compiled = run(gradient, xs)
    assert_same_bits(result, 2 * xs.sum(0) + np.float32([4, 0, 0])[:, None])
    assert native_calls(compiled)
    skip_if_jax_itself_gathers()
    assert "all-gather" not in xla_collectives(compiled)


@needs_xla_collectives
@pytest.mark.parametrize("spec", [P("i", "j"), P("i", None, "j")], ids=str)
def test_fused_calls_go_in_steps(spec):
    def function(x):
        normed, _ = jr.psum_rms_norm(x, x, np.ones(64), "i", **NATIVE)
        return jr.barrier(normed, "i"), jr.quantize_fp8(x, axis=-1)[0]

    xs = normal((4, 4, 64))
    (normed, q), compiled = run(function, xs, spec)
    assert native_calls(compiled) == ["all_reduce"]
    assert_same_bits(
        normed, np.stack([oracle.rms_norm(oracle.psum(xs), x, np.ones(64))[0] for x in xs])
    )
    assert_same_bits(q, oracle.quantize_fp8(xs, axis=-1)[0])


@needs_xla_collectives
def test_the_padding_of_an_uneven_shard_spoils_no_block(mesh):
    if mesh == AxisType.Explicit:
        pytest.skip("explicit shards are even")

    def function(x):
        uneven = jax.lax.with_sharding_constraint(x[:, :63], P(None, "j"))
        return jr.psum(uneven, "i", **NATIVE), jr.psum(uneven, "i", compression="q8", **NATIVE)

    xs = normal((4, 3, 64))
    xs[..., 63] = np.nan
    (plain, compressed), _ = run(function, xs)
    assert_same_bits(plain, oracle.psum(xs[..., :63]))
    assert_same_bits(compressed, oracle.compressed_psum(xs[..., :63], "q8"))


@needs_xla_collectives
@pytest.mark.parametrize("spec", [P("i", "j"), P("i", None, "j")], ids=str)
def test_the_matmuls_gradients(spec):
    def loss(x, w):
        if jax.sharding.get_abstract_mesh().explicit_axes:
            x = jax.sharding.reshard(x, P())
        return jr.matmul_psum_scatter(
            jr.all_gather_matmul(x, w, "i"), jnp.eye(8, dtype=x.dtype), "i"
        ).sum()

    xs = integers((4, 8, 8), np.float32)
    (dx, dw), _ = run(lambda x: jax.grad(loss, (0, 1))(x, x), xs, spec)
    assert (dx == xs.sum((0, 2))).all()
    assert (dw == xs.sum((0, 1))[:, None]).all()


@needs_xla_collectives
@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_exchanges_of_rows_fall_back(dtype):
    def function(x):
        ones, rank = jnp.ones(4, np.int32), jax.lax.axis_index("i")
        tables = jnp.arange(4, dtype=np.int32), ones, ones * rank, ones
        tokens, routing = jr.moe_dispatch(x, np.int32([[0], [1], [2], [3]]), "i", num_experts=4)
        back = jr.moe_combine(tokens.astype(np.float32), np.ones((4, 1), np.float32), routing, "i")
        assert jax.typeof(back).sharding.spec[1] == jax.typeof(x).sharding.spec[1]
        if ON_GPU:  # XLA's ragged exchange hangs on a shared one
            return tokens[:4], tokens[:4], back
        return tokens[:4], jr.ragged_all_to_all(x, x, *tables, axis_name="i"), back

    xs = integers((4, 4, 6), dtype)
    for spec in (P("i", "j"), P("i", None, "j")):
        (dispatched, exchanged, combined), _ = run(function, xs, spec)
        np.testing.assert_array_equal([dispatched, exchanged], [xs.swapaxes(0, 1)] * 2)
        np.testing.assert_array_equal(combined, xs)


def test_a_compressed_sum_of_a_sharded_batch():
    xs = normal((4, 2, 40))
    ys, _ = run(jax.vmap(lambda x: jr.psum(x, "i", compression="q8")), xs, P("i", "j"))
    assert_same_bits(ys, np.stack([oracle.compressed_psum(x, "q8") for x in xs.swapaxes(0, 1)]))


def test_feedback_loses_nothing():
    def function(x):
        return jr.psum_with_feedback(x, jnp.zeros_like(x), "i", compression="q4x")

    xs = normal((4, 4, 96))
    (totals, residuals), _ = run(function, xs)
    assert residuals.any()
    np.testing.assert_allclose(totals[0] + residuals.sum(0), xs.sum(0), atol=1e-5)


def test_an_fp8_matmul_needs_only_its_collective_to_be_native():
    xs = integers((4, 2, 8), np.float32).clip(-1, 1) * 448
    ys, compiled = run(
        lambda x: jr.all_gather_matmul(x, np.eye(8, dtype=np.float32), "i", fp8=True, **NATIVE),
        xs,
        P("i"),
    )
    assert "all_gather" in native_calls(compiled)
    np.testing.assert_allclose(ys[0], xs.reshape(8, 8), rtol=1e-6)
