"""`ragged_dot` under JAX's transformations. On sm_90 these run the kernel."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grouping import assert_exact, kernels_in, operands, routings, with_gradients
from harness import ON_HOPPER, integers, make_mesh, on_ranks
from jax import lax
from jax.sharding import AxisType

import jaxreduce as jr

BF16 = jnp.bfloat16
SHAPE = 40, 5, 16, 24
stock = jax.checkpoint_policies


def examples(count):
    """Stacked arguments of `with_gradients`."""
    m, groups, k, n = SHAPE
    sizes = np.stack([routings(m, groups, seed)["skewed"] for seed in range(count)])
    lhs, rhs, cotangent = (
        integers((count, *s), seed=len(s) + s[-1]) for s in [(m, k), (groups, k, n), (m, n)]
    )
    return lhs, rhs, sizes, cotangent


def run(function, *args, kernels=3):
    compiled = jax.jit(function).lower(*args).compile()
    assert kernels_in(compiled) == kernels * ON_HOPPER
    return jax.device_get(compiled(*args))


def assert_each_is_exact(results, args):
    for i in range(len(args[0])):
        assert_exact([x[i] for x in results], *(x[i] for x in args))


def test_without_jit():
    args = operands(*SHAPE, BF16)
    assert_exact(with_gradients(jr.ragged_dot)(*args), *args)


def test_scan():
    def layers(*stacked):
        return lax.scan(lambda _, xs: (None, jr.ragged_dot(*xs)), None, stacked)[1]

    args = examples(3)
    assert_each_is_exact(run(with_gradients(layers), *args), args)


@pytest.mark.parametrize(
    "axes", [(0, 0, 0, 0), (1, None, None, 0), (None, 2, None, 0), (None, None, 1, None)]
)
def test_vmap(axes):
    args = [x if axis is not None else x[[0, 0]] for x, axis in zip(examples(2), axes, strict=True)]
    given = [x[0] if d is None else np.moveaxis(x, 0, d) for x, d in zip(args, axes, strict=True)]
    assert_each_is_exact(run(jax.vmap(with_gradients(jr.ragged_dot), axes), *given), args)


@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(check_vma):
    args, mapped = examples(2), on_ranks(jr.ragged_dot, make_mesh(i=2), check_vma)
    assert_each_is_exact(run(with_gradients(mapped), *args), args)


def test_the_gradient_of_replicated_weights_is_summed():
    lhs, rhs, sizes, cotangent = examples(2)
    specs = (jax.P("i"), jax.P(), jax.P("i"))
    mapped = jax.shard_map(jr.ragged_dot, mesh=make_mesh(i=2), in_specs=specs, out_specs=jax.P("i"))
    joined = np.concatenate(lhs), rhs[0], sizes.ravel(), np.concatenate(cotangent)
    *_, actual = run(with_gradients(mapped), *joined)
    parts = map(oracle.ragged_dot_gradients, lhs, rhs[[0, 0]], sizes, cotangent)
    np.testing.assert_array_equal(actual.astype(float), sum(of_rhs for _, of_rhs in parts))


@pytest.mark.xla_collectives
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_operands_fall_back(axis_type):
    lhs, rhs, sizes, cotangent = args = operands(*SHAPE, BF16)
    function = with_gradients(jax.checkpoint(jr.ragged_dot, policy=stock.dots_saveable))
    with jax.set_mesh(make_mesh(i=2).update(axis_types=(axis_type,))):
        placed = jax.device_put(lhs, jax.P("i")), jax.device_put(rhs, jax.P(None, None, "i")), sizes
        assert_exact(run(function, *placed, cotangent, kernels=0), *args)
        assert "may be sharded" in jr.explain(jr.ragged_dot, *placed)[0].reason


def test_second_derivatives():
    def curvature(multiply, lhs, rhs, sizes, cotangent):
        def squares(lhs, rhs):
            _, *gradients = with_gradients(multiply)(
                lhs, rhs, sizes, cotangent * multiply(lhs, rhs, sizes)
            )
            return sum((x.astype(jnp.float32) ** 2).sum() for x in gradients)

        return jax.grad(squares, (0, 1))(lhs, rhs)

    def by_gather(lhs, rhs, sizes):
        own = rhs[jnp.repeat(jnp.arange(len(rhs)), sizes, total_repeat_length=len(lhs))]
        return (lhs[..., None] * own).sum(1)

    ours, theirs = (
        jax.jit(functools.partial(curvature, multiply))(*operands(*SHAPE, dtype))
        for multiply, dtype in [(jr.ragged_dot, BF16), (by_gather, jnp.float32)]
    )
    for actual, expected in zip(ours, theirs, strict=True):
        errors = np.linalg.norm(actual.astype(jnp.float32) - expected, axis=-1)
        assert (errors <= 0.03 * np.linalg.norm(expected, axis=-1)).all()


@pytest.mark.parametrize(
    "policy",
    [None, stock.everything_saveable, stock.dots_saveable, stock.dots_with_no_batch_dims_saveable],
)
def test_a_checkpoint_recomputes_it_where_it_would_recompute_that_of_lax(policy):
    def calls(multiply):
        layer = jax.checkpoint(lambda *xs: jnp.sin(multiply(*xs)), policy=policy)
        return len(jr.explain(with_gradients(layer), *operands(*SHAPE, BF16)))

    assert calls(jr.ragged_dot) == calls(lax.ragged_dot) >= 3


def test_explain():
    rows = jr.explain(with_gradients(jr.ragged_dot), *operands(*SHAPE, BF16))
    expected = ("native", "grouped") if ON_HOPPER else ("xla", "tiled")
    assert [(x.operation, x.implementation, x.algorithm) for x in rows] == [
        ("ragged_dot", *expected)
    ] * 3
    assert rows[0].shape == "bfloat16[40,16], bfloat16[5,16,24]"
    assert ON_HOPPER or "the kernel is for sm_90" in rows[0].reason
