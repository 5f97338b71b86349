"""The numeric contract of psum and pmean."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    ALGORITHMS,
    DTYPES,
    NATIVE,
    XLA,
    any_bits,
    assert_same_bits,
    compile_checked,
    every_implementation,
    make_mesh,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    run_python,
    run_with,
)
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.kernels


def check_every_way(inputs, options, collective=jr.psum, expected=oracle.psum):
    """Each input in a call of its own, with each algorithm, all in one program."""
    cases = list(itertools.product(inputs, [None, *ALGORITHMS]))

    def reduce_each(xs):
        pairs = itertools.product(xs, [None, *ALGORITHMS])
        return [collective(x, "i", algorithm=algorithm, **options) for x, algorithm in pairs]

    results = run(reduce_each, inputs, native=options == NATIVE)
    for (xs, _), result in zip(cases, results, strict=True):
        assert_same_bits(result, expected(xs))


def column(values, dtype):
    return np.array(values, dtype)[:, None]


@every_implementation
@pytest.mark.parametrize("ranks", range(2, 9))
def test_sum_is_in_rank_order(ranks, options):
    counts = [1, 7, 1031, 40_001, 600_008]
    inputs = [normal((ranks, n), dtype) for n in counts for dtype in DTYPES]
    # The fallback has no code for particular groups, so the sizes of group share its cases.
    check_every_way(inputs if options == NATIVE else inputs[ranks % 4 :: 4], options)


@every_implementation
@pytest.mark.parametrize("ranks", [2, 3, 6, 7])
def test_mean_is_a_true_division_before_the_rounding(ranks, options):
    inputs = [normal((ranks, n), dtype) for n in (4099, 600_000) for dtype in DTYPES]
    inputs.append(np.full((ranks, 8), 60000, np.float16))
    check_every_way(inputs, options, jr.pmean, oracle.pmean)


@pytest.mark.parametrize("ranks", [2, 6])
def test_every_bit_pattern_is_data(ranks):
    inputs = [any_bits((ranks, n), dtype) for n in (30_000, 700_000) for dtype in DTYPES]
    subnormals = [(x.view(f"u{x.itemsize}") & 0x7F).view(x.dtype) for x in inputs[:3]]
    check_every_way(inputs + subnormals, NATIVE)
    check_every_way(inputs + subnormals, NATIVE, jr.pmean, oracle.pmean)


@every_implementation
@pytest.mark.x64
def test_sums_that_depend_on_order_and_width(options):
    cancelling = column([1e8, 1, -1e8, 1], np.float32)
    narrow = column([256, 1, 1, 2], jnp.bfloat16)
    assert (oracle.psum(cancelling), oracle.psum(narrow)) == (1.0, 260)
    check_every_way([cancelling, narrow], options)


@every_implementation
def test_negative_zero_and_the_nan_with_all_bits_set(options):
    zeros = [np.full((4, 1000), -0.0, dtype) for dtype in DTYPES]
    nans = [np.full((4, 4000), 255, np.uint8).view(dtype) for dtype in DTYPES]
    assert all(np.signbit(oracle.psum(x).astype(np.float32)).all() for x in zeros)
    check_every_way(zeros + nans, options)


@every_implementation
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_neighbouring_casts_do_not_skip_a_rounding(dtype, options):
    def reduce(x, axis, **options):
        return jr.psum((x * 3).astype(dtype), axis, **options).astype(jnp.float32) * 3

    xs = normal((4, 1000))
    expected = oracle.psum((xs * 3).astype(dtype)).astype(np.float32) * 3
    assert_same_bits(run_with(options, reduce, xs), expected)


@every_implementation
def test_shapes(options):
    inputs = [normal((3, *shape)) for shape in [(), (1,), (5, 3, 7)]]
    check_every_way(inputs, options)


@every_implementation
def test_empty_arrays(options):
    def reduce(x, axis, **options):
        # They are made in here, because jax 0.11.2 crashes on one that enters a shard_map.
        empty, total = jr.psum((x[:0], x), axis, **options)
        alone = jr.pmean(x[:0], axis, **options)
        assert empty.shape == alone.shape == (0, 2)
        return jnp.concatenate([empty, total, alone])

    xs = normal((3, 4, 2))
    assert_same_bits(run_with(options, reduce, xs), oracle.psum(xs))


def test_a_row_does_not_depend_on_its_batch():
    xs = normal((4, 300, 1000), jnp.bfloat16)
    whole, alone = run(lambda x: (jr.psum(x, "i"), jr.psum(x[123], "i")), xs)
    assert_same_bits(whole[:, 123], alone)


def test_inputs_stream_through_a_small_workspace():
    code = """
        for ranks in {2, min(7, jax.device_count())}:
            for count in (2**16 // 4, 2**16 // 4 + 1, 100_003):
                xs = normal((ranks, count))
                both = run(lambda x: [jr.psum(x, "i", algorithm=a) for a in ALGORITHMS], xs)
                assert_same_bits(np.stack(both), oracle.psum(xs))
    """
    run_python(code, JAXREDUCE_WORKSPACE_BYTES=str(2**16))


@pytest.mark.large
def test_more_than_two_to_the_31_elements():
    count, period = 2**31 + 8, 8 * 257
    rest = count % period

    def reduce(rank):
        pattern = (jnp.arange(period) % 101 * (rank + 1)).astype(jnp.float16)
        x = jnp.resize(pattern, (count // period + 1, period)).ravel()[:count]
        total = jr.psum(x, "i")
        rows = total[: count - rest].reshape(-1, period)
        return rows.min(0), rows.max(0), lax.slice(total, (count - rest,), (count,))

    mesh, ranks = make_mesh(i=2), np.arange(2)
    least, most, tail = compile_checked(on_ranks(reduce, mesh), ranks)(ranks)
    expected = (np.arange(period) % 101 * 3).astype(np.float16)
    assert_same_bits(np.stack([least, most]), expected)
    assert_same_bits(np.asarray(tail), expected[:rest])


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_fallbacks_arithmetic_on_one_device(dtype):
    """An axis of vmap takes the fallback without NCCL, so this runs on a shared GPU too."""

    def mean(x):
        return jr.pmean((x * 3).astype(dtype), "v", deterministic=True).astype(jnp.float32) * 3

    xs = normal((7, 10_000))
    expected = oracle.pmean((xs * 3).astype(dtype)).astype(np.float32) * 3
    assert_same_bits(np.asarray(jax.jit(jax.vmap(mean, axis_name="v"))(xs)), expected)


@needs_xla_collectives
@pytest.mark.parametrize("ranks", [9, 12])
def test_deterministic_holds_beyond_eight_ranks(ranks):
    inputs = [normal((ranks, n), dtype) for n in (5, 70_001) for dtype in DTYPES]
    check_every_way(inputs, {"deterministic": True})
    check_every_way(inputs, {"deterministic": True}, jr.pmean, oracle.pmean)


@needs_xla_collectives
def test_deterministic_holds_for_a_float_without_a_kernel():
    xs = (normal((5, 100)) / 3).astype(jnp.float8_e4m3fn)
    assert_same_bits(run_with(XLA, jr.psum, xs), oracle.psum(xs))


@needs_xla_collectives
@pytest.mark.parametrize("dtype", [np.int32, np.uint8, bool, np.float32])
@pytest.mark.parametrize(("ours", "theirs"), [(jr.psum, lax.psum), (jr.pmean, lax.pmean)])
def test_the_plain_fallback_agrees_with_lax(ours, theirs, dtype):
    xs = np.abs(normal((4, 100)) * 9).astype(int).astype(dtype)
    pair = run(lambda x: (ours(x, "i", implementation="xla"), theirs(x, "i")), xs, native=False)
    assert_same_bits(*pair)


@needs_xla_collectives
def test_a_float16_mean_does_not_overflow_in_the_fallback():
    xs = np.full((4, 8), 20000, np.float16)
    assert (run_with({"implementation": "xla"}, jr.pmean, xs) == 20000).all()


@needs_xla_collectives
@pytest.mark.parametrize("x64", [False, True])
def test_the_mean_of_integers_has_the_dtype_of_laxs(x64):
    xs, groups = np.int32([[1], [2], [4]]), [[0, 1], [2]]
    with jax.enable_x64(x64):
        means = run(lambda x: jr.pmean(x, "i", axis_index_groups=groups), xs, native=False)
        assert_same_bits(means, np.float32([[1.5], [1.5], [4]]))
        ours, theirs = (module.pmean(jnp.arange(3), ()) for module in (jr, jax.lax))
        assert_same_bits(np.asarray(ours), np.asarray(theirs))
