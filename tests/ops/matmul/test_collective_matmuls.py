"""all_gather_matmul and matmul_psum_scatter."""

import functools
import types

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
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

GATHER, SCATTER = ("all_gather_matmul", "matmul_reduce_scatter")
if not ON_HOPPER:
    GATHER, SCATTER = ("all_gather", "reduce_scatter")

LAX = types.SimpleNamespace(
    all_gather_matmul=lambda x, w, name, axis=0, **kwargs: jnp.matmul(
        lax.all_gather(x, name, axis=axis, tiled=True), w, **kwargs
    ),
    matmul_psum_scatter=lambda x, w, name, scatter_dimension=0, **kwargs: lax.psum_scatter(
        jnp.matmul(x, w, **kwargs), name, scatter_dimension=scatter_dimension, tiled=True
    ),
)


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


def mlp(ops, x, w, v, **kwargs):
    hidden = jnp.tanh(ops.all_gather_matmul(x, w, "i", axis=1, **kwargs)).astype(x.dtype)
    return jnp.sin(ops.matmul_psum_scatter(hidden, v, "i", scatter_dimension=1, **kwargs))


def gradient(function, argnums=(0, 1, 2)):
    def total(ops, *args):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(ops, *args)))

    return lambda ops, *args: jax.grad(functools.partial(total, ops), argnums)(*args)


def batched(in_axes):
    def program(ops, *args):
        args = [
            x if d is None else jnp.stack([x, -x / 2], d)
            for x, d in zip(args, in_axes, strict=True)
        ]
        return jax.vmap(functools.partial(mlp, ops), in_axes)(*args)

    return program


PROGRAMS = {
    "forward": mlp,
    "grad": gradient(mlp),
    "grad_of_weights": gradient(mlp, (2,)),
    "second_order": gradient(gradient(mlp)),
    "jvp": lambda ops, *args: jax.jvp(functools.partial(mlp, ops), args, args),
    "remat": gradient(lambda ops, *args: jax.checkpoint(functools.partial(mlp, ops))(*args)),
    "vmap_of_rows": gradient(batched((1, None, None))),
    "vmap_of_weights": gradient(batched((None, 2, 0))),
    "vmap_of_the_second": batched((None, None, 0)),
    "linear_in_rhs": lambda ops, x, w, v: jax.linear_transpose(
        lambda w: ops.all_gather_matmul(x, w, "i"), w
    )(ops.all_gather_matmul(x, w, "i")),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.x64
def test_transformations_agree_with_lax(name, check_vma):
    args = [normal((4, *shape), seed=len(shape)) / 3 for shape in [(2, 3, 4), (4, 5), (5, 6)]]

    def results(ops, mesh):
        program = functools.partial(PROGRAMS[name], ops)
        return run(program, *args, mesh=mesh, native=ops is jr, check_vma=check_vma)

    with jax.default_matmul_precision("float32"):
        actual = results(jr, make_mesh(i=2, j=2))
        expected = results(LAX, Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("i", "j")))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4, strict=True)
    jax.tree.map(close, actual, expected)


def test_preferred_element_type():
    def program(ops, *args):
        wide = functools.partial(mlp, preferred_element_type=jnp.float32, precision="highest")
        return wide(ops, *args), gradient(wide)(ops, *args)

    args = [(normal((2, *shape)) / 4).astype(jnp.bfloat16) for shape in [(2, 3, 4), (4, 5), (5, 6)]]
    actual = run(functools.partial(program, jr), *args)
    cpus = Mesh(jax.devices("cpu")[:2], ("i",))
    expected = run(functools.partial(program, LAX), *args, mesh=cpus, native=False)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), atol=0.03)


@needs_xla_collectives
def test_the_xla_implementation():
    def both(x, w):
        options = {"implementation": "xla", "deterministic": True}
        return jr.matmul_psum_scatter(jr.all_gather_matmul(x, w, "i", **options), w, "i", **options)

    xs, ws = integers((3, 128, 16)), integers((3, 16, 16), seed=1)
    partial = product(product(xs.reshape(-1, 16), ws), ws)
    result = run(both, xs, ws, native=False)
    assert_same_bits(result + xs.dtype.type(0), oracle.psum(partial).reshape(xs.shape))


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
    with pytest.raises(ValueError, match=r"but the last.*\(4, 3\) and \(3, 6\)"):
        lower((4, 3), (3, 6), **{dimension: -1})
    if function is jr.matmul_psum_scatter:
        with pytest.raises(ValueError, match=r"divisible.*\(5, 3\) and \(3, 6\)"):
            lower((5, 3), (3, 6))
