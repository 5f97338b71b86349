"""The bytes of quantize_fp8, and its errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import DTYPES, ON_GPU, any_bits, assert_same_bits, native_calls, normal

import jaxreduce as jr

pytestmark = pytest.mark.kernels

MODES = {
    "static": {"scale": 0.0137},
    "per_tensor": {},
    "per_token": {"axis": -1},
    "capped_tensor": {"max_amax": 1.7},
    "capped_token": {"axis": -1, "max_amax": 1.7},
}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
every_type = pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e4m3fnuz])


@pytest.fixture(params=["native", "xla"])
def implementation(request):
    return request.param


def quantize(x, implementation, **mode):
    function = functools.partial(jr.quantize_fp8, implementation=implementation, **mode)
    compiled = jax.jit(function).lower(x).compile()
    launches = implementation == "native" and x.size > 0
    assert native_calls(compiled) == ["quantize_fp8"] * launches
    return jax.device_get(compiled(x))


def assert_matches_oracle(x, implementation, **mode):
    if implementation == "xla" and not ON_GPU:  # which flushes subnormals
        with np.errstate(invalid="ignore"):
            x = np.where(abs(x.astype(np.float32)) < 2.0**-126, np.zeros((), x.dtype), x)
    (q, scale), (right_q, right_scale) = (
        quantize(x, implementation, **mode),
        oracle.quantize_fp8(x, **mode),
    )
    assert (q.dtype, scale.shape) == (right_q.dtype, right_scale.shape)
    assert_same_bits(scale, right_scale)
    np.testing.assert_array_equal(q.view(np.uint8), right_q.view(np.uint8))


@every_mode
@every_type
@pytest.mark.parametrize("source", [jnp.float16, jnp.bfloat16])
def test_all_values_of_a_16_bit_type(source, dtype, mode, implementation):
    values = np.arange(2**16, dtype=np.uint16).view(source)
    assert_matches_oracle(values.reshape(-1, 64), implementation, dtype=dtype, **mode)


@every_type
@pytest.mark.parametrize("scale", [1.0, 3e-38, 1e33])
def test_float32_around_every_tie(scale, dtype, implementation):
    codes = np.arange(127, dtype=np.uint8).view(dtype).astype(np.float32)
    ties = ((codes[1:] + codes[:-1]) / 2 * np.float32(scale)).view(np.int32)
    values = (ties[:, None] + np.arange(-3, 4, dtype=np.int32)).view(np.float32)
    assert_matches_oracle(np.stack([values, -values]), implementation, scale=scale, dtype=dtype)


@every_mode
def test_any_float32(mode, implementation):
    assert_matches_oracle(any_bits((300, 7), np.float32), implementation, **mode)


@pytest.mark.parametrize("mode", list(MODES.values())[:3], ids=list(MODES)[:3])
@pytest.mark.parametrize(
    ("shape", "source"),
    [
        ((1,), jnp.float32),
        ((9, 1), jnp.float16),
        ((3, 5, 131), jnp.bfloat16),
        ((5, 1030), jnp.float32),
        ((130, 8192), jnp.bfloat16),
        ((2, 70_001), jnp.float16),
        ((0, 16), jnp.bfloat16),
        ((4, 0), jnp.float32),
    ],
)
def test_odd_widths_unaligned_rows_and_no_rows(shape, source, mode, implementation):
    x = normal(shape) * 10 ** normal((*shape[:-1], 1), seed=1)
    assert_matches_oracle(x.astype(source), implementation, **mode)


def test_a_scalar(implementation):
    assert_matches_oracle(np.array(-3, np.float32), implementation)


@pytest.mark.parametrize("axis", [None, -1])
@pytest.mark.parametrize("source", DTYPES)
def test_all_zeros(source, axis, implementation):
    q, scale = quantize(np.zeros((3, 40), source), implementation, axis=axis)
    assert not q.view(np.uint8).any()
    assert (scale == np.float32(1 / (448 * 512) if axis else 2.0**-126)).all()


@pytest.mark.parametrize("axis", [None, -1])
def test_the_magnitude_changes_only_the_scale(axis, implementation):
    x = normal((3, 1000))
    q, scale = oracle.quantize_fp8(x, axis=axis)
    for exponent in (-100, -30, 120):
        results = quantize(np.ldexp(x, exponent), implementation, axis=axis)
        jax.tree.map(assert_same_bits, tuple(results), (q, np.ldexp(scale, exponent)))


@every_type
def test_tokens_of_every_magnitude_around_every_tie(dtype, implementation):
    codes = np.arange(127, dtype=np.uint8).view(dtype).astype(np.float32)
    scales = np.ldexp(1 + abs(normal((61, 1))), np.arange(-126, 118, 4)[:, None])
    ties = ((codes[1:] + codes[:-1]) / 2 * scales).view(np.int32)
    near = [(ties + ulps).view(np.float32) for ulps in (-1, 0, 1)]
    tokens = np.concatenate([*near, codes[-1] * scales], -1)
    assert_matches_oracle(tokens, implementation, axis=-1, dtype=dtype)


@every_mode
@every_type
def test_a_nan_stays_alone(dtype, mode, implementation):
    x = normal((2, 64))
    x[1, 5] = np.nan
    back = jr.dequantize_fp8(*quantize(x, implementation, dtype=dtype, **mode))
    assert np.argwhere(~np.isfinite(back)).tolist() == [[1, 5]]


@pytest.mark.parametrize(("dtype", "top"), [(jnp.float8_e4m3fn, 448), (jnp.float8_e4m3fnuz, 224)])
def test_values_beyond_the_range_are_clipped(dtype, top, implementation):
    x = np.array([470, -1e30, np.inf, -np.inf], np.float32)
    q, _ = quantize(x, implementation, scale=1.0, dtype=dtype)
    assert q.astype(np.float32).tolist() == [top, -top, top, -top]


def test_a_second_call_on_smaller_values(implementation):
    function = jax.jit(lambda x: jr.quantize_fp8(x, implementation=implementation)[1])
    x = normal((64, 4096))
    assert function(x) == 4 * function(x / 4)


@pytest.mark.large
@pytest.mark.parametrize("mode", [{"scale": 1 / 64}, {}, {"axis": -1}])
def test_offsets_beyond_2_to_the_31(mode):
    last = normal(17920, jnp.bfloat16)

    @jax.jit
    def last_row(last):
        rows = jnp.arange(131072)[:, None]
        x = jnp.where(rows == 131071, last, jnp.bfloat16(0.5))
        return jr.quantize_fp8(x, implementation="native", **mode)[0][-1]

    assert_same_bits(np.asarray(last_row(last)), oracle.quantize_fp8(last, **mode)[0])


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": np.ones(4, np.int32)}, TypeError, "float32, float16 or bfloat16, not int32"),
        ({"dtype": jnp.float8_e5m2}, TypeError, "e4m3fn or jnp.float8_e4m3fnuz"),
        ({"dtype": "fp8"}, TypeError, "dtype='fp8' is not accepted"),
        ({"axis": 0}, ValueError, "None for a scale per tensor, or -1"),
        ({"x": np.float32(1), "axis": -1}, ValueError, r"for the shape \(\)"),
        ({"scale": np.ones((2, 1))}, ValueError, r"of shape \(\), not float64\[2, 1\]"),
        ({"max_amax": np.ones(2)}, ValueError, "`max_amax` must be a real scalar"),
        ({"scale": 1.0, "axis": -1}, ValueError, "Remove one or the other"),
        ({"scale": 1.0, "max_amax": 2.0}, ValueError, "Remove one or the other"),
        ({"scale": 0.0}, ValueError, "not a positive"),
        ({"scale": np.inf}, ValueError, "not a positive"),
        ({"max_amax": np.nan}, ValueError, "not a positive"),
        ({"implementation": "cuda"}, ValueError, "None, 'native', 'xla'"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        jr.quantize_fp8(**{"x": normal((2, 4)), **arguments})


@pytest.mark.parametrize("name", ["scale", "max_amax"])
@pytest.mark.parametrize("value", [0.0, -1.0, np.nan])
def test_a_bad_traced_scalar_gives_nan(name, value, implementation):
    function = functools.partial(jr.quantize_fp8, normal(8), implementation=implementation)
    assert np.isnan(jr.dequantize_fp8(*jax.jit(function)(**{name: value}))).all()


def test_bad_input_to_dequantize():
    q, scale = jr.quantize_fp8(normal((4, 4)), axis=-1)
    with pytest.raises(ValueError, match=r"shape \(4,\) doesn't fit.*such as \(4, 1\)"):
        jr.dequantize_fp8(q, scale[:, 0])
    with pytest.raises(TypeError, match="not float32 into float32"):
        jr.dequantize_fp8(scale, scale)
