"""The contract of `compression`."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from formats import FORMATS
from harness import (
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
    run_with,
)

import jaxreduce as jr
from jaxreduce._src.numerics.codecs import CODECS

pytestmark = pytest.mark.kernels
SIZES = 1, 1100, 300_001
every_codec = pytest.mark.parametrize("codec", FORMATS)


def reduce_each(inputs, codec, options=NATIVE, collective=jr.psum):
    """Each input in a call of its own."""

    def each(xs, axis, **options):
        return [collective(x, axis, compression=codec, **options) for x in xs]

    return run_with(options, each, inputs)


def checked_sums(inputs, codec, options=NATIVE):
    """Rank 0's results, once all ranks have the oracle's bits."""
    results = reduce_each(inputs, codec, options)
    for result, xs in zip(results, inputs, strict=True):
        assert_same_bits(result, oracle.compressed_psum(xs, codec))
    return [result[0] for result in results]


def relative_error(result, xs):
    exact = xs.astype(np.float64).sum(0)
    return np.linalg.norm(result.astype(np.float64) - exact) / np.linalg.norm(exact)


# A pair has its own kernel. Other tests have groups of 3 to 5.
@every_codec
@pytest.mark.parametrize("ranks", [2, 8])
def test_bits_are_the_oracles(ranks, codec):
    checked_sums([normal((ranks, n), dtype) for n in SIZES for dtype in DTYPES], codec)


# The fallback has no code for particular sizes or groups, and each of its calls is slow to compile.
@needs_xla_collectives
@pytest.mark.parametrize(("ranks", "codec"), [*zip([2, 3, 8, 3, 2], FORMATS, strict=True)])
@pytest.mark.x64
def test_the_fallbacks_bits_are_the_oracles(ranks, codec):
    inputs = [
        normal((ranks, n), dtype) for n, dtype in zip(np.roll(SIZES, ranks), DTYPES, strict=True)
    ]
    checked_sums(inputs, codec, XLA)


@every_implementation
@every_codec
def test_mean_and_scatter(codec, options):
    inputs = [normal((5, 5, n), dtype) for n in (7, 50_001) for dtype in DTYPES]
    inputs = (
        inputs if options == NATIVE else inputs[[*FORMATS].index(codec) % 3 :: 3]
    )  # one dtype each
    means = reduce_each(inputs, codec, options, jr.pmean)
    chunks = reduce_each(inputs, codec, options, jr.psum_scatter)
    for xs, mean, chunk in zip(inputs, means, chunks, strict=True):
        assert_same_bits(mean, oracle.compressed_psum(xs, codec, divisor=5))
        assert_same_bits(chunk, oracle.compressed_psum_scatter(xs, codec))


@every_codec
def test_every_bit_pattern_at_every_magnitude(codec):
    inputs = [any_bits((3, 40_000), dtype) for dtype in DTYPES]
    for dtype in DTYPES:
        info = jnp.finfo(dtype)
        exponents = np.linspace(np.log2(float(info.smallest_subnormal)), info.maxexp, 2000)
        values = np.random.default_rng(0).uniform(-1, 1, (3, 2000, 128)) * 2 ** exponents[:, None]
        inputs.append(np.clip(values, -float(info.max), float(info.max)).astype(dtype))
    checked_sums(inputs, codec)


@every_codec
@pytest.mark.x64
def test_the_fallback_packs_the_oracles_bytes(codec):
    """On the default device, so this checks the fallback's codec on a shared GPU too."""
    blocks = normal((3, 300, FORMATS[codec].block), jnp.bfloat16).astype(np.float32)
    blocks[0, :5, 0] = np.inf, np.nan, 3.4e38, 9, -9
    blocks[0, 3:5, 1] = -9, 9
    blocks[1, 0] = 0
    blocks[1, 1:200, 7] *= 1.1 ** np.arange(199)
    packed = jax.jit(CODECS[codec].encode)(blocks)
    assert packed.shape[-1] == CODECS[codec].wire_bytes
    assert_same_bits(np.asarray(packed), FORMATS[codec].encode(blocks).bytes)
    total = jax.jit(lambda p: CODECS[codec].sum_in_order(p, blocks.dtype, 3))(packed)
    assert_same_bits(np.asarray(total), oracle.compressed_psum(blocks, codec, 3, quantizations=1))


@needs_xla_collectives
@pytest.mark.parametrize(
    ("codec", "rows"),
    {"q8": "32x34", "q6": "32x26", "q4": "32x18", "fp8": "8x130", "q4x": "32x19"}.items(),
)
def test_the_fallback_sends_packed_bytes(codec, rows):
    reduce = functools.partial(jr.psum, axis_name="i", compression=codec, implementation="xla")
    lowered = jax.jit(on_ranks(reduce, make_mesh(i=4))).lower(normal((4, 4096)))
    sent = re.findall(r"stablehlo\.(all_\w+).*: \(tensor<(\w+)>\)", lowered.as_text())
    assert sent == [("all_to_all", f"4x{rows}xui8"), ("all_gather", f"1x{rows}xui8")]


@needs_xla_collectives
def test_the_fallback_keeps_compression():
    xs = normal((12, 1000))
    result = run(lambda x: jr.psum(x, "i", compression="q6"), xs, native=False)
    assert_same_bits(result, oracle.compressed_psum(xs, "q6"))


