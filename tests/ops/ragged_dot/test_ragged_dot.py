"""`ragged_dot`'s results, from the kernel and from the form in plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from grouping import (
    assert_exact,
    kernels_in,
    let_small_tiles_win,
    operands,
    routings,
    with_gradients,
)
from harness import ON_HOPPER, assert_same_bits, integers, needs_cuda, needs_hopper, normal

import jaxreduce as jr
from jaxreduce._src.ops.ragged_dot import lowering
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.runtime import backends

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
every_form = pytest.mark.parametrize("form", [pytest.param("native", marks=needs_hopper), "xla"])


@pytest.fixture(autouse=True)
def small_tiles_win(monkeypatch):
    let_small_tiles_win(monkeypatch)


def compile_form(form, args, around=with_gradients, kernels=3, **options):
    multiply = functools.partial(jr.ragged_dot, implementation=form, **options)
    compiled = jax.jit(around(multiply)).lower(*args).compile()
    assert kernels_in(compiled) == kernels * (form == "native")
    return compiled


def compile_forward(form, args, **options):
    return compile_form(form, args, lambda multiply: multiply, 1, **options)


def check_routings(form, shape, dtype):
    lhs, rhs, _, cotangent = args = operands(*shape, dtype)
    compiled = compile_form(form, args)
    for name, sizes in routings(*shape[:2]).items():
        assert_exact(compiled(lhs, rhs, sizes, cotangent), lhs, rhs, sizes, cotangent, name)


@every_form
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 1, 8, 8), BF16),
        ((8, 64, 136, 200), F16),
        ((50, 3, 24, 16), BF16),
        ((700, 33, 72, 40), BF16),
    ],
    ids=str,
)
def test_every_routing(form, shape, dtype):
    check_routings(form, shape, dtype)


@needs_hopper
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1000, 32, 200, 328), F16),
        ((3000, 5, 520, 192), BF16),
        ((600, 300, 64, 136), BF16),
        ((2500, 4, 1096, 4360), BF16),  # with several bands, and claims
    ],
    ids=str,
)
def test_every_routing_with_many_tiles(shape, dtype):
    check_routings("native", shape, dtype)


@every_form
@pytest.mark.parametrize(("dtype", "kernels"), [(BF16, 5), (F16, 7)])
def test_a_float32_result(form, dtype, kernels):
    args = operands(300, 5, 72, 136, dtype, F32)
    results = compile_form(form, args, kernels=kernels, preferred_element_type=F32)(*args)
    assert [x.dtype for x in results] == [F32, dtype, dtype]
    assert_exact(results, *args)


@every_form
@pytest.mark.parametrize(
    ("dtype", "result", "n"),
    [(BF16, BF16, 208), (F16, F16, 16), (BF16, F32, 336), (BF16, BF16, 24)],
)
def test_int8_weights(form, dtype, result, n):
    lhs = integers((600, 136), dtype)
    rhs = np.random.default_rng(0).integers(-128, 128, (6, 136, n), np.int8)
    compiled = compile_forward(
        form, (lhs, rhs, np.zeros(6, np.int32)), preferred_element_type=result
    )
    if form == "native":
        assert ("int8" in jr.explain(compiled)[0].shape) == (n % 16 == 0)
    for sizes in routings(600, 6).values():
        expected = oracle.ragged_dot(lhs, rhs, sizes).astype(result)
        np.testing.assert_array_equal(compiled(lhs, rhs, sizes).astype(F32), expected.astype(F32))


@every_form
def test_the_rows_gradient_through_int8_weights(form):
    lhs, rhs, sizes, cotangent = operands(90, 4, 32, 48, BF16)
    multiply = functools.partial(jr.ragged_dot, rhs=rhs.astype(np.int8), group_sizes=sizes)
    (actual,) = jax.vjp(functools.partial(multiply, implementation=form), lhs)[1](cotangent)
    expected, _ = oracle.ragged_dot_gradients(lhs, rhs, sizes, cotangent)
    np.testing.assert_array_equal(actual.astype(F32), expected.astype(BF16).astype(F32))


@every_form
@pytest.mark.parametrize(
    ("dtype", "result", "k", "n"),
    [(BF16, BF16, 144, 200), (F16, F32, 4112, 24), (F32, BF16, 2064, 8)],
)
def test_fp8(form, dtype, result, k, n):
    lhs = (normal((600, k)) * np.exp(normal((600, 1), seed=1))).astype(dtype)
    rhs = (normal((5, k, n), seed=2) * np.exp(normal((5, 1, n), seed=3))).astype(dtype)
    options = {"fp8": True, "preferred_element_type": result}
    compiled = compile_forward(form, (lhs, rhs, np.zeros(5, np.int32)), **options)
    rows, columns = (
        codes.astype(float) * scales
        for codes, scales in (oracle.quantize_fp8(x, axis=-1) for x in (lhs, rhs.swapaxes(1, 2)))
    )
    for sizes in routings(600, 5).values():
        expected = oracle.ragged_dot(rows, columns.swapaxes(1, 2), sizes)
        bound = oracle.ragged_dot(abs(rows), abs(columns).swapaxes(1, 2), sizes) * 2**-8
        assert (abs(np.asarray(compiled(lhs, rhs, sizes)).astype(float) - expected) <= bound).all()


@needs_cuda
@pytest.mark.parametrize("dtype", [BF16, F16, F32])
@pytest.mark.parametrize(("k", "n"), [(16, 8), (144, 40), (4112, 24)])
def test_the_kernel_quantizes_each_column_as_a_token(dtype, k, n):
    rhs = (normal((3, k, n)) * np.exp(normal((3, 1, n), seed=1))).astype(dtype)
    rhs[0, :, 5], rhs[0, 3, 2], rhs[2, -1, 1] = 0, np.nan, np.inf
    backends.load("cuda")
    quantize = jax.jit(functools.partial(lowering.quantize_weights, Native("cuda")))
    results = jax.device_get(quantize(rhs, np.array([1, 0, 9], np.int32)))
    for actual, expected in zip(results, oracle.quantize_fp8(rhs.mT, axis=-1), strict=True):
        assert_same_bits(actual[::2], expected[::2])


@every_form
def test_the_gradient_of_fp8_passes_straight_through(form):
    args = operands(100, 3, 32, 24, BF16)
    _, *gradients = compile_form(form, args, fp8=True)(*args)
    assert_exact([oracle.ragged_dot(*args[:3]), *gradients], *args)


@every_form
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("shape", [(300, 40, 80, 72), (40, 3, 16, 8)], ids=str)
def test_a_nan_stays_in_its_group_and_the_last_rows_do_not_matter(form, fp8, shape):
    lhs, rhs, _, cotangent = args = operands(*shape, BF16)
    sizes = np.full(shape[1], 7, np.int32)
    compiled = compile_form(form, args, fp8=fp8)
    clean = jax.device_get(compiled(lhs, rhs, sizes, cotangent))
    for x in (lhs, cotangent):
        x[7:14] = x[sizes.sum() :] = np.nan
    rhs[1] = np.nan
    results = compiled(lhs, rhs, sizes, cotangent)
    for actual, expected, poisoned in zip(results, clean, [np.s_[7:14]] * 2 + [1], strict=True):
        expected = expected.astype(F32)
        expected[poisoned] = np.nan
        np.testing.assert_array_equal(actual.astype(F32), expected)


@every_form
def test_each_row_is_close_and_the_bits_repeat(form):
    m, groups, k, n = (6000, 8, 1024, 2048) if ON_HOPPER else (400, 20, 128, 96)
    shapes = [(m, k), (groups, k, n), (m, n)]
    lhs, rhs, cotangent = (normal(shape, BF16, seed) for seed, shape in enumerate(shapes))
    args = lhs, rhs, routings(m, groups)["skewed"], cotangent
    compiled = compile_form(form, args)
    first, *others = (jax.device_get(compiled(*args)) for _ in range(4))
    exact = oracle.ragged_dot(*args[:3]), *oracle.ragged_dot_gradients(*args)
    for actual, expected in zip(first, exact, strict=True):
        errors = np.linalg.norm(actual.astype(float) - expected, axis=-1)
        assert (errors <= 2**-8 * np.linalg.norm(expected, axis=-1)).all()
    assert all([x.tobytes() for x in run] == [x.tobytes() for x in first] for run in others)


@needs_hopper
def test_a_float32_operand_keeps_more_bits_than_tf32():
    lhs, rhs, sizes = normal((200, 64)), normal((3, 64, 40), BF16), routings(200, 3)["even"]
    compiled = compile_form("native", (lhs, rhs, sizes), lambda f: f, kernels=2)
    expected = oracle.ragged_dot(lhs, rhs, sizes)
    error = np.asarray(compiled(lhs, rhs, sizes)) - expected
    assert np.linalg.norm(error) < 2**-14 * np.linalg.norm(expected)


@every_form
def test_infinities_survive_the_split_of_a_float32_operand(form):
    lhs, rhs, sizes = np.ones((4, 8), F32), np.ones((2, 8, 8), BF16), np.array([2, 2], np.int32)
    lhs[0, 0], rhs[1, 0, 0] = -np.inf, np.inf
    compiled = compile_form(form, (lhs, rhs, sizes), lambda f: f, kernels=2)
    np.testing.assert_array_equal(compiled(lhs, rhs, sizes)[:, 0], [-np.inf, 8, np.inf, np.inf])


@pytest.mark.parametrize("dtype", [F32, jnp.int32])
def test_other_dtypes_and_odd_widths(dtype):
    lhs, rhs, sizes, _ = operands(60, 20, 5, 3, dtype)
    actual = jr.ragged_dot(lhs, rhs, sizes, precision="highest")
    assert actual.dtype == dtype
    np.testing.assert_array_equal(actual, oracle.ragged_dot(lhs, rhs, sizes))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.uint32])
def test_the_sizes_can_be_any_integers(dtype):
    lhs, rhs, _, _ = operands(300, 3, 8, 8, BF16)
    sizes = np.array([200, np.iinfo(dtype).max, 1], dtype)
    expected = oracle.ragged_dot(lhs, rhs, sizes)
    np.testing.assert_array_equal(jr.ragged_dot(lhs, rhs, sizes).astype(F32), expected)


@pytest.mark.parametrize("shape", [(0, 2, 8, 8), (4, 0, 8, 8), (4, 2, 0, 8), (4, 2, 8, 0)], ids=str)
def test_empty_operands(shape):
    m, groups, k, n = shape
    lhs, rhs, cotangent = (jnp.ones(s, BF16) for s in [(m, k), (groups, k, n), (m, n)])
    results = with_gradients(jr.ragged_dot)(lhs, rhs, jnp.ones(groups, jnp.int32), cotangent)
    assert [x.shape for x in results] == [(m, n), lhs.shape, rhs.shape]
    assert not any(x.any() for x in results)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"lhs": np.ones((2, 4, 8), BF16)}, ValueError, r"takes lhs \[m, k\]"),
        ({"rhs": np.ones((3, 8, 8), BF16)}, ValueError, r"Got \(4, 8\), \(3, 8, 8\) and \(2,\)"),
        ({"rhs": np.ones((2, 16, 8), BF16)}, ValueError, r"rhs \[groups, k, n\]"),
        ({"group_sizes": np.ones(2, F32)}, TypeError, "must be integers, not float32"),
        ({"rhs": np.ones((2, 8, 8), np.int8), "fp8": True}, TypeError, "operands, not int8"),
        ({"fp8": "yes"}, ValueError, "fp8='yes' is not accepted"),
        ({"implementation": "fast"}, ValueError, "implementation='fast' is not accepted"),
        (
            {"rhs": np.ones((2, 8, 3), BF16), "implementation": "native"},
            ValueError,
            "can't be used",
        ),
    ],
)
def test_bad_arguments(change, error, message):
    given = dict(zip(["lhs", "rhs", "group_sizes"], operands(4, 2, 8, 8, BF16), strict=False))
    with pytest.raises(error, match=message):
        jr.ragged_dot(**given | change)
