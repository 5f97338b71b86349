"""all_gather_matmul and matmul_psum_scatter."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import ranges
from harness import (
    ON_HOPPER,
    assert_same_bits,
    compile_checked,
    integers,
    make_mesh,
    native_calls,
    needs_gpu,
    needs_hopper,
    needs_xla_collectives,
    normal,
    on_ranks,
    product,
    run,
    shard_rows,
)
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

GATHER, SCATTER = ("all_gather_matmul", "matmul_reduce_scatter")
if not ON_HOPPER:
    GATHER, SCATTER = ("all_gather", "reduce_scatter")


def run_checked(function, expected_calls, *stacked):
    mesh = make_mesh(i=len(stacked[0]))
    args = shard_rows(stacked, mesh)
    compiled = compile_checked(on_ranks(function, mesh), *args)
    assert sorted(native_calls(compiled)) == sorted(expected_calls)
    return jax.device_get(compiled(*args))


SHAPES = [(2, 128, 8, 8, jnp.float16), (3, 384, 1000, 520, jnp.bfloat16)]
SHAPES += [
    pytest.param(4, 1024, 2048, 1024, jnp.bfloat16, marks=needs_hopper),
    pytest.param(8, 256, 72, 4104, jnp.float16, marks=needs_hopper),
]


@pytest.mark.parametrize(("ranks", "rows", "k", "n", "dtype"), SHAPES)
def test_all_gather_matmul(ranks, rows, k, n, dtype):
    xs, ws = integers((ranks, rows, k), dtype), integers((ranks, k, n), dtype, 1)

    def both(x, w):
        return [jr.all_gather_matmul(x, w, "i", algorithm=a) for a in ("direct", "two_shot")]

    for result in run_checked(both, [GATHER] * 2, xs, ws):
        assert_same_bits(result + dtype(0), product(xs.reshape(-1, k), ws))


@pytest.mark.parametrize(("ranks", "rows", "k", "n", "dtype"), SHAPES)
def test_matmul_psum_scatter_sums_in_rank_order(ranks, rows, k, n, dtype):
    def both(x, w):
        choices = {"algorithm": "direct"}, {"algorithm": "two_shot"}, {"compression": "q6"}
        return [jr.matmul_psum_scatter(x, w, "i", **options) for options in choices]

    xs, ws = integers((ranks, ranks * rows, k), dtype), integers((ranks, k, n), dtype, 1)
    direct, staged, compressed = run_checked(both, [SCATTER] * 3, xs, ws)
    partial = product(xs, ws).reshape(ranks, ranks, rows, n)
    assert_same_bits(direct + dtype(0), oracle.psum(partial))
    assert_same_bits(staged, direct)
    assert_same_bits(compressed, oracle.compressed_psum_scatter(partial, "q6"))


def column_chunks(products):
    """`[r, p]` is rank r's chunk for rank p."""
    return np.stack(np.split(products, len(products), -1), 1)


# `part` is a rank's share of the last dimension, and `other` the length that is not divided.
COLUMN_SHAPES = [
    (2, (1,), 32, 8, jnp.float16),
    (3, (3, 67), 96, 520, jnp.bfloat16),
    (4, (130,), 1024, 72, jnp.bfloat16),
    (8, (77,), 160, 264, jnp.float16),
    pytest.param(2, (4099,), 2048, 1024, jnp.bfloat16, marks=needs_hopper),
    pytest.param(4, (2, 1000), 544, 2056, jnp.float16, marks=needs_hopper),
    pytest.param(8, (515,), 1024, 136, jnp.bfloat16, marks=needs_hopper),
]


@pytest.mark.parametrize(("ranks", "rows", "part", "other", "dtype"), COLUMN_SHAPES)
def test_all_gather_matmul_of_columns(ranks, rows, part, other, dtype):
    def both(x, w):
        choices = "direct", "two_shot"
        return [jr.all_gather_matmul(x, w, "i", axis=-1, algorithm=a) for a in choices]

    xs, ws = integers((ranks, *rows, part), dtype), integers((ranks, ranks * part, other), dtype, 1)
    expected = np.stack([product(np.concatenate(xs, -1), w) for w in ws])
    for result in run_checked(both, [GATHER] * 2, xs, ws):
        assert_same_bits(result + dtype(0), expected)


@pytest.mark.parametrize(("ranks", "rows", "part", "other", "dtype"), COLUMN_SHAPES)
def test_matmul_psum_scatter_of_columns(ranks, rows, part, other, dtype):
    def both(x, w):
        choices = {"algorithm": "direct"}, {"algorithm": "two_shot"}, {"compression": "q6"}
        return [jr.matmul_psum_scatter(x, w, "i", scatter_dimension=-1, **c) for c in choices]

    xs, ws = (
        integers((ranks, *rows, other), dtype),
        integers((ranks, other, ranks * part), dtype, 1),
    )
    calls = [SCATTER, SCATTER, "reduce_scatter" if part % 1024 else SCATTER]
    direct, staged, compressed = run_checked(both, calls, xs, ws)
    partial = column_chunks(np.stack(list(map(product, xs, ws))))
    assert_same_bits(direct + dtype(0), oracle.psum(partial))
    assert_same_bits(staged, direct)
    assert_same_bits(compressed, oracle.compressed_psum_scatter(partial, "q6"))


