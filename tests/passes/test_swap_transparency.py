"""A swapped function does to Python's objects, and under JAX's modes, what the original does."""

import collections
import dataclasses
import functools
import gc
import inspect
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import jax_utils
from harness import make_mesh, native_calls, on_ranks, shard_rows
from jax import lax
from swapping import on_cpus, swap

import jaxreduce as jr

pytestmark = [pytest.mark.filterwarnings("error:jaxreduce"), pytest.mark.x64]
SUMS = np.float32([[4, 6], [4, 6]])


@pytest.fixture
def total():
    return jax.jit(on_ranks(lambda x: lax.psum(x, "i"), make_mesh(i=2)))


@pytest.fixture
def x():
    return shard_rows(np.float32([[1, 2], [3, 4]]), make_mesh(i=2))


class Scaler:
    def __init__(self, total):
        self.total, self.weight, self.history = total, jnp.float32(1), {"sums": []}

    def __call__(self, x):
        return self.total(x * self.weight)

    decorated = swap(__call__)

    @swap
    def accumulate(self, x):
        self.weight = self.weight + 1
        self.history["sums"].append((self(x), "note"))


@dataclasses.dataclass(frozen=True)
class Holder:
    scaler: Scaler


@pytest.mark.parametrize(
    "swapped",
    [
        lambda scaler: scaler.decorated,
        lambda scaler: swap(scaler),
        lambda scaler: swap(scaler.__call__),
        lambda scaler: swap(functools.partial(Scaler.__call__, scaler)),
        lambda scaler: functools.partial(swap(lambda held, x: held.scaler(x)), Holder(scaler)),
    ],
    ids=["a method", "an object", "a bound method", "a partial", "in a frozen dataclass"],
)
def test_an_object_that_changes_between_calls(total, x, swapped):
    scaler = Scaler(total)
    function = swapped(scaler)
    np.testing.assert_array_equal(function(x), SUMS)
    scaler.weight = jnp.float32(2)
    np.testing.assert_array_equal(function(x), 2 * SUMS)


def test_an_object_that_the_function_changes(total, x):
    scaler = Scaler(total)
    scaler.accumulate(x)
    scaler.accumulate(x)
    assert scaler.weight == 3
    np.testing.assert_array_equal([y for y, _ in scaler.history["sums"]], [2 * SUMS, 3 * SUMS])


Pair = collections.namedtuple("Pair", ["first", "second"])


@pytest.mark.parametrize("options", [{}, {"frozen": True}, {"slots": True}, {"eq": False}], ids=str)
def test_plain_dataclasses_as_argument_and_result(total, x, options):
    Box = dataclasses.make_dataclass("Box", ["value"], **options)
    take = swap(lambda box: total(box.value))
    give = swap(lambda x: Box([Pair(total(x), Box(x + 1))]))

    box = Box(x * 1)
    np.testing.assert_array_equal(take(box), SUMS)
    reference = weakref.ref(box.value)
    del box
    gc.collect()
    assert reference() is None

    for scale, result in [(1, give(x)), (2, give(2 * x))]:
        (pair,) = result.value
        np.testing.assert_array_equal(pair.first, scale * SUMS)
        np.testing.assert_array_equal(pair.second.value, scale * np.asarray(x) + 1)
    inside_jit = jax.jit(lambda x: give(x).value[0].first + take(Box(x)))
    np.testing.assert_array_equal(inside_jit(x), 2 * SUMS)


SCALE = 1.0


def scaled_by_a_global(x):
    return lax.psum(x * SCALE, "i")


def test_a_global_that_doubles(x, monkeypatch):
    function = swap(on_ranks(scaled_by_a_global, make_mesh(i=2)))
    np.testing.assert_array_equal(function(x), SUMS)
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    np.testing.assert_array_equal(function(x), 2 * SUMS)


def test_whatever_changes_in_a_closure(x):
    state = {"scale": 0.0, "table": np.ones(2, np.float32), "act": jnp.positive, "flip": False}

    def body(x):
        first, second = (x, 2 * x)[:: -1 if state["flip"] else 1]
        scaled = state["act"](first - second) * state["table"] * state["scale"]
        return lax.psum(x, "i") / scaled

    original = on_ranks(body, make_mesh(i=2))
    function = swap(original)
    changes = [{}, {"scale": -0.0}, {"scale": 2.0}, {"act": jnp.abs}, {"act": jnp.negative}]
    for change in [*changes, {"flip": True}, {}]:
        state |= change
        state["table"] *= 1 if change else 2
        expected = jax.jit(on_ranks(body, on_cpus(make_mesh(i=2))))(np.asarray(x))
        np.testing.assert_array_equal(function(x), expected)


