"""Under `enable`, `lax.ragged_dot` and its gradients become ours."""

import functools
import gc
import itertools
import math
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from enabling import assert_all_taken, compile_enabled, place
from grouping import (
    assert_exact,
    kernels_in,
    let_small_tiles_win,
    operands,
    routings,
    with_gradients,
)
from harness import ON_HOPPER, integers, make_mesh, needs_cuda, on_ranks, shard_rows
from jax import lax
from measuring import Stopwatch

import jaxreduce as jr
from jaxreduce._src.ops.ragged_dot import rules

BF16 = jnp.bfloat16
SHAPE = 96, 12, 16, 24
OURS = ("native", "grouped") if ON_HOPPER else ("xla", "tiled")
LAX = "xla", None


@pytest.fixture(autouse=True)
def small_tiles_win(monkeypatch):
    let_small_tiles_win(monkeypatch)
    jax.clear_caches()


def multiply(lhs, rhs, sizes):
    return lax.ragged_dot(lhs, rhs, sizes)


def forms(compiled):
    rows = [row for row in jr.explain(compiled) if row.operation == "ragged_dot"]
    return [(row.implementation, row.algorithm) for row in rows]


def assert_ours(compiled, count):
    assert forms(compiled) == [OURS] * count
    assert kernels_in(compiled) == count * ON_HOPPER


def test_on_one_device(fresh_executables):
    lhs, rhs, _, cotangent = args = operands(*SHAPE, BF16)
    compiled = compile_enabled(with_gradients(multiply), *args)
    assert_ours(compiled, 3)
    line = multiply.__code__.co_firstlineno + 1
    assert {row.source for row in jr.explain(compiled)} == {f"test_ragged_dots.py:{line}"}
    for name, sizes in routings(*SHAPE[:2]).items():
        assert_exact(compiled(lhs, rhs, sizes, cotangent), lhs, rhs, sizes, cotangent, name)


def test_it_follows_enable_and_disable():
    """Only `lax`'s form lets one expert's NaN reach the others' rows."""
    lhs, rhs, sizes, _ = operands(*SHAPE, BF16)
    rhs[0] = np.nan
    jitted = jax.jit(multiply)
    with jr.enable():
        lowered = jitted.lower(lhs, rhs, sizes)
        assert not jnp.isnan(jitted(lhs, rhs, sizes)[-1]).any()
        assert not jnp.isnan(multiply(lhs, rhs, sizes)[-1]).any()
    assert forms(lowered.compile()) == [] and "jaxreduce" not in lowered.as_text()
    assert jnp.isnan(jitted(lhs, rhs, sizes)[-1]).all()
    lowered = jitted.lower(lhs, rhs, sizes)
    with jr.enable():
        assert_ours(lowered.compile(), 1)


@pytest.mark.parametrize("check_vma", [True, False])
def test_in_a_shard_map_beside_a_sum(check_vma):
    def layer(lhs, rhs, sizes, cotangent):
        *results, of_rhs = with_gradients(multiply)(lhs, rhs, sizes, cotangent)
        return *results, lax.psum(of_rhs, "i") / 2

    args, mesh = operands(*SHAPE, BF16), make_mesh(i=2)
    stacked = shard_rows([np.stack([x, x]) for x in args], mesh)
    compiled = compile_enabled(on_ranks(layer, mesh, check_vma), *stacked)
    assert_ours(compiled, 3)
    assert_all_taken(compiled)
    assert_exact([x[1] for x in jax.device_get(compiled(*stacked))], *args)


def test_in_loops_branches_checkpoints_and_custom_rules():
    @jax.custom_jvp
    def custom(*xs):
        return multiply(*xs)

    def program(lhs, rhs, sizes):
        def turn(total, sign):
            return total + jax.checkpoint(multiply)(lhs * sign, rhs, sizes), None

        total, _ = lax.scan(turn, custom(lhs, rhs, sizes), jnp.array([1, -1, -1], BF16))
        return lax.cond(sizes[0] >= 0, lambda: total + multiply(lhs, -rhs, sizes), lambda: total)

    custom.defjvp(lambda primals, _: (custom(*primals),) * 2)
    lhs, rhs, sizes, _ = operands(*SHAPE, BF16)
    compiled = compile_enabled(program, lhs, rhs, sizes)
    assert_ours(compiled, 3)
    assert {row.count for row in jr.explain(compiled)} == {1, 3, None}
    np.testing.assert_array_equal(
        compiled(lhs, rhs, sizes).astype(float), -oracle.ragged_dot(lhs, rhs, sizes)
    )


