"""quantize_fp8 under vmap, grad, shard_map and automatic sharding."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_same_bits,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    run,
    xla_collectives,
)
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.x64

MODES = {"static": {"scale": 0.0137}, "per_tensor": {}, "per_token": {"axis": -1}}
every_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)
quantize = functools.partial(jr.quantize_fp8, implementation="native")


def assert_each_matches(results, xs, modes):
    for q, scale, x, mode in zip(*jax.device_get(results), xs, modes, strict=True):
        for actual, right in zip((q, scale), oracle.quantize_fp8(x, **mode), strict=True):
            assert_same_bits(np.asarray(actual), right)


@every_mode
@pytest.mark.parametrize("implementation", ["native", None])
def test_vmap_gives_each_example_its_own_scale(mode, implementation):
    xs = normal((3, 5, 40)) * np.float32([1, 10, 100])[:, None, None]
    function = functools.partial(jr.quantize_fp8, implementation=implementation, **mode)
    assert_each_matches(jax.vmap(function, 2)(np.moveaxis(xs, 0, 2)), xs, [mode] * 3)


@pytest.mark.parametrize("name", ["scale", "max_amax"])
@pytest.mark.parametrize("implementation", ["native", None])
def test_vmap_over_a_scalar(name, implementation):
    x, values = normal((5, 40)), np.float32([0.01, 0.3, 2])
    results = jax.vmap(lambda v: jr.quantize_fp8(x, implementation=implementation, **{name: v}))
    assert_each_matches(results(values), [x] * 3, [{name: value} for value in values])


@every_mode
def test_in_shard_map_each_rank_is_on_its_own(mode):
    def function(x):
        q, scale = quantize(x, **mode)
        assert jax.typeof(q).mat.varying == {"i"}
        assert jax.typeof(scale).mat.varying == (set() if "scale" in mode else {"i"})
        assert not jax.typeof(quantize(jnp.ones(3, x.dtype), **mode)[0]).mat.varying
        return q, scale

    xs = normal((2, 5, 40))
    assert_each_matches(run(function, xs), xs, [mode] * 2)


@every_mode
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.checkpoint, jax.vmap])
@pytest.mark.filterwarnings("error")
def test_a_round_trip_has_the_gradient_of_the_identity(mode, transform):
    x, weights = normal((4, 32)), normal((4, 32), seed=1) * np.float32(1e-7)
    round_trip = transform(lambda x: jr.dequantize_fp8(*quantize(x, **mode)))
    assert_same_bits(np.asarray(jax.grad(lambda x: (round_trip(x) * weights).sum())(x)), weights)
    assert_same_bits(np.asarray(jax.jvp(round_trip, [x], [weights])[1]), weights)


def test_the_scale_is_a_constant_and_another_one_is_not():
    x = normal(32)

    def loss(x, scale, other):
        return jr.dequantize_fp8(quantize(x, scale=scale)[0], other).sum()

    dx, d_scale, d_other = jax.grad(loss, (0, 1, 2))(x, 0.25, 0.5)
    assert (dx.tolist(), d_scale) == ([2] * 32, 0)
    assert d_other == oracle.quantize_fp8(x, 0.25)[0].astype(np.float32).sum()


def test_a_gradient_through_fp8_itself_warns():
    def loss(x):
        q, scale = quantize(x, scale=0.25)
        return (q.astype(jnp.float32) * scale).sum()

    with pytest.warns(RuntimeWarning, match="passes through an FP8 array"):
        assert jax.grad(loss)(normal(8)).tolist() == [1] * 8


def test_gradients_in_shard_map():
    def gradient(x, cap):
        return jax.grad(lambda x: jr.dequantize_fp8(*quantize(x, max_amax=cap)).sum())(x)

    assert (run(gradient, normal((2, 8)), np.float32([1, 2]), native=None) == 1).all()


@every_mode
@needs_xla_collectives
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("spec", [P("i"), P(("j", "i")), P("i", "j"), P(None, "j"), P()], ids=str)
@pytest.mark.parametrize("ambient", [False, True])
def test_a_sharded_input_stays_sharded(ambient, spec, axis_type, mode):
    mesh = Mesh(make_mesh(i=2, j=2).devices, ("i", "j"), axis_types=(axis_type,) * 2)
    x, sharding = normal((8, 64), jnp.bfloat16), NamedSharding(mesh, spec)
    sharded = jax.device_put(x, sharding)
    splits_tokens = "axis" in mode and len(spec) == 2
    function = functools.partial(quantize, **mode)
    with jax.set_mesh(mesh if ambient else None):
        if splits_tokens:
            with pytest.raises((ValueError, RuntimeError), match="each token is sharded"):
                function(sharded)
            function = functools.partial(jr.quantize_fp8, **mode)
        compiled = jax.jit(function).lower(sharded).compile()
        (q, scale), eager = compiled(sharded), function(sharded)
    assert q.sharding.is_equivalent_to(sharding, 2)
    assert set(xla_collectives(compiled)) <= {"all-reduce"}
    assert native_calls(compiled) == ["quantize_fp8"] * (not splits_tokens)
    if "axis" in mode and not splits_tokens:
        assert not re.search(r" reduce(-window)?\(", compiled.as_text())  # rows are read once
    assert_each_matches(([q], [scale]), [x], [mode])
    assert_each_matches([[y] for y in eager], [x], [mode])


@every_mode
@needs_xla_collectives
def test_uneven_shards(mode):
    sharding = NamedSharding(make_mesh(i=2, j=2), P("i", "j"))
    x = normal((5, 33))

    def function(x):
        uneven = jax.lax.with_sharding_constraint(x[:5, :33] * 2, sharding)
        return (jr.quantize_fp8 if "axis" in mode else quantize)(uneven, **mode)

    padded = jax.device_put(np.pad(x, [(0, 1), (0, 1)], constant_values=99), sharding)
    assert_each_matches([[y] for y in jax.jit(function)(padded)], [x * 2], [mode])


def test_under_jaxs_strict_modes():
    def loss(x):
        return jr.dequantize_fp8(*quantize(x)).sum()

    with jax.numpy_dtype_promotion("strict"), jax.debug_infs(), jax.checking_leaks():
        assert (jax.grad(loss)(jnp.ones(4, jnp.bfloat16)) == 1).all()
