"""Ranks that take different branches keep XLA's collectives, and all others get the kernels."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import assert_all_taken, compile_enabled, place
from harness import (
    XLA_MATCHES_BRANCHES,
    assert_same_bits,
    integers,
    make_mesh,
    needs_xla_collectives,
    on_ranks,
    shard_rows,
)
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.passes.hlo.late import divergence

pytestmark = needs_xla_collectives

XS = integers((4, 8), np.float32)
XS[:, 0] = 1, -1, 2, -2


def total(x):
    return lax.psum(x, "j")


def either(predicate, x, collective=total):
    return lax.cond(predicate, lambda: collective(x) + 1, lambda: collective(2 * x))


def repeat(times, x):
    return lax.fori_loop(0, times, lambda _, y: total(y) % 5, x)


def first_or_last(x):
    """XLA matches the sum that all make with one in a loop."""
    rank = lax.axis_index("j")
    return repeat(1 - rank, total(repeat(rank, x)))


def after_a_loop_of_its_own(x):
    turns, _ = lax.while_loop(lambda s: s[1] > 0, lambda s: (s[0] + 1, s[1] - 1), (0, x[0]))
    return either(turns > 0, x)


def in_a_later_turn(x):
    def turn(_, state):
        y, flag, following = state
        return either(flag, y) % 5, following, x[0] > 0

    return lax.fori_loop(0, 3, turn, (x, True, True))[0]


def until_small(reduce, x):
    """As a solver does, it carries a sum from one turn to the test of the next."""

    def turn(state):
        y = (state[0] + total(state[0]) % 2) // 4
        return y, reduce(y)

    return lax.while_loop(lambda state: state[1] > 9, turn, (x**4, reduce(x**4)))[0]


def compiled_and_checked(program, runs=True):
    mesh = make_mesh(i=2, j=2)
    function, xs = jax.jit(on_ranks(program, mesh, check_vma=False)), shard_rows(XS, mesh)
    compiled = compile_enabled(function, xs)
    if runs:
        assert_same_bits(np.asarray(compiled(xs)) + 0, np.asarray(function(xs)) + 0)
    return compiled


APART = {
    "rank": lambda x: either(lax.axis_index("j") == 0, x),
    "permute": lambda x: either(x[0] > 0, x, lambda y: lax.ppermute(y, "j", [(0, 1), (1, 0)])),
    "other sum": lambda x: either(lax.pmax(x[0], "i") > 0, x),
    "nested": lambda x: either(
        x[0] > 0, x, lambda y: lax.fori_loop(0, 2, lambda _, z: total(z), y)
    ),
    "turns": first_or_last,
    "after a loop": after_a_loop_of_its_own,
    "later": in_a_later_turn,
}
TOGETHER = {
    "other axis": lambda x: either(lax.axis_index("i") == 0, x),
    "sum": lambda x: either(total(x[0] * x[1]) > 0, x),
    "api call": lambda x: either(jr.psum(x[0] * x[1], "j") > 0, x),
    "turns": lambda x: repeat(lax.all_gather(x[0], "j")[0].astype(int), x),
    "residual": lambda x: until_small(lambda y: total(y @ y), x),
    "any": lambda x: lax.while_loop(
        lambda y: lax.pmax((y > 0).any(), "j"), lambda y: y + total(y) % 2 - 2, x
    ),
    "no call inside": lambda x: total(lax.cond(x[0] > 0, jnp.abs, jnp.flip, x)),
}


@pytest.mark.parametrize("name", APART)
def test_ranks_that_part_get_plain_jaxs_result(name):
    rows = jr.explain(compiled_and_checked(APART[name], XLA_MATCHES_BRANCHES))
    assert len(rows) > 1 and {row.reason for row in rows} == {divergence.REASON}


@pytest.mark.parametrize("name", TOGETHER)
def test_ranks_that_stay_together_get_the_kernels(name):
    assert_all_taken(compiled_and_checked(TOGETHER[name]))


def test_a_loop_that_also_tests_a_ranks_own_value_is_left():
    program = functools.partial(until_small, lambda y: total(y[0]) + y[1])
    rows = jr.explain(compiled_and_checked(program, runs=False))  # it would hang in XLA
    assert {row.reason for row in rows} == {divergence.REASON}


def test_a_solver_that_xla_shards_gets_the_kernels():
    def solve(a, x, limit):
        def turn(y):
            return jnp.roll(a @ y, 1) / 64 + y[::-1] / 4

        return lax.while_loop(lambda y: y @ y > limit, turn, x)

    mesh = make_mesh(i=2, j=2)
    args = place(integers((8, 8), np.float32), mesh, "i", "j"), place(XS[0], mesh, "j"), 0.01
    compiled = compile_enabled(solve, *args)
    assert_all_taken(compiled)
    np.testing.assert_allclose(compiled(*args), jax.jit(solve)(*args), atol=1e-6)


@pytest.mark.parametrize(
    ("spec", "share"), [(P(), 1), (P("i"), 1), (P("j"), 0), (P(unreduced={"j"}), 0)], ids=str
)
def test_the_sharding_of_an_argument_tells_who_holds_the_same(spec, share):
    mesh = make_mesh(i=2, j=2).update(axis_types=(jax.sharding.AxisType.Explicit,) * 2)

    @jax.shard_map(mesh=mesh, in_specs=(spec, P("j")), out_specs=P("j"), check_vma=False)
    def program(flags, x):
        return either(flags[0] > 0, x)

    types = [
        jax.ShapeDtypeStruct((4,), "f", sharding=NamedSharding(mesh, s)) for s in (spec, P("j"))
    ]
    assert jr.explain(compile_enabled(program, *types)).share == share


def test_an_option_that_is_then_not_followed_is_reported():
    program = on_ranks(APART["rank"], make_mesh(i=2, j=2), check_vma=False)
    with pytest.raises(ValueError, match=divergence.REASON):
        compile_enabled(program, XS, implementation="native")
