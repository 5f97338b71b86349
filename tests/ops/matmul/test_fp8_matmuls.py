"""`fp8=True` on the collective matmuls."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    ON_HOPPER,
    assert_same_bits,
    compile_checked,
    integers,
    make_mesh,
    native_calls,
    needs_hopper,
    normal,
    on_ranks,
    run,
    shard_rows,
)

import jaxreduce as jr

gather_matmul = functools.partial(jr.all_gather_matmul, axis_name="i", fp8=True)
matmul_scatter = functools.partial(jr.matmul_psum_scatter, axis_name="i", fp8=True)

SHAPES = [
    (2, 128, 16, 8, jnp.float16),
    (3, 384, 1008, 520, jnp.bfloat16),
    (2, 5, 24, 7, np.float32),
]
SHAPES += [pytest.param(4, 1024, 2048, 1024, jnp.bfloat16, marks=needs_hopper)]


def operands(ranks, rows, k, n, dtype):
    """Each token and column has its own scale. The codes are so small that any sum is exact."""
    xs, ws = integers((ranks, rows, k), np.float32), integers((ranks, k, n), np.float32, 1)
    xs[..., :2], ws[:, :2] = [448, 0], [[0], [448]]
    xs *= 2.0 ** integers((ranks, rows, 1), int, 2)
    ws *= 2.0 ** (integers((ranks, 1, n), int, 3) - 4)
    return xs.astype(dtype), ws.astype(dtype)


def fp8_product(x, w):
    (a, a_scale), (b, b_scale) = (oracle.quantize_fp8(y, axis=-1) for y in (x, w.swapaxes(-1, -2)))
    sums = a.astype(np.float32) @ b.astype(np.float32).swapaxes(-1, -2)
    return (sums * a_scale * b_scale.swapaxes(-1, -2) + 0).astype(x.dtype)


def run_checked(function, fused, xs, ws):
    mesh = make_mesh(i=len(xs))
    args = shard_rows((xs, ws), mesh)
    compiled = compile_checked(on_ranks(function, mesh), *args)
    calls = native_calls(compiled)
    assert calls.count("quantize_fp8") == 2
    assert (fused in calls) == (ON_HOPPER and xs.dtype != np.float32)
    return np.asarray(compiled(*args)) + xs.dtype.type(0)


def distance(x, y):
    x, y = x.astype(np.float32), y.astype(np.float32)
    return np.linalg.norm(x - y) / np.linalg.norm(y)


@pytest.mark.parametrize(("ranks", "rows", "k", "n", "dtype"), SHAPES)
def test_all_gather_matmul(ranks, rows, k, n, dtype):
    xs, ws = operands(ranks, rows, k, n, dtype)
    result = run_checked(gather_matmul, "all_gather_matmul", xs, ws)
    assert_same_bits(result, fp8_product(xs.reshape(-1, k), ws))


@pytest.mark.parametrize(("ranks", "rows", "k", "n", "dtype"), SHAPES)
def test_matmul_psum_scatter(ranks, rows, k, n, dtype):
    xs, ws = operands(ranks, ranks * rows, k, n, dtype)
    result = run_checked(matmul_scatter, "matmul_reduce_scatter", xs, ws)
    assert_same_bits(result, oracle.psum(fp8_product(xs, ws)).reshape(ranks, rows, n))


def test_columns_are_gathered_before_they_are_quantized():
    (x, *_), ws = operands(2, 100, 64, 8, jnp.bfloat16)
    xs, matmul = np.stack(np.split(x, 2, -1)), functools.partial(gather_matmul, axis=-1)
    (row, *_) = jr.explain(on_ranks(matmul, make_mesh(i=2)), xs, ws)
    assert (row.implementation, row.bytes_sent) == ("native + xla", xs[0].nbytes)
    assert "scale depends on the columns of all ranks" in row.reason
    assert_same_bits(run(matmul, xs, ws) + xs.dtype.type(0), fp8_product(x, ws))


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_matmul_psum_scatter_of_columns(ranks):
    xs, ws = operands(ranks, 200, 48, ranks * 96, jnp.bfloat16)
    matmul = functools.partial(matmul_scatter, scatter_dimension=-1)
    result = run_checked(matmul, "matmul_reduce_scatter", xs, ws)
    assert_same_bits(result, np.stack(np.split(oracle.psum(fp8_product(xs, ws)), ranks, -1)))


def test_the_gather_moves_fp8_and_real_values_are_rounded():
    xs, ws = normal((2, 128, 4096), jnp.bfloat16), normal((2, 4096, 64), jnp.bfloat16, 1)
    (row,) = jr.explain(on_ranks(gather_matmul, make_mesh(i=2)), xs, ws)
    assert row.bytes_sent == xs[0].size
    assert distance(run(gather_matmul, xs, ws), fp8_product(xs.reshape(256, -1), ws)) < 0.005


@pytest.mark.parametrize(
    ("matmul", "k"),
    [
        (gather_matmul, 64),
        (matmul_scatter, 64),
        (functools.partial(gather_matmul, axis=-1), 128),
        (functools.partial(matmul_scatter, scatter_dimension=-1), 64),
    ],
)
@pytest.mark.parametrize("wrap", [lambda f: f, jax.checkpoint])
def test_gradients_pass_straight_through(matmul, k, wrap):
    def gradients(x, w):
        y, pull = jax.vjp(wrap(matmul), x, w)
        return pull(y), jax.vjp(functools.partial(matmul, fp8=False), x, w)[1](y)

    xs, ws = normal((2, 256, 64), jnp.bfloat16), normal((2, k, 32), jnp.bfloat16, 1)
    (d_x, d_w), (plain_x, plain_w) = run(gradients, xs, ws)
    assert_same_bits(d_x, plain_x)
    assert distance(d_w, plain_w) < 0.03  # the gathered tokens are quantized


@pytest.mark.parametrize("matmul", [gather_matmul, matmul_scatter])
def test_the_operands_magnitudes_change_only_the_exponents(matmul):
    def with_gradients(x, w, ct):
        y, pull = jax.vjp(matmul, x, w)
        return y, *pull(jnp.resize(ct, y.shape))

    mesh, ct = make_mesh(i=2), normal((2, 999), jnp.bfloat16, 2) / 1024
    xs, ws = normal((2, 256, 32), jnp.bfloat16), normal((2, 32, 8), jnp.bfloat16, 1)
    compiled = compile_checked(on_ranks(with_gradients, mesh), *shard_rows((xs, ws, ct), mesh))
    assert any("matmul" in call for call in native_calls(compiled)) == ON_HOPPER

    def results(of_x, of_w):
        args = shard_rows((np.ldexp(xs, of_x), np.ldexp(ws, of_w), ct), mesh)
        y, d_x, d_w = jax.device_get(compiled(*args))
        return np.ldexp(y, -of_x - of_w), np.ldexp(d_x, -of_w), np.ldexp(d_w, -of_x)

    for exponents in (120, -10), (-10, 120), (-30, 0), (0, -30), (120, -90), (-90, 120), (-50, -50):
        jax.tree.map(assert_same_bits, results(*exponents), results(0, 0))


def test_vmap_over_the_weights():
    xs, ws = operands(2, 4, 32, 8, np.float32)
    result = run(lambda x, w: jax.vmap(lambda v: gather_matmul(x, v))(w[None])[0], xs, ws)
    assert_same_bits(result + 0, fp8_product(xs.reshape(-1, 32), ws))


def test_a_flax_layer():
    xs, ws = operands(2, 128, 32, 8, jnp.bfloat16)
    layer = nn.Dense(8, use_bias=False, dot_general=jr.all_gather_dot_general("i", fp8=True))
    result = run_checked(
        lambda x, w: layer.apply({"params": {"kernel": w}}, x), "all_gather_matmul", xs, ws
    )
    assert_same_bits(result, fp8_product(xs.reshape(-1, 32), ws))


def test_integers_are_refused():
    with pytest.raises(TypeError, match=r"fp8=True quantizes float32.*not int32"):
        run(gather_matmul, np.ones((2, 4, 4), np.int32), np.ones((2, 4, 4), np.int32))


def test_a_format_is_no_value_of_the_flag():
    with pytest.raises(ValueError, match="fp8='e5m2' is not accepted"):
        run(functools.partial(gather_matmul, fp8="e5m2"), *operands(2, 4, 32, 8, np.float32))
    with pytest.raises(ValueError, match="fp8='e5m2' is not accepted"):
        jr.all_gather_dot_general("i", fp8="e5m2")
