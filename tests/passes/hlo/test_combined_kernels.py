"""The kernels behind the pass take any number of arrays, of any sizes, where they lie."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from enabling import run_enabled
from harness import (
    ALGORITHMS,
    DTYPES,
    ON_CUDA,
    ON_GPU,
    any_bits,
    assert_same_bits,
    native_calls,
    normal,
)
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.kernels

LENGTHS = [1, 3, 8, 33, 1000, 4096, 70001]


def leaves(ranks, dtype, *rows, lengths=LENGTHS):
    return [normal((ranks, *rows, length), dtype, seed=length) for length in lengths]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("ranks", "algorithm"), [(2, None), (3, "two_shot"), (8, None)])
def test_a_combined_sum_is_one_call_that_adds_in_rank_order(ranks, algorithm, dtype):
    xs = leaves(ranks, dtype)
    ys, compiled = run_enabled(
        lambda x: lax.psum(x, "i"), xs, deterministic=True, algorithm=algorithm
    )
    assert native_calls(compiled) == ["all_reduce"]
    assert " concatenate(" not in compiled.as_text()
    for x, y in zip(xs, ys, strict=True):
        assert_same_bits(y, oracle.psum(x))


def test_more_arrays_than_a_kernel_takes():
    xs = leaves(4, np.float32, lengths=range(1, 131))
    ys, _ = run_enabled(lambda x: lax.psum(x, "i"), xs)
    for x, y in zip(xs, ys, strict=True):
        assert_same_bits(y, oracle.psum(x))


@pytest.mark.parametrize("algorithm", ALGORITHMS)
@pytest.mark.parametrize("length", [5, 1028, 300_004])
def test_one_array_may_be_summed_in_place(length, algorithm):
    (xs,) = leaves(3, np.float32, lengths=[length])

    def twice(x):
        return lax.psum(lax.psum(x * 2, "i") + x, "i")

    ys, compiled = run_enabled(twice, xs, algorithm=algorithm)
    assert_same_bits(ys, oracle.psum(oracle.psum(xs * 2) + xs))
    assert {row.algorithm for row in jr.explain(compiled)} == {algorithm}


@pytest.mark.parametrize("algorithm", ["two_shot", "direct"])
@pytest.mark.parametrize(("ranks", "dtype"), [(2, np.float16), (3, np.float32), (8, jnp.bfloat16)])
def test_scatters(ranks, dtype, algorithm):
    xs = leaves(ranks, dtype, ranks)
    ys, _ = run_enabled(lambda x: lax.psum_scatter(x, "i"), xs, algorithm=algorithm)
    for x, y in zip(xs, ys, strict=True):
        assert_same_bits(y, oracle.psum(x))


@pytest.mark.parametrize("algorithm", ["two_shot", "direct"])
@pytest.mark.parametrize(("ranks", "dtype"), [(2, np.uint8), (3, np.float16), (8, np.int32)])
def test_gathers(ranks, dtype, algorithm):
    xs = [any_bits((ranks, length), dtype, length) for length in LENGTHS]
    ys, _ = run_enabled(lambda x: lax.all_gather(x, "i"), xs, algorithm=algorithm)
    for x, y in zip(xs, ys, strict=True):
        assert_same_bits(y, x)


@pytest.mark.parametrize("dimension", [0, 1, 2])
def test_any_dimension_can_be_divided(dimension):
    xs = normal((4, 4, 8, 12))

    def both(x):
        part = lax.psum_scatter(x, "i", scatter_dimension=dimension, tiled=True)
        return lax.all_gather(part * 2, "i", axis=dimension, tiled=True)

    assert_same_bits(run_enabled(both, xs)[0], 2 * oracle.psum(xs))


def padded(xs):
    return np.pad(xs, [(0, 0)] * (xs.ndim - 1) + [(0, -xs.shape[-1] % 32)])


@pytest.mark.parametrize(("ranks", "codec"), [(2, "q8"), (3, "q6"), (4, "q4x"), (3, "fp8")])
def test_each_array_of_a_compressed_sum_has_its_own_blocks(ranks, codec):
    dtype = jnp.bfloat16 if ON_GPU and codec == "q8" else np.float32
    xs = leaves(ranks, dtype, lengths=[7, 129, 1000, 530_001])
    options = {"compression": codec, "where": "all"}
    ys, compiled = run_enabled(lambda x: lax.psum(x, "i"), xs, **options)
    assert {row.codec for row in jr.explain(compiled)} == {None, codec}
    assert_same_bits(ys[0], oracle.psum(xs[0]))  # it does not fill a block
    for x, y in zip(xs[1:], ys[1:], strict=True):
        assert_same_bits(y, oracle.compressed_psum(padded(x), codec)[: x.shape[-1]])


@pytest.mark.parametrize("codec", ["fp8", "lossless"])
def test_compressed_gathers_of_several_dtypes(codec, roomy):
    xs = [
        normal((3, n), dtype)
        for n, dtype in ((129, np.float32), (530_001, np.float32), (999, np.float16))
    ]
    ys, compiled = run_enabled(lambda x: lax.all_gather(x, "i"), xs, compression=codec, where="all")
    assert (codec in {row.codec for row in jr.explain(compiled)}) == (codec == "fp8" or ON_CUDA)
    assert_same_bits(ys[1], oracle.decoded(xs[1], codec))
    for x, y in zip(xs, ys, strict=True):  # XLA may leave the small ones in calls of their own
        assert y[0].tobytes() in (x.tobytes(), oracle.decoded(x, codec).tobytes())


def test_a_compressed_scatter():
    (xs,) = leaves(4, np.float32, 4, lengths=[70_001])
    ys, _ = run_enabled(lambda x: lax.psum_scatter(x, "i"), xs, compression="q8", where="all")
    assert_same_bits(ys, oracle.compressed_psum_scatter(padded(xs), "q8")[:, :70_001])


def test_mixed_dtypes_and_a_repeated_operand():
    xs = [normal((2, 40), dtype) for dtype in (np.float32, np.float16)]
    ys, _ = run_enabled(lambda x: (lax.psum([*x, x[0]], "i"), lax.all_gather(x, "i")), xs)
    expected = [oracle.psum(x) for x in (*xs, xs[0])], xs
    jax.tree.map(assert_same_bits, ys, expected)
