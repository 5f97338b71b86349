"""In a compiled program, `where` tells gradients, activations and statistics apart."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import compile_enabled, place
from harness import make_mesh, normal, on_ranks
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

SIDE = 512  # a square of float32 has 1 MiB


@pytest.fixture
def mesh():
    return make_mesh(i=2)


def whole(x, mesh):
    return lax.with_sharding_constraint(x, NamedSharding(mesh, P()))


def reasons(function, *args, **options):
    """Without those that fusing adds on GPUs."""
    rows = jr.explain(compile_enabled(function, *args, compression="q8", **options))
    rows = [row for row in rows if row.operation == "psum"]
    assert all(bool(row.codec) == row.reason.startswith("compressed") for row in rows), rows
    return sorted(row.reason.partition("; no matmul fused")[0] for row in rows)


@pytest.mark.parametrize(
    ("where", "reason"),
    [
        (None, "compressed: it is an activation"),
        ("gradients", "not compressed: it is not a gradient"),
    ],
)
def test_an_activation(mesh, where, reason):
    x, w = place(normal((SIDE, 64)), mesh, None, "i"), place(normal((64, SIDE)), mesh, "i")

    def layers(x, w):
        return lax.scan(
            lambda y, s: (y + whole(x * s @ w, mesh), None),
            jnp.zeros((SIDE, SIDE), x.dtype),
            w[:3, 0],
        )[0]

    assert reason in reasons(layers, x, w, where=where)


@pytest.mark.x64
def test_gradients_are_compressed_and_the_loss_beside_them_is_not(mesh):
    def loss(ws, x):
        layer = jax.checkpoint(lambda x, w: (jnp.tanh(x @ w), None))
        return jnp.mean(lax.scan(layer, x @ ws[0], ws[1])[0] ** 2)

    ws = [place(normal(shape) / 20, mesh) for shape in [(SIDE, SIDE), (2, SIDE, SIDE)]]
    x = place(normal((2048, SIDE)), mesh, "i")
    assert set(reasons(jax.value_and_grad(loss), ws, x)) == {
        "compressed: it is a gradient",
        "not compressed: it has fewer than 32 values",
    }


@pytest.mark.parametrize(
    "statistic",
    [
        lambda x: x.mean(0),
        lambda x: jnp.exp(x).sum(0).astype(jnp.float16),
        lambda x: jnp.einsum("bij,bij->ij", x, x),
        lambda x: jax.grad(
            lambda y: jnp.sum(jax.checkpoint(lambda z: jnp.sin(z - z.mean(0)[None]))(y) * y)
        )(x)[:, 0],
    ],
    ids=["mean", "sum of exponentials", "sum of squares", "recomputed"],
)
def test_a_large_statistic_is_never_compressed(mesh, statistic):
    x = place(normal((4, 2 * SIDE, SIDE)), mesh, "i")
    found = reasons(statistic, x)
    assert "not compressed: it is a statistic" in found
    assert set(found) <= {"not compressed: it is a statistic", "compressed: it is a gradient"}


def test_all_means_statistics_too(mesh):
    x = place(normal((4, SIDE, SIDE)), mesh, "i")
    assert reasons(lambda x: x.mean(0), x, where="all") == ["compressed: where='all' was given"]


def test_compression_that_would_slow_a_sum_is_skipped(mesh):
    x, w = place(normal((8, 64)), mesh, None, "i"), place(normal((64, SIDE)), mesh, "i")
    (reason,) = reasons(jnp.dot, x, w, where="all")
    assert reason == "not compressed: that would slow a call of under 1,048,576 bytes"


def test_a_function_learns_about_each_sum(mesh):
    def loss(w, x):
        return jnp.sum((x @ w) ** 2)

    seen, line = [], loss.__code__.co_firstlineno + 1
    w, x = place(normal((SIDE, SIDE)), mesh), place(normal((2048, SIDE)), mesh, "i")
    assert reasons(jax.grad(loss), w, x, where=seen.append) == [
        "not compressed: where= returned False"
    ]
    source = f"test_enable_where.py:{line}"
    assert seen == [jr.Transfer("psum", (SIDE, SIDE), np.dtype("float32"), 1 << 20, source, True)]


def test_its_error_reaches_the_caller(mesh):
    with pytest.raises(ZeroDivisionError):
        reasons(lambda x: x.sum(0), place(normal((2, 64)), mesh, "i"), where=lambda _: 1 / 0)


@pytest.mark.parametrize(
    "move",
    [
        lambda x, order: x[order],
        lambda x, order: (x @ jnp.eye(SIDE, dtype=x.dtype))[order],
        lambda x, order: jnp.take_along_axis(x, order[:, None], 0),
        lambda x, order: x[order // 2] + x[order[::-1]],
        lambda x, order: lax.dynamic_slice_in_dim(x, order[0] % 8, SIDE),
        lambda x, order: jnp.concatenate([x[:700], x[:100]]),
    ],
    ids=["index", "activation", "take", "two", "slice", "concatenate"],
)
def test_a_sum_that_only_moves_values_is_a_gather(mesh, move):
    values = normal((4 * SIDE, SIDE))
    order = np.random.default_rng(0).permutation(4 * SIDE)[: 2 * SIDE]
    args = place(values, mesh, "i"), place(order, mesh)
    compiled = compile_enabled(lambda *xs: whole(move(*xs), mesh), *args, compression="q8")
    assert not any(row.codec for row in jr.explain(compiled))
    np.testing.assert_array_equal(compiled(*args), jax.jit(move)(values, order))


@pytest.mark.parametrize(
    "mask",
    [
        lambda x, mine: jnp.where(mine, x, 0),
        lambda x, mine: x * mine.astype(x.dtype),
        lambda x, mine: lax.cond(mine, jnp.sin, jnp.zeros_like, x),
    ],
    ids=["where", "product", "branch"],
)
def test_so_is_a_broadcast_but_not_a_gradient(mesh, mask):
    def reasons_of(function):
        def total(x):
            return lax.psum(function(x, lax.axis_index("i") == 1), "i")

        return reasons(on_ranks(total, mesh, check_vma=False), normal((2, SIDE, SIDE)))

    def gradient(x, mine):
        return jax.grad(lambda y: mask(y, mine).ravel() @ x.ravel())(x)

    assert "only where='all'" in reasons_of(mask)[0]
    assert reasons_of(gradient) == ["compressed: it is a gradient"]