def test_a_function_that_is_called_twice():
    jitted, (lhs, rhs, sizes, _) = jax.jit(multiply), operands(*SHAPE, BF16)
    compiled = compile_enabled(lambda *xs: [jitted(x, rhs, sizes) for x in xs], lhs, -lhs)
    assert_ours(compiled, 2)
    expected = oracle.ragged_dot(lhs, rhs, sizes)
    np.testing.assert_array_equal(np.array(compiled(lhs, -lhs), float), [expected, -expected])


def general_cases():
    """Every order of each operand's dimensions, at random for those with a batch."""
    random = np.random.default_rng(0)
    for lhs, rhs in [("mk", "gkn"), ("mk", "mn")]:
        yield from itertools.product(*(map("".join, itertools.permutations(x)) for x in (lhs, rhs)))
        for _ in range(3):
            yield tuple("".join(random.permutation([*x, "b"])) for x in (lhs, rhs))


@pytest.mark.parametrize(("left", "right"), [*general_cases()])
def test_any_order_of_the_dimensions(left, right):
    lengths = {
        "m": 96,
        "g": 16,
        "k": 16,
        "n": 16,
        "b": 2,
    }  # equal ones hide no swap from the shapes
    summed, batch = "k" if "g" in right else "m", "b" * ("b" in left)

    def positions(names):
        return [left.index(x) for x in names], [right.index(x) for x in names]

    numbers = lax.RaggedDotDimensionNumbers(
        (positions(summed), positions(batch)),
        [left.index("m")],
        [right.index("g")] if "g" in right else [],
    )
    lhs, rhs = (
        integers([lengths[x] for x in names], seed=i) for i, names in enumerate((left, right))
    )
    sizes = np.stack([routings(96, 16, seed)["skewed"] for seed in range(2)])
    sizes = sizes if batch else sizes[0]
    general = functools.partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    compiled = compile_enabled(general, lhs, rhs, sizes)
    assert_ours(compiled, 1)
    assert jr.explain(compiled)[0].count == (2 if batch else 1)
    ends, rows = sizes.cumsum(-1)[..., None], np.arange(96)
    member = (ends - sizes[..., None] <= rows) & (rows < ends)
    result = f"{batch}mn" if "g" in right else f"g{batch}kn"
    expected = np.einsum(
        f"{left},{right},{batch}gm->{result}", lhs.astype(float), rhs.astype(float), member
    )
    np.testing.assert_array_equal(compiled(lhs, rhs, sizes).astype(float), expected)


def test_int8_weights_and_a_float32_result():
    lhs, rhs, sizes, _ = operands(96, 12, 16, 32, BF16)
    args = lhs, rhs.astype(np.int8) * 40, sizes
    wide = functools.partial(lax.ragged_dot, preferred_element_type=jnp.float32)
    compiled = compile_enabled(wide, *args)
    assert_ours(compiled, 1)
    np.testing.assert_array_equal(compiled(*args), oracle.ragged_dot(*args))


@pytest.mark.parametrize(
    ("function", "dtype", "options", "reason"),
    [
        (multiply, BF16, {"implementation": "xla"}, "implementation='xla' was given"),
        (multiply, np.int32, {}, "not both floats"),
        (
            functools.partial(lax.ragged_dot, precision="F32_F32_F32"),
            np.float32,
            {},
            "an algorithm",
        ),
    ],
)
def test_what_stays_has_its_reason(function, dtype, options, reason):
    args = operands(*SHAPE, dtype)[:3]
    compiled = compile_enabled(function, *args, **options)
    assert forms(compiled) == [LAX] and reason in jr.explain(compiled)[0].reason
    np.testing.assert_array_equal(compiled(*args).astype(float), oracle.ragged_dot(*args))


def test_two_groups_are_not_worth_tiles():
    compiled = compile_enabled(multiply, *operands(96, 2, 16, 24, np.float32)[:3])
    assert forms(compiled) == [LAX] and "would save too little" in jr.explain(compiled)[0].reason


@pytest.mark.xla_collectives
def test_sharded_operands_stay():
    (lhs, rhs, sizes, _), mesh = operands(*SHAPE, BF16), make_mesh(i=2)
    args = place(lhs, mesh), place(rhs, mesh, None, None, "i"), sizes
    compiled = compile_enabled(multiply, *args)
    assert forms(compiled) == [LAX] and "may be sharded" in str(jr.explain(compiled))
    np.testing.assert_array_equal(compiled(*args).astype(float), oracle.ragged_dot(lhs, rhs, sizes))


