"""`pmax` and `pmin`, and the sums of every dtype that has no codec."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    DTYPES,
    NATIVE,
    XLA,
    any_bits,
    assert_same_bits,
    needs_cuda,
    needs_xla_collectives,
    normal,
    run,
)
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.kernels

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
COMPARED = [*DTYPES, np.float64, bool, *INTEGERS]
AVERAGED = [np.float64, np.complex64, np.complex128]


def operands(ranks, length, dtype):
    """Any bits, and at the end those that the low-latency protocol reserves."""
    if dtype is bool:
        return normal((ranks, length)) * ranks > normal((1, length), seed=1) * 8
    xs = any_bits((ranks, length), dtype)
    xs[:, -2:].view(np.uint8)[:] = 0xFF
    if jnp.issubdtype(dtype, jnp.inexact):
        xs[:, :4] = np.array([[0.0, -0.0, -0.0, -np.inf], [-0.0, 0.0, -0.0, -np.inf]] * 4)[:ranks]
    return xs


def terms(ranks, length, dtype):
    """Half are of one size, so that their order counts, and have reserved bits as a low half."""
    xs = operands(ranks, length, dtype)
    close = xs[:, 4 : length // 2].view(xs.real.dtype)
    close[:] = normal(close.shape)
    if close.dtype == np.float64:
        close.view(np.uint32)[:, ::2] = ~(any_bits(close.shape, np.uint32) % 4)
    close[:, 0] = np.finfo(close.dtype).smallest_subnormal
    return xs


def check(ranks, length, native=True, **options):
    def reduce(compared, summed, averaged):
        extrema = {name: value for name, value in options.items() if name != "deterministic"}
        sums = [jr.psum(summed, "i", **options)]
        if options.get("algorithm") != "one_shot":
            sums.append(jr.psum_scatter([x[None].repeat(ranks, 0) for x in summed], "i", **options))
        means = jr.pmean(averaged, "i", **options)
        return jr.pmax(compared, "i", **extrema), jr.pmin(compared, "i", **extrema), means, *sums

    compared = [operands(ranks, length, dtype) for dtype in COMPARED]
    floats = [terms(ranks, length, dtype) for dtype in AVERAGED]
    if not native:  # XLA may flush subnormals
        for x in (x.view(x.real.dtype) for x in floats):
            x[abs(x) < 1e-30] *= 0
    summed = [*compared[-len(INTEGERS) :], *floats]
    with jax.enable_x64():
        largest, least, means, *sums = run(reduce, compared, summed, floats, native=native)
    for x, high, low in zip(compared, largest, least, strict=True):
        assert_same_bits(high, oracle.extremum(x, largest=True))
        assert_same_bits(low, oracle.extremum(x, largest=False))
    for x, mean in zip(floats, means, strict=True):
        assert_same_bits(mean, oracle.pmean(x))
    for totals in sums:
        for x, total in zip(summed, totals, strict=True):
            assert_same_bits(total, oracle.psum(x))


@pytest.mark.parametrize(
    ("ranks", "length", "algorithm"),
    [
        *((2, 13, None), (3, 1001, None), (8, 300, None), (4, 35_000, "one_shot")),
        *((4, 2000, "two_shot"), (3, 9001, "direct"), (3, 2000, "pairwise")),
    ],
)
def test_any_bits_are_reduced_exactly(ranks, length, algorithm):
    check(ranks, length, algorithm=algorithm, **NATIVE)


@needs_cuda
@pytest.mark.usefixtures("on_host")
def test_through_host_memory():
    check(3, 1001, **NATIVE)


@needs_xla_collectives
def test_the_fallback_has_the_same_bits():
    check(3, 100, native=False, **XLA)


def test_a_scalar_keeps_the_bits_that_mark_an_empty_slot():
    xs = np.uint64([0x3FEFFFFFFFFFFFFF, 0xBFEFFFFFFFFFFFFE]).view(np.float64)
    with jax.enable_x64():
        assert run(lambda x: jr.psum(x, "i"), xs).tolist() == [2**-53] * 2


def test_a_complex_mean_has_its_gradient():
    xs = normal((4, 6)).view(np.complex64)
    gradient = run(jax.grad(lambda x: abs(jr.pmean(x * x, "i")).sum()), xs)
    expected = jax.grad(lambda xs: abs((xs * xs).mean(0)).sum())(xs)
    np.testing.assert_allclose(gradient, expected, rtol=1e-5)


def test_complex_values_have_no_extremum():
    with pytest.raises(TypeError, match="pmin takes no complex values"):
        run(lambda x: jr.pmin([x.real, x], "i"), np.ones((2, 3), np.complex64))


@needs_xla_collectives
@pytest.mark.parametrize("dtype", [jnp.float8_e5m2, jnp.float8_e4m3fn])
def test_a_float_without_a_kernel_keeps_its_nan_and_its_zeros(dtype):
    xs = np.array([[1, -0.0, -2], [np.nan, 0.0, 3], [3, -0.0, -1]]).astype(dtype)
    largest, least = run(lambda x: (jr.pmax(x, "i"), jr.pmin(x, "i")), xs, native=False)
    assert_same_bits(largest, np.array([np.nan, 0.0, 3]).astype(dtype))
    assert_same_bits(least, np.array([np.nan, -0.0, -2]).astype(dtype))


def test_index_groups_of_different_sizes():
    xs, groups = normal((5, 7)), [[4, 0], [1, 3, 2]]
    ys = run(lambda x: jr.pmax(x, "i", axis_index_groups=groups), xs)
    assert_same_bits(ys, oracle.in_groups(lambda x: x.max(0), xs, groups))


def test_flags_and_the_mean_of_counts_stay_native():
    xs = np.arange(8, dtype=np.int32).reshape(4, 2)
    flags, means = run(lambda x: (jr.psum(x > 2, "i"), jr.pmean(x, "i")), xs)
    assert flags[0].tolist() == [2, 3] and means[0].tolist() == [3, 4]


def test_a_softmax_has_its_type_its_batching_and_its_gradient():
    def loss(x):
        top = jax.vmap(lambda row: jr.pmax(lax.stop_gradient(row.max()), "i"))(x)
        assert not jax.typeof(top).mat.varying
        return jnp.log(jr.psum(jnp.exp(x - top[:, None]).sum(1), "i")).sum()

    xs = normal((4, 3, 5)) * 50
    expected = jax.nn.softmax(xs, (0, 2))
    np.testing.assert_allclose(run(jax.grad(loss), xs), expected, atol=1e-6)
    with pytest.raises(NotImplementedError, match="Differentiation rule for 'jaxreduce_pmin'"):
        run(jax.grad(lambda x: jr.pmin(x, "i").sum()), xs)


def test_along_an_axis_of_vmap():
    xs = normal((3, 4))
    assert_same_bits(np.asarray(jax.vmap(lambda x: jr.pmin(x, "v"), axis_name="v")(xs)), xs.min(0))