def test_functions_that_each_trace_makes_anew_are_not_compiled_again(x, caplog):
    def body(x):
        jax.debug.callback(lambda _: None, x)
        policy = jax.checkpoint_policies.save_only_these_names("total")
        return jax.checkpoint(lambda y: lax.psum(y, "i"), policy=policy)(x)

    function = swap(on_ranks(body, make_mesh(i=2)))
    with jax.log_compiles():
        for is_first in (True, False):
            caplog.clear()
            np.testing.assert_array_equal(function(x), SUMS)
            assert ("Compiling" in caplog.text) == is_first


def test_but_a_callback_writes_to_its_own_closure(x):
    def step(x):
        logs.append(log := [])

        def body(x):
            jax.debug.callback(lambda _: log.append(1), x)
            return lax.psum(x, "i")

        return on_ranks(body, make_mesh(i=2))(x)

    logs, function = [], swap(step)
    for _ in range(2):
        jax.block_until_ready(function(x))
    jax.effects_barrier()
    assert logs == [[1, 1], [1, 1]]


def test_a_derivative_rule_that_changes(x):
    def body(x):
        slope = slopes.pop()
        identity = jax.custom_jvp(lambda x: x)
        identity.defjvp(lambda xs, ts: (xs[0], slope * ts[0]))
        return lax.psum(identity(x), "i")

    slopes, function = [2.0, 1.0], swap(on_ranks(body, make_mesh(i=2)))
    for slope in (1, 2):
        np.testing.assert_array_equal(jax.jvp(function, (x,), (x,))[1], slope * SUMS)


def test_what_the_function_stores_in_its_variables(total, x, monkeypatch):
    monkeypatch.setitem(globals(), "SCALE", 1.0)
    history, last = [], None

    def step(x):
        global SCALE
        nonlocal last
        last, SCALE = total(x) * SCALE, jnp.float32(2) * SCALE
        history.append(last)

    function = swap(step)
    function(x)
    function(x)
    np.testing.assert_array_equal([*history, last], [SUMS, 2 * SUMS, 2 * SUMS])


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f, lambda f: functools.partial(jax.jit(f))])
def test_debug_nans(x, wrap):
    function = swap(wrap(on_ranks(lambda x: lax.psum(jnp.log(-x), "i"), make_mesh(i=2))))
    with (
        jax.debug_nans(True),
        pytest.raises(FloatingPointError, match=r"\(nan\) encountered in sharded"),
    ):
        function(x)


def test_pmap_keeps_its_arguments_and_places_its_inputs():
    devices = list(make_mesh(i=2).devices.flat)

    def step(power, weights, x, shared):
        return lax.psum(weights * x**power, "i") + shared, weights + 1

    options = {"in_axes": (None, 0, 1, None), "out_axes": (1, 0), "devices": devices}
    swapped = swap(jax.pmap(step, "i", static_broadcasted_argnums=0, donate_argnums=1, **options))
    weights = jax_utils.replicate(jnp.ones(3, np.float32), devices)
    x = np.arange(6, dtype=np.float32).reshape(3, 2)
    assert native_calls(swapped.lower(2, weights, x, 1.0).compile()) == ["all_reduce"]
    sums, _ = swapped(2, weights, x, 1.0)
    np.testing.assert_array_equal(sums, [[2, 2], [14, 14], [42, 42]])
    assert weights.is_deleted()


def test_a_function_that_calls_pmap():
    devices = list(make_mesh(i=2).devices.flat)
    mapped = jax.pmap(lambda x: lax.psum(x, "i"), "i", devices=devices)
    x = jax_utils.replicate(jnp.arange(3, dtype=np.float32), devices)
    np.testing.assert_array_equal(swap(lambda x: mapped(x))(x), [[0, 2, 4]] * 2)
    gradient = jax.grad(lambda x: swap(mapped)(x)[0, 1])
    assert "jaxreduce_psum" in str(jax.make_jaxpr(gradient)(x))


def test_warnings_point_at_the_callers_line(x):
    mesh = make_mesh(i=2)
    idle = jax.jit(jr.swap_psum(jnp.sum))
    inexact = jr.swap_psum(
        on_ranks(lambda x: lax.psum(x, "i"), mesh), compression="q8", where="all"
    )
    unchecked = on_ranks(lambda x: jr.pvary(x, "i", compression="q8"), mesh, check_vma=False)
    line = inspect.currentframe().f_lineno
    with pytest.warns(UserWarning) as caught:
        jax.eval_shape(idle, x)
        jax.eval_shape(inexact, np.ones((2, 64), np.complex64))
        jax.eval_shape(unchecked, x)
    lines = {(warning.filename, warning.lineno - line) for warning in caught}
    assert lines == {(__file__, 2), (__file__, 3), (__file__, -1)}
