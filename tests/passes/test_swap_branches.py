"""A swapped call is native only where all the ranks of its group reach it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    XLA_MATCHES_BRANCHES,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
)
from jax import lax
from jax.sharding import PartitionSpec as P
from swapping import assert_like_lax

import jaxreduce as jr

pytestmark = pytest.mark.filterwarnings("error:jaxreduce")
either_check = pytest.mark.parametrize("check_vma", [True, False])
REASON = "predicate may differ between the ranks"


def total(x):
    return lax.psum(x, "i") * x


def shift(x):
    return lax.ppermute(x, "i", [(0, 1), (1, 2), (2, 3), (3, 0)])


def branch(predicate, x, first=total, second=total):
    return lax.cond(predicate, lambda x: first(2 * x), lambda x: second(x + 1), x)


def by_rank(x, *collectives):
    return branch(lax.axis_index("i") == 0, x, *collectives)


def repeat(steps, x):
    return lax.fori_loop(0, steps, lambda _, x: total(x) / 4, x)


def chain(x):
    """Each needs the one before it, so that all ranks run them in one order."""
    x = lax.psum_scatter(lax.all_gather(shift(total(x)), "i", tiled=True), "i", tiled=True)
    return x + lax.pmax(lax.all_to_all(x, "i", 0, 0), "i")


def uneven_loop(x):
    """Every rank sums three times, but some do so more often in the first loop."""
    first = lax.axis_index("i") % 2 + 1
    return repeat(3 - first, repeat(first, x))


def nested(x):
    def inner(x):
        return branch(lax.axis_size("i") > 1, x, jax.jit(total), jax.checkpoint(total))

    return lax.switch(lax.axis_index("i"), [inner, total, lambda x: repeat(1, x)], x)


def gradient(x):
    return jax.grad(lambda x: by_rank(x, shift, shift).sum())(x)


def assert_left_to_xla(body, swapped, check_vma=True, shape=(4, 3)):
    mesh, xs = make_mesh(i=4), normal((4, *shape))
    compiled = jax.jit(on_ranks(swapped, mesh, check_vma)).lower(xs).compile()
    assert not native_calls(compiled)
    if XLA_MATCHES_BRANCHES:
        expected = jax.jit(on_ranks(body, mesh, check_vma))(xs)
        np.testing.assert_allclose(compiled(xs), expected, rtol=1e-5, atol=1e-5)


@needs_xla_collectives
@either_check
@pytest.mark.parametrize(
    "body",
    [by_rank, lambda x: by_rank(x, chain, chain), uneven_loop, nested, gradient],
    ids=["psum", "every collective", "while_loop", "nested", "gradient"],
)
def test_ranks_that_reach_different_calls(body, check_vma):
    assert_left_to_xla(body, jr.swap_psum(body), check_vma)


@needs_xla_collectives
@pytest.mark.parametrize(
    "collective",
    [
        chain,
        lambda x: lax.all_gather(x, "i", axis=1, tiled=True)[:, 2:5],
        lambda x: lax.psum_scatter(jnp.tile(x, 4), "i", scatter_dimension=1, tiled=True),
        lambda x: lax.all_to_all(x.T, "i", 1, 0, tiled=True).reshape(x.shape),
        lambda x: total(x.astype(jnp.float16)).astype(x.dtype),
    ],
    ids=["every collective", "gather of columns", "scatter of columns", "exchange", "float16"],
)
def test_a_swap_inside_one_branch(collective):
    assert_left_to_xla(
        lambda x: by_rank(x, collective, collective),
        lambda x: by_rank(x, jr.swap_psum(collective), collective),
    )


@needs_xla_collectives
@either_check
def test_a_swap_of_one_axis_inside_one_branch(check_vma):
    def both(x):
        return lax.psum(x, ("i", "j")) * x

    def program(first):
        return jax.jit(on_ranks(lambda x: by_rank(x, first, both), make_mesh(i=2, j=2), check_vma))

    xs, swapped = normal((4, 3)), program(jr.swap_psum(both, axes="i"))
    assert [row.group for row in jr.explain(swapped, xs)] == ["j (2)", "i (2)"] * 2
    if XLA_MATCHES_BRANCHES:
        np.testing.assert_allclose(swapped(xs), program(both)(xs), rtol=1e-5)


@needs_xla_collectives
def test_the_sum_that_grad_adds_to_a_swapped_branch():
    def step(wrap, x):
        def loss(w):
            return by_rank(x, lambda x: x * w, lambda x: x * x * w).sum()

        return jax.grad(wrap(loss))(jnp.ones(x.shape)) * x

    assert_left_to_xla(functools.partial(step, lambda f: f), functools.partial(step, jr.swap_psum))


@needs_xla_collectives
def test_in_pmap():
    mesh, xs = make_mesh(i=4), normal((4, 3))
    swapped = jr.swap_psum(jax.pmap(by_rank, "i", devices=list(mesh.devices.flat)))
    assert not native_calls(swapped.lower(xs).compile())
    if XLA_MATCHES_BRANCHES:
        np.testing.assert_allclose(swapped(xs), jax.jit(on_ranks(by_rank, mesh))(xs), rtol=1e-5)


def carried(x, source):
    """The predicate gets `source` only in the third iteration."""

    def step(carry, _):
        return (carry[1], source), branch(carry[0] > 0, x)

    return lax.scan(step, (0.0, 0.0), length=3)[1]


def counted(x):
    return lax.while_loop(lambda n: n < x[0], lambda n: n + 1, 0.0)


def through_a_ref(x):
    ref = jax.new_ref(0.0)
    ref[...] = x[0]
    return ref[...]


def in_pairs(x):
    return lax.psum(x, "i", axis_index_groups=[[0, 1], [2, 3]])


@pytest.mark.parametrize(
    ("body", "is_native"),
    [
        (lambda x, w: branch(w[0] > 0, x), True),
        (lambda x, w: branch(x[0] > 0, x), False),
        (lambda x, w: branch(lax.axis_index("j") == 0, x), True),
        (lambda x, w: branch(lax.psum(x, "i")[0] > 0, x), True),
        (lambda x, w: branch(lax.psum(x, "j")[0] > 0, x), False),
        (lambda x, w: branch(jr.all_gather(x, "i").max() > 0, x), True),
        (lambda x, w: branch(shift(w)[0] > 0, x), False),
        (lambda x, w: branch(in_pairs(x)[0] > 0, x, in_pairs, in_pairs), True),
        (lambda x, w: branch(in_pairs(x)[0] > 0, x), False),
        (lambda x, w: branch(jax.jit(lambda x, w: (x + 1, w + 1))(x, w)[1][0] > 0, x), True),
        (lambda x, w: branch(lax.cond(x[0] > 0, lambda: w, lambda: -w)[0] > 0, x), False),
        (lambda x, w: branch(counted(w) > 1, x), True),
        (lambda x, w: branch(counted(x) > 1, x), False),
        (lambda x, w: branch(through_a_ref(x) > 0, x), False),
        (lambda x, w: carried(x, w[0]), True),
        (lambda x, w: carried(x, x[0]), False),
        (lambda x, w: repeat(w[0].astype(int), x), True),
        (lambda x, w: lax.while_loop(lambda x: lax.pmax(x[0], "i") < 9, total, x), True),
        (lambda x, w: lax.while_loop(lambda x: total(x)[0] < 9, jnp.exp, x), False),
        (lambda x, w: jax.vmap(lambda x: branch(x > 0, x))(x), True),
    ],
)
def test_which_predicates_are_the_same_in_a_group(body, is_native):
    specs = {"in_specs": (P(("i", "j")), P()), "out_specs": P(("i", "j")), "check_vma": False}
    function = jax.shard_map(jr.swap_psum(body), mesh=make_mesh(i=4, j=2), **specs)
    last = jr.explain(function, normal(16), normal(2))[-1]
    assert (last.implementation == "native") == is_native
    assert is_native or REASON in last.reason


@pytest.mark.parametrize("is_native", [True, False])
def test_a_predicate_that_reaches_the_backward_pass_as_a_residual(is_native):
    specs = {"in_specs": (P("i"), P()), "out_specs": P("i"), "check_vma": False}

    @jax.shard_map(mesh=make_mesh(i=4), **specs)
    def layer(x, w):
        return branch((w if is_native else x)[0] > 0, x)

    def loss(x, w):
        return lax.scan(lambda x, _: (layer(x, w), None), x, length=2)[0].sum()

    rows = jr.explain(jr.swap_psum(jax.grad(loss)), normal(8), normal(2))
    assert [row.implementation for row in rows] == ["native" if is_native else "xla"] * 4


@either_check
def test_a_shared_predicate_stays_native(check_vma):
    def body(x):
        return branch(lax.all_gather(x, "i").sum() > 0, x)

    program = functools.partial(on_ranks, body, check_vma=check_vma)
    assert_like_lax(program, make_mesh(i=4), normal((4, 3)))


@needs_xla_collectives
@pytest.mark.parametrize(
    "options", [{"deterministic": True}, {"compression": "q4", "where": "all"}]
)
def test_options_that_are_not_followed_warn(options):
    with pytest.warns(UserWarning, match=f"without {next(iter(options))}=.*{REASON}"):
        assert_left_to_xla(by_rank, jr.swap_psum(by_rank, **options), shape=(64,))


def test_a_demand_for_native_sums_raises():
    function = jr.swap_psum(on_ranks(by_rank, make_mesh(i=4)), implementation="native")
    with pytest.raises(ValueError, match=f"implementation='native' can't be used.*{REASON}"):
        jax.jit(function).lower(normal((4, 3)))