def test_each_callback_keeps_its_function():
    """The body that stays in the composite is lowered apart, so the later callbacks move."""

    def on_host(function, x):
        return jax.pure_callback(function, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def program(*args):
        layer = jax.jit(lambda *xs: on_host(lambda y: y + 1, multiply(*xs)))
        total = on_host(lambda y: 4 * y, layer(*args) + lax.composite(layer, "my.layer")(*args))
        return lax.cond(args[2][0] < 0, lambda: on_host(np.zeros_like, total), lambda: total)

    args = operands(*SHAPE, np.float32)[:3]
    compiled = compile_enabled(program, *args)
    gc.collect()
    assert sorted(forms(compiled), key=str) == [("xla", "tiled"), LAX]
    np.testing.assert_array_equal(compiled(*args), 8 * (oracle.ragged_dot(*args) + 1))


def test_a_dropped_function_is_freed():
    def run_once(lhs, rhs, sizes):
        jax.jit(lambda x: multiply(x, rhs, sizes))(lhs).block_until_ready()
        return weakref.ref(rhs)

    with jr.enable():
        weights = run_once(*map(jnp.array, operands(*SHAPE, BF16)[:3]))
    for _ in range(3):  # each frees a link of a chain of weak dictionaries
        gc.collect()
    assert weights() is None


def test_it_is_lowered_again_under_the_options_of_the_first_time():
    lhs, rhs, sizes, _ = operands(*SHAPE, np.float32)
    lhs[:, [0, -1]], rhs[:, -1] = 1e9, -rhs[:, 0]  # a float32 sum would lose the other terms
    wide = functools.partial(lax.ragged_dot, preferred_element_type=np.float64)
    with jax.enable_x64(True), jr.enable():
        lowered = jax.jit(lambda *xs: wide(*xs).astype(np.float32)).lower(lhs, rhs, sizes)
        expected = lowered.compile()(lhs, rhs, sizes)
    with jax.enable_x64(False), jax.no_tracing(True), jr.enable(tune=False):
        compiled = lowered.compile()
    assert forms(compiled) == [("xla", "tiled")]
    assert "f64[" in compiled.as_text()
    np.testing.assert_array_equal(compiled(lhs, rhs, sizes), expected)


@pytest.mark.parametrize("dtype", [jnp.float4_e2m1fn, jnp.float8_e5m2])
def test_narrow_floats(dtype):
    lhs, rhs, sizes, _ = operands(*SHAPE, np.float32)
    args = np.sign(lhs).astype(dtype), (np.sign(rhs) / 2).astype(dtype), sizes
    compiled = compile_enabled(multiply, *args)
    assert forms(compiled) == [("xla", "tiled")]
    expected = oracle.ragged_dot(*args).astype(dtype).astype(float)
    np.testing.assert_array_equal(np.asarray(compiled(*args)).astype(float), expected)


def test_compare_takes_a_step_without_collectives():
    found = jr.compare(jax.jit(with_gradients(multiply)), *operands(*SHAPE, BF16))
    assert found.error == 0


@needs_cuda
@pytest.mark.parametrize(("seconds", "expected"), [(2, OURS), (0.5, LAX)])
def test_the_measured_winner_runs(seconds, expected, monkeypatch, tmp_path):
    watch, args = Stopwatch(monkeypatch, tmp_path, xla=seconds), operands(*SHAPE, BF16)
    for contests in ([[OURS[1], "xla"]] * 3, []):
        compiled = compile_enabled(with_gradients(multiply), *args)
        assert forms(compiled) == [expected] * 3 and watch.contests == contests
        assert all(
            math.isclose(x.xla_microseconds / x.microseconds, seconds, rel_tol=0.01)
            for x in jr.explain(compiled)
        )
        assert_exact(compiled(*args), *args)
        watch.restart()


@needs_cuda
@pytest.mark.parametrize("options", [{"tune": False}, {"deterministic": True}])
def test_nothing_is_measured(options, monkeypatch, tmp_path):
    watch = Stopwatch(monkeypatch, tmp_path, xla=0.5)
    assert_ours(compile_enabled(multiply, *operands(*SHAPE, BF16)[:3], **options), 1)
    assert not watch.contests


@needs_cuda
def test_a_wrong_form_is_never_used_again(monkeypatch, tmp_path):
    watch, args, right = Stopwatch(monkeypatch, tmp_path), operands(*SHAPE, BF16), rules.as_planned
    with monkeypatch.context() as broken:
        broken.setattr(rules, "as_planned", lambda *xs: right(*xs).at[5].set(0))
        with pytest.warns(RuntimeWarning, match=f"'{OURS[1]}' on these GPUs again.*wrong result"):
            assert OURS not in forms(compile_enabled(multiply, *args[:3]))
    watch.restart()
    compiled = compile_enabled(with_gradients(multiply), *args)
    assert OURS not in forms(compiled) and "failed its test" in str(jr.explain(compiled))
    assert_exact(compiled(*args), *args)
    monkeypatch.undo()
    watch.restart()
