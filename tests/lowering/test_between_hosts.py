"""The steps of collectives that span hosts, through API calls and `enable`, in one process."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cluster import of_each_host, pose
from enabling import compile_enabled
from harness import (
    NATIVE,
    ON_GPU,
    any_bits,
    assert_same_bits,
    integers,
    native_calls,
    needs_cuda,
    needs_xla_collectives,
    normal,
    on_ranks,
    shard_rows,
    xla_collectives,
)
from jax import lax
from measuring import Stopwatch

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.late import deciding

pytestmark = [needs_xla_collectives, pytest.mark.kernels]
needs_pass = pytest.mark.skipif(
    bool(compiling.why_no_hook(jax.default_backend())), reason="needs the pass"
)
# NCCL can hang among more than 4 ranks that share a GPU.
only_on_cpus = pytest.mark.skipif(ON_GPU, reason="needs more than 4 of NCCL's ranks")

LAYOUTS = [
    ("aabb", "q8", jnp.bfloat16),
    ("abba", "fp8", np.float16),
    ("abcd", "q4x", np.float32),
    ("aaab", "q6", jnp.bfloat16),
    ("ab", "q4", np.float16),
    pytest.param("abcabc", "q4", np.float32, marks=only_on_cpus),
    pytest.param("abcdefghijkl", "q8", np.float32, marks=only_on_cpus),
]


@pytest.fixture
def compresses_all_sizes(monkeypatch):
    monkeypatch.setattr(deciding.Decider, "_least_compressed_bytes", lambda *_: 0)


def run(function, mesh, *stacked, **options):
    """Under `enable`, if there are options. Also returns the compiled program."""
    jitted, args = jax.jit(on_ranks(function, mesh, check_vma=False)), shard_rows(stacked, mesh)
    compiled = (
        compile_enabled(jitted, *args, **options) if options else jitted.lower(*args).compile()
    )
    assert {"pack", "unpack"} <= set(native_calls(compiled))
    return jax.device_get(compiled(*args)), compiled


def assert_compressed(results, arrays, hosts, codec):
    """The sums, the scatters and the gathers of these arrays."""
    for xs, total, part, gathered in zip(arrays, *results, strict=True):
        sent = of_each_host(xs, hosts)
        parts = [oracle.compressed_psum(sent[:, r], codec, quantizations=1) for r in range(len(xs))]
        assert_same_bits(total, oracle.compressed_psum(sent, codec).astype(xs.dtype))
        assert_same_bits(part, np.stack(parts).astype(xs.dtype))
        assert_same_bits(gathered, oracle.decoded(xs.reshape(len(xs), -1), codec).reshape(xs.shape))


@pytest.mark.parametrize(("hosts", "codec", "dtype"), LAYOUTS)
def test_api_calls_encode_only_what_crosses(monkeypatch, hosts, codec, dtype):
    ranks = len(hosts)
    arrays = [normal((ranks, ranks, n), dtype, seed=n) for n in (1001, 3, 4096)]
    arrays[0][0, 1, 500], arrays[2][1, 0, :40] = np.inf, 0

    def program(xs):
        sums = [f(xs, "i", compression=codec, **NATIVE) for f in (jr.psum, jr.psum_scatter)]
        return *sums, jr.all_gather(xs, "i", forward_compression=codec, **NATIVE)

    assert_compressed(run(program, pose(monkeypatch, hosts), arrays)[0], arrays, hosts, codec)


@needs_pass
@pytest.mark.parametrize(("hosts", "codec", "dtype"), LAYOUTS)
def test_enable_has_the_same_bits(monkeypatch, compresses_all_sizes, hosts, codec, dtype):
    ranks = len(hosts)
    arrays = [normal((ranks, ranks, n), dtype if ON_GPU else np.float32, n) for n in (1001, 4096)]

    def program(xs):
        return [f(xs, "i") for f in (lax.psum, lax.psum_scatter, lax.all_gather)]

    results, compiled = run(
        program, pose(monkeypatch, hosts), arrays, compression=codec, where="all"
    )
    assert_compressed(results, arrays, hosts, codec)
    rows = jr.explain(compiled)
    assert {row.operation for row in rows} == {"psum", "psum_scatter", "all_gather"}
    assert {(row.implementation, row.codec, row.group) for row in rows} == {
        ("native + xla", codec, f"1 x {ranks}")
    }


def test_a_mean_of_more_arrays_than_one_kernel_takes(monkeypatch):
    arrays = [normal((4, n), seed=n) for n in range(1, 140, 2)]
    mesh = pose(monkeypatch, "aabb")
    means, _ = run(lambda xs: jr.pmean(xs, "i", compression="q8"), mesh, arrays)
    for xs, mean in zip(arrays, means, strict=True):
        assert_same_bits(mean, oracle.compressed_psum(of_each_host(xs, "aabb") / 2, "q8", 2))


@pytest.mark.x64
@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32, np.complex64, np.float64])
def test_ordered_sums_have_the_bits_of_one_host(monkeypatch, dtype):
    def program(x):
        ways = [{"algorithm": "two_shot"}, {"deterministic": True}]
        return [[f(x, "i", **way) for f in (jr.psum, jr.pmean, jr.psum_scatter)] for way in ways]

    xs = (normal((3, 3, 333)) * np.float64(0.1)).astype(dtype)
    xs[:, 0, 0] = -0.0
    xs = xs * np.complex64(1 + 2j) if dtype == np.complex64 else xs
    with jax.enable_x64():
        results, _ = run(program, pose(monkeypatch, "aab"), xs)
    for total, mean, part in results:
        assert_same_bits(total, oracle.psum(xs))
        assert_same_bits(mean, oracle.pmean(xs))
        assert_same_bits(part, oracle.psum(xs))


@needs_pass
def test_enable_keeps_the_rank_order_in_a_loop(monkeypatch):
    def program(small, large):
        return lax.fori_loop(0, 2, lambda _, x: lax.psum(x, "i"), small), lax.psum(large, "i")

    small, large = normal((4,)), normal((4, 70_001))
    results, compiled = run(program, pose(monkeypatch, "aabb"), small, large, deterministic=True)
    assert_same_bits(results[0], oracle.psum(np.stack([oracle.psum(small)] * 4)))
    assert_same_bits(results[1], oracle.psum(large))
    assert {(row.algorithm, row.count) for row in jr.explain(compiled)} == {
        ("one_shot", 2),
        ("two_shot", 1),
    }


def test_plain_gathers_keep_every_bit_and_integers_wrap(monkeypatch):
    moved = [any_bits((4, 37), dtype) for dtype in (np.int8, np.uint32, np.complex64)]
    moved += [integers((4, 5), bool), integers((4, 5), np.float32)]
    expected = [*moved, moved[-1], moved[-1]]
    counts = any_bits((4, 4, 9), np.int32)

    def program(moved, x):
        sums = [f(x, "i", **NATIVE) for f in (jr.psum, jr.psum_scatter)]
        narrow = [moved[-1].astype(dtype) for dtype in (jnp.int4, jnp.float4_e2m1fn)]
        gathered = jr.all_gather([*moved, *narrow], "i", **NATIVE)
        return [*gathered[:-2], *(y.astype(np.float32) for y in gathered[-2:])], sums

    (gathered, sums), _ = run(program, pose(monkeypatch, "abab"), moved, counts)
    jax.tree.map(assert_same_bits, (gathered, sums), (expected, [oracle.psum(counts)] * 2))


@needs_pass
def test_where_and_a_codec_for_gathers(monkeypatch, compresses_all_sizes):
    """XLA may combine the two sums. The one that is not compressed then stays its own."""

    def program(x, y):
        return *lax.psum((x, y), "i"), lax.all_gather(x, "i")

    xs, ys = normal((4, 640)), integers((4, 96), np.float32)
    options = {
        "compression": "q4",
        "forward_compression": "q8",
        "where": lambda t: t.shape != (96,),
    }
    results, compiled = run(
        lambda x, y: program(x, y.reshape(96)), pose(monkeypatch, "aabb"), xs, ys, **options
    )
    assert_same_bits(results[0], oracle.compressed_psum(of_each_host(xs, "aabb"), "q4"))
    assert_same_bits(results[1], oracle.psum(ys))
    assert_same_bits(results[2], oracle.decoded(xs, "q8"))
    assert {(row.operation, row.codec, row.implementation) for row in jr.explain(compiled)} == {
        ("psum", "q4", "native + xla"),
        ("psum", None, "xla"),
        ("all_gather", "q8", "native + xla"),
    }


@needs_pass
@pytest.mark.parametrize("hosts", ["aabb", "abcd", "aaaa"])
def test_enable_leaves_the_steps_and_fallbacks_of_api_calls(
    monkeypatch, compresses_all_sizes, hosts
):
    def program(x):
        ways = {}, {"deterministic": True}, {"implementation": "xla"}
        sums = [jr.psum(x + i, "i", **way) - 4 * i for i, way in enumerate(ways)]
        return sums, jr.all_gather(x, "i"), lax.psum(-x, "i")

    mesh, xs = pose(monkeypatch, hosts), integers((4, 640), np.float32) * 101 + 1
    options = {"compression": "q4", "where": "all", **NATIVE}
    compiled = compile_enabled(on_ranks(program, mesh), shard_rows(xs, mesh), **options)
    sums, gathered, compressed = jax.device_get(compiled(shard_rows(xs, mesh)))
    for total in sums:
        assert_same_bits(total, oracle.psum(xs))
    assert_same_bits(gathered, xs)
    sent = -xs if hosts == "aaaa" else of_each_host(-xs, hosts)
    assert_same_bits(compressed, oracle.compressed_psum(sent, "q4"))


def test_feedback_with_one_rank_a_host_and_an_algorithm_that_is_not_met(monkeypatch):
    def program(x):
        total, residual = jr.psum_with_feedback(x, 0 * x, "i", compression="q4", **NATIVE)
        return total + jr.psum(residual, "i", algorithm="direct")

    with pytest.warns(RuntimeWarning, match="'direct' runs as 'two_shot', because the group spans"):
        total, _ = run(program, pose(monkeypatch, "abcd"), xs := normal((4, 1000)))
    np.testing.assert_allclose(total[0], xs.sum(0), atol=1e-5)


@needs_cuda
@needs_pass
@pytest.mark.parametrize(("seconds", "expected"), [(1, "native + xla"), (3, "xla")])
def test_without_options_two_levels_have_to_win_a_measurement(
    monkeypatch, tmp_path, seconds, expected
):
    watch, mesh = Stopwatch(monkeypatch, tmp_path, two_level=seconds), pose(monkeypatch, "aabb")
    xs = integers((4, 1 << 16), np.float32)
    gather = on_ranks(lambda x: lax.all_gather(x, "i"), mesh)
    compiled = compile_enabled(gather, shard_rows(xs, mesh))
    assert watch.contests == [["two_level", "xla"]]
    watch.restart()
    assert [row.implementation for row in jr.explain(compiled)] == [expected]
    assert xla_collectives(compiled) == ["all-gather"]
    assert_same_bits(np.asarray(compiled(shard_rows(xs, mesh))), xs)
