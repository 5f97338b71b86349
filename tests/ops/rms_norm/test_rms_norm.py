"""psum_rms_norm."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    DTYPES,
    NATIVE,
    assert_same_bits,
    compile_checked,
    every_implementation,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
)
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.kernels


def operands(ranks, shape, dtype, weight_dtype=None):
    """The residual and the weight differ from rank to rank too."""
    return (
        normal((ranks, *shape), dtype),
        normal((ranks, *shape), dtype, seed=1),
        normal((ranks, shape[-1]), weight_dtype or dtype, seed=2),
    )


def fused(arrays, options, **arguments):
    function = functools.partial(jr.psum_rms_norm, axis_name="i", **options, **arguments)
    native = options["implementation"] == "native"
    compiled = compile_checked(
        on_ranks(function, make_mesh(i=len(arrays[0]))), *arrays, native=native
    )
    assert native_calls(compiled) == ["all_reduce_norm"] * native
    return jax.device_get(compiled(*arrays))


def assert_right(results, sums, residuals, weights, **arguments):
    for rank, (residual, weight) in enumerate(zip(residuals, weights, strict=True)):
        right = oracle.rms_norm(sums, residual, weight, **arguments)
        jax.tree.map(lambda a, b, r=rank: assert_same_bits(a[r], b), results, right)


@every_implementation
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    ("ranks", "shape", "dtype", "weight_dtype"),
    [
        (2, (1, 4096), jnp.bfloat16, None),
        (8, (2, 8192), jnp.bfloat16, jnp.float32),
        (8, (32, 8192), jnp.bfloat16, None),
        (4, (3, 1000), jnp.float16, jnp.float32),
        (3, (2, 19, 131), jnp.float32, None),
        (5, (1,), jnp.float16, jnp.bfloat16),
        (2, (200, 2048), jnp.float32, None),
        (7, (1, 32768), jnp.bfloat16, None),
    ],
)
@pytest.mark.x64
def test_bits(ranks, shape, dtype, weight_dtype, fp8, options):
    xs, residuals, weights = arrays = operands(ranks, shape, dtype, weight_dtype)
    results = fused(arrays, options, fp8=fp8, eps=1e-3)
    assert_right(results, oracle.psum(xs), residuals, weights, fp8=fp8, eps=1e-3)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_a_tokens_bits_do_not_depend_on_its_batch(dtype, algorithm):
    xs, residuals, weights = operands(4, (100, 1024), dtype)
    options = {**NATIVE, "algorithm": algorithm}
    (q, scale), _ = fused((xs, residuals, weights), options, fp8=True)
    for some in (slice(7, 8), slice(3, 14)):
        (few_q, few_scale), _ = fused((xs[:, some], residuals[:, some], weights), options, fp8=True)
        assert_same_bits(few_q, q[:, some])
        assert_same_bits(few_scale, scale[:, some])


@every_implementation
def test_with_compression_each_token_starts_a_block(options):
    xs, residuals, weights = arrays = operands(4, (5, 100), jnp.bfloat16)
    sums = np.stack([oracle.compressed_psum(xs[:, token], "q6") for token in range(5)])
    assert_right(fused(arrays, options, compression="q6"), sums, residuals, weights)


@every_implementation
def test_tiny_results_keep_their_codes(options):
    xs, residuals, weights = operands(2, (4, 256), jnp.bfloat16)
    (q, scale), _ = fused((xs, residuals, np.ldexp(weights, -80)), options, fp8=True)
    (right_q, right_scale), _ = oracle.rms_norm(oracle.psum(xs), residuals[0], weights[0], fp8=True)
    assert_same_bits(q[0], right_q)
    assert_same_bits(scale[0], np.ldexp(right_scale, -80))


@every_implementation
def test_a_token_that_is_not_finite_touches_no_other(options):
    xs, residuals, weights = arrays = operands(2, (4, 256), jnp.float16)
    xs[1, 0, 3], xs[0, 1, 9], xs[:, 2], residuals[:, 2] = np.nan, np.inf, 0, 0
    results = fused(arrays, options, fp8=True)
    assert_right(results, oracle.psum(xs), residuals, weights, fp8=True)
    assert np.isnan(jr.dequantize_fp8(*results[0])).any(-1)[0].tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("shape", "residual_dtype"), [((2, 40_000), jnp.bfloat16), ((3, 64), jnp.float32)]
)
def test_beyond_the_kernels_range_the_sum_stays_native(shape, residual_dtype):
    xs, residuals, weights = operands(2, shape, jnp.bfloat16)
    residuals = residuals.astype(residual_dtype)
    results = run(lambda *a: jr.psum_rms_norm(*a, "i", **NATIVE), xs, residuals, weights)
    assert_right(results, oracle.psum(xs).astype(residual_dtype), residuals, weights)


def test_no_tokens():
    def function(x, weight):
        (q, scale), total = jr.psum_rms_norm(x[:0], x[:0], weight, "i", fp8=True, **NATIVE)
        assert (q.shape, scale.shape, total.shape) == ((0, 8), (0, 1), (0, 8))
        return total.sum()

    assert run(function, normal((2, 3, 8)), normal((2, 8)), native=None).tolist() == [0, 0]


def plain(x, residual, weight):
    total = lax.psum(x, "i") + residual
    return total * lax.rsqrt(jnp.mean(total**2, -1, keepdims=True) + 1e-6) * weight[None], total


@needs_xla_collectives
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.filterwarnings("error")
@pytest.mark.x64
def test_derivatives_and_types_are_those_of_plain_jax(fp8, check_vma):
    def ours(*arrays):
        normed, total = jr.psum_rms_norm(*arrays, "i", fp8=fp8, **NATIVE)
        return jr.dequantize_fp8(*normed) if fp8 else normed, total

    def derivatives(function):
        mapped = jax.shard_map(
            jax.checkpoint(function),
            mesh=make_mesh(i=2, j=2),
            in_specs=(P(("j", "i")), P("j"), P()),
            out_specs=P("j"),
            check_vma=check_vma,
        )
        arrays = normal((12, 64)), normal((6, 64), seed=1), normal(64, seed=2)
        cotangents = normal((6, 64), seed=3), normal((6, 64), seed=4)
        return jax.jit(lambda *a: (jax.vjp(mapped, *a)[1](cotangents), jax.jvp(mapped, a, a)[1]))(
            *arrays
        )

    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, derivatives(ours), derivatives(plain))


@pytest.mark.parametrize("in_axes", [(0, 0, None), (0, None, None), (0, 0, 0)], ids=str)
def test_vmap(in_axes):
    xs, residuals, _ = operands(2, (3, 64), jnp.bfloat16)
    weights = normal((2, 3, 64), jnp.bfloat16)
    arrays = [
        a[:, 0] if d is None else a for a, d in zip((xs, residuals, weights), in_axes, strict=True)
    ]
    results = run(jax.vmap(lambda *a: jr.psum_rms_norm(*a, "i", **NATIVE), in_axes), *arrays)
    assert_right(results, oracle.psum(xs), *arrays[1:])


def test_without_jit():
    xs, residuals, weights = arrays = operands(2, (3, 64), jnp.bfloat16)
    function = on_ranks(lambda *a: jr.psum_rms_norm(*a, "i", **NATIVE), make_mesh(i=2))
    assert_right(jax.device_get(function(*arrays)), oracle.psum(xs), residuals, weights)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"residual": normal(8)}, ValueError, r"Got float32\[3, 8\], float32\[8\], float32\[8\]"),
        ({"weight": np.ones((1, 8))}, ValueError, r"a weight of \[width\]"),
        ({"residual": np.ones((3, 8), int)}, TypeError, "takes floats"),
        ({"eps": -1.0}, ValueError, "eps=-1.0"),
        ({"fp8": "e4m3"}, ValueError, "False or True"),
        ({"axis_name": "j"}, NameError, "unbound axis name: j"),
    ],
)
def test_bad_input(arguments, error, message):
    def function(x):
        return jr.psum_rms_norm(x, **{"residual": x, "weight": x[0], "axis_name": "i", **arguments})

    with pytest.raises(error, match=message):
        run(function, normal((2, 3, 8)))