@pytest.mark.parametrize(("ranks", "part"), [(2, 64), (4, 32), (2, 40)])
def test_columns_and_their_gradients_are_fused_in_whole_runs(ranks, part):
    def both(x, w, ct):
        y, pull = jax.vjp(functools.partial(jr.all_gather_matmul, axis_name="i", axis=-1), x, w)
        return y, *pull(ct)

    xs, ws = integers((ranks, 100, part)), integers((ranks, ranks * part, 24), seed=1)
    cts, whole = integers((ranks, 100, 24), seed=2), np.concatenate(xs, -1)
    calls = ["all_gather", "reduce_scatter"] if part % 32 else [GATHER, SCATTER]
    d_xs = oracle.psum(column_chunks(product(cts, ws.swapaxes(1, 2))))
    expected = product(whole, ws), d_xs, product(whole.T, cts)
    for ours, exact in zip(run_checked(both, calls, xs, ws, cts), expected, strict=True):
        assert_same_bits(ours + xs.dtype.type(0), exact)
    if ON_HOPPER:
        for row in jr.explain(on_ranks(both, make_mesh(i=ranks)), xs, ws, cts):
            assert ("multiple of 32" in (row.reason or "")) == bool(part % 32)


@pytest.mark.parametrize("part", [16, 32])  # half a block, and a whole one
def test_each_example_of_a_vmap_starts_a_block_of_columns(part):
    def examples(xs, w):
        options = {"scatter_dimension": -1, "compression": "q6"}
        return jax.vmap(lambda x: jr.matmul_psum_scatter(x, w, "i", **options))(xs)

    xs, ws = integers((2, 2, 3, 8)), integers((2, 8, 2 * part), seed=1)
    result = run(examples, xs, ws)
    for i in range(2):
        partial = column_chunks(product(xs[:, i], ws))
        assert_same_bits(result[:, i], oracle.compressed_psum_scatter(partial, "q6"))


@pytest.mark.parametrize(
    ("rows", "k", "dtype"), [(100, 64, jnp.bfloat16), (128, 60, jnp.float16), (128, 64, np.float32)]
)
def test_what_the_kernel_cannot_tile_gets_the_native_collective(rows, k, dtype):
    def both(x, w):
        return jr.matmul_psum_scatter(jr.all_gather_matmul(x, w, "i"), w.T, "i")

    xs, ws = integers((2, rows, k), dtype), integers((2, k, 8), dtype, 1)
    result = run_checked(both, ["all_gather", "reduce_scatter"], xs, ws)
    partial = product(product(xs.reshape(-1, k), ws), ws.swapaxes(1, 2))
    assert_same_bits(result + dtype(0), oracle.psum(partial).reshape(xs.shape))


@needs_gpu
def test_replays_wait_for_this_runs_data():
    def chain(x, w):  # long enough for XLA to make a CUDA graph of it
        for _ in range(4):
            x = jr.matmul_psum_scatter(jr.all_gather_matmul(x, w, "i"), w, "i") / 4
        return x

    mesh = make_mesh(i=4)
    ws = shard_rows(np.stack([np.eye(512, dtype=jnp.bfloat16)[::-1]] * 4), mesh)
    compiled = compile_checked(on_ranks(chain, mesh), shard_rows(integers((4, 256, 512)), mesh), ws)
    before = ranges.count(GATHER)
    for seed in range(30):
        xs = integers((4, 256, 512), seed=seed)
        assert_same_bits(np.asarray(compiled(shard_rows(xs, mesh), ws)) + xs.dtype.type(0), xs)
    # A graph's replay runs no handler. Without graphs, they would run 30 times on every rank.
    assert 0 < ranges.count(GATHER) - before < 30 * 4 * 4 / 2


@needs_hopper
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_error_is_that_of_xlas_matmul(dtype):
    def both_ways(x, w):
        whole = jr.all_gather(x, "i", tiled=True)
        ours = jr.all_gather_matmul(x, w, "i"), jr.matmul_psum_scatter(whole, w, "i")
        return ours, (whole @ w, jr.psum_scatter(whole @ w, "i", tiled=True))

    xs, ws = normal((2, 256, 2048), dtype), normal((2, 2048, 256), dtype, 1)
    exact = xs.reshape(512, -1).astype(np.float32) @ ws.astype(np.float32)
    references = exact, exact.sum(0).reshape(2, 256, 256)
    for ours, xlas, reference in zip(*run(both_ways, xs, ws), references, strict=True):
        assert np.linalg.norm(ours - reference) <= 1.1 * np.linalg.norm(xlas - reference)