@every_implementation
def test_uneven_index_groups(options):
    groups, xs = [[4, 0], [1, 3, 2]], normal((5, 1000))
    reduce = functools.partial(jr.pmean, compression="q8", axis_index_groups=groups)
    expected = oracle.in_groups(lambda ys: oracle.compressed_psum(ys, "q8", len(ys)), xs, groups)
    assert_same_bits(run_with(options, reduce, xs), expected)


@pytest.mark.parametrize(
    ("codec", "most"), {"q8": 0.008, "q6": 0.032, "q4": 0.128, "fp8": 0.04, "q4x": 0.122}.items()
)
def test_error_and_bias(codec, most):
    centred = [normal((8, 2**18), dtype) for dtype in DTYPES]
    shifted = [(normal((8, 2**18)) + 3).astype(dtype) for dtype in DTYPES]
    results = checked_sums(centred + shifted, codec)
    for result, xs in zip(results[:3], centred, strict=True):
        assert relative_error(result, xs) <= most
    for result, xs in zip(results[3:], shifted, strict=True):
        error = result.astype(np.float64) - xs.astype(np.float64).sum(0)
        assert abs(error.mean()) < 0.05 * error.std()


@every_implementation
@every_codec
def test_accuracy_does_not_depend_on_magnitude(codec, options):
    cases = [(jnp.bfloat16, 1), (jnp.bfloat16, 1e30), (jnp.bfloat16, 1e-28)]
    cases += [(np.float16, 1), (np.float16, 2e-5)]
    inputs = [(normal((4, 2**14)) * size).astype(dtype) for dtype, size in cases]
    errors = list(map(relative_error, checked_sums(inputs, codec, options), inputs))
    assert max(errors) < 1.1 * errors[0]


@every_implementation
@every_codec
def test_zeros_the_largest_values_and_infinity(codec, options):
    block = FORMATS[codec].block
    zeros = np.zeros((4, 64), np.float32)
    largest = [zeros.astype(dtype) for dtype in DTYPES]
    for xs in largest:
        xs[1, :3] = np.array([1, -1, 1]) * float(jnp.finfo(xs.dtype).max)
    # The true sum is 65504, and each rank's error is upward.
    on_the_edge = np.full((4, 32), 16376, np.float16)
    infinity = normal((4, 3 * block), np.float16)
    infinity[2, block + 8] = np.inf
    overflow = np.full((4, 32), 60000, np.float16)
    checked_sums([zeros + 2e-35], codec, options)
    inputs = [zeros, *largest, on_the_edge, infinity, overflow]
    zero, *finite, spoiled, overflowed = checked_sums(inputs, codec, options)

    assert_same_bits(zero, zeros[0])
    for result, xs in zip(finite, inputs[1:5], strict=True):
        assert relative_error(result, xs) < CODECS[codec].tolerance
    assert np.isfinite(spoiled).tolist() == [True] * block + [False] * block + [True] * block
    assert not np.isfinite(overflowed).any()


@every_implementation
def test_each_leaf_starts_a_block(options):
    tree = [normal((4, 45)), normal((4, 5), seed=1) * 1e-3, normal((4, 2, 9), seed=2)]
    results = run_with(options, functools.partial(jr.psum, compression="q8"), tree)
    for result, xs in zip(results, tree, strict=True):
        assert_same_bits(result, oracle.compressed_psum(xs, "q8"))


def test_rows_do_not_depend_on_their_batch():
    reduce = functools.partial(jr.psum, axis_name="i", compression="q4")
    whole, alone = run(lambda x: (reduce(x), reduce(x[77])), normal((4, 100, 96)))
    assert_same_bits(whole[:, 77], alone)


@pytest.mark.parametrize("collective", [jr.psum, jr.psum_scatter])
@pytest.mark.x64
def test_vmap_gives_what_a_loop_does(collective):
    reduce = functools.partial(collective, axis_name="i", compression="q4")

    def both(x):
        return jax.vmap(reduce, 2)(x), jnp.stack([reduce(x[:, :, i]) for i in range(3)])

    assert_same_bits(*run(both, normal((4, 4, 10, 3))))


def test_gradients_pass_straight_through():
    def gradient(x, weights):
        return jax.grad(lambda x: (jr.psum(x, "i", compression="q4") * weights).sum())(x)

    mesh, weights = make_mesh(i=4), normal(100, seed=1)
    xs = normal((4, 100))
    compiled = compile_checked(on_ranks(lambda x: gradient(x, weights), mesh), xs, native=None)
    assert_same_bits(np.asarray(compiled(xs)), weights)


def test_pvary_and_all_gather_compress_only_their_gradient():
    def program(ct):
        ones = jnp.ones(ct.shape[1:], ct.dtype) / 3
        marked, pull = jax.vjp(lambda x: jr.pvary(x, "i", compression="q6"), ones)
        gathered, scatter = jax.vjp(lambda x: jr.all_gather(x, "i", compression="q6"), ct[0])
        return marked, pull(ct[0])[0], gathered, scatter(ct)[0]

    cts = normal((4, 4, 70))
    marked, summed, gathered, scattered = run(program, cts)
    assert_same_bits(marked, np.full(70, 1 / 3, np.float32))
    assert_same_bits(summed, oracle.compressed_psum(cts[:, 0], "q6"))
    assert_same_bits(gathered, cts[:, 0])
    assert_same_bits(scattered, oracle.compressed_psum_scatter(cts, "q6"))