@needs_xla_collectives
def test_the_xla_implementation():
    def both(x, w):
        options = {"implementation": "xla", "deterministic": True}
        return jr.matmul_psum_scatter(jr.all_gather_matmul(x, w, "i", **options), w, "i", **options)

    xs, ws = integers((3, 128, 16)), integers((3, 16, 16), seed=1)
    partial = product(product(xs.reshape(-1, 16), ws), ws)
    result = run(both, xs, ws, native=False)
    assert_same_bits(result + xs.dtype.type(0), oracle.psum(partial).reshape(xs.shape))


@needs_xla_collectives
def test_the_xla_implementation_of_columns():
    def both(x, w):
        options = {"implementation": "xla", "deterministic": True}
        hidden = jr.all_gather_matmul(x, w, "i", axis=1, **options)
        return jr.matmul_psum_scatter(hidden, w.T, "i", scatter_dimension=1, **options)

    xs, ws = integers((3, 5, 8)), integers((3, 24, 16), seed=1)
    partial = product(product(np.concatenate(xs, -1), ws), ws.swapaxes(1, 2))
    result = run(both, xs, ws, native=False)
    assert_same_bits(result + xs.dtype.type(0), oracle.psum(column_chunks(partial)))


class Mlp(nn.Module):
    """Sequence-parallel if it is given an axis."""

    hidden: int
    axis: str | None = None

    @nn.compact
    def __call__(self, x):
        init, width = nn.initializers.lecun_normal(), x.shape[-1]
        up = self.param("up", init, (width, self.hidden), x.dtype)
        down = self.param("down", init, (self.hidden, width), x.dtype)
        if self.axis is None:
            return nn.gelu(x @ up) @ down
        hidden = nn.gelu(jr.all_gather_matmul(x, up, self.axis, axis=1))
        return jr.matmul_psum_scatter(hidden, down, self.axis, scatter_dimension=1)


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_sequence_parallel_flax_mlp_matches_one_device(replicas):
    x, ct = (normal((4, 512, 256), jnp.bfloat16, seed) for seed in range(2))
    params = jax.device_get(Mlp(1024).init(jax.random.key(0), x))

    def forward_and_backward(apply, params, x, ct):
        y, pull = jax.vjp(apply, params, x)
        return y, pull(ct)

    tokens, weights = P("data", "model"), {"params": {"up": P(None, "model"), "down": P("model")}}
    parallel = jax.shard_map(
        functools.partial(forward_and_backward, Mlp(256, "model").apply),
        mesh=make_mesh(data=replicas, model=4),
        in_specs=(weights, tokens, tokens),
        out_specs=(tokens, (weights, tokens)),
    )
    compiled = compile_checked(parallel, params, x, ct)
    calls = sorted(call for call in native_calls(compiled) if call != "all_reduce")
    assert calls == [GATHER] * 2 + [SCATTER] * 2
    wide = jax.tree.map(lambda v: v.astype(np.float32), (params, x, ct))
    alone = jax.jit(functools.partial(forward_and_backward, Mlp(1024).apply))
    results = jax.device_get((compiled(params, x, ct), alone(params, x, ct), alone(*wide)))
    for ours, one_device, exact in zip(*map(jax.tree.leaves, results), strict=True):
        assert np.linalg.norm(ours - exact) < 1.25 * np.linalg.norm(one_device - exact)


@pytest.mark.parametrize("function", [jr.all_gather_matmul, jr.matmul_psum_scatter])
def test_bad_operands(function):
    def lower(lhs, rhs, dtype=np.float32, **kwargs):
        program = on_ranks(lambda x, w: function(x, w, "i", **kwargs), make_mesh(i=2))
        jax.jit(program).lower(normal((2, *lhs)), normal((2, *rhs), dtype))

    with pytest.raises(ValueError, match=r"float32\[4, 3\] and float32\[5, 6\]"):
        lower((4, 3), (5, 6))
    with pytest.raises(ValueError, match=r"float32\[4\] and float32\[4, 6\]"):
        lower((4,), (4, 6))
    with pytest.raises(TypeError, match=r"float32\[4, 3\] and float16\[3, 6\]"):
        lower((4, 3), (3, 6), np.float16)
    dimension = "axis" if function is jr.all_gather_matmul else "scatter_dimension"
    with pytest.raises(ValueError, match=f"{dimension}=2 is out of bounds"):
        lower((4, 3), (3, 6), **{dimension: 2})
    if function is jr.all_gather_matmul:
        with pytest.raises(ValueError, match=r"k / 2\].*float32\[4, 3\] and float32\[3, 6\]"):
            lower((4, 3), (3, 6), axis=-1)
    else:
        with pytest.raises(ValueError, match=r"dimension 1 .*divisible.*\(4, 2\) and \(2, 5\)"):
            lower((4, 2), (2, 5), scatter_dimension=-1)
        with pytest.raises(ValueError, match=r"divisible.*\(5, 3\) and \(3, 6\)"):
            lower((5, 3), (3, 6))
