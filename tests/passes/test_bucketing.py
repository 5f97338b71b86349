"""Independent small calls share a launch."""

import functools

import jax
import jax.numpy as jnp
import pytest
from harness import (
    make_mesh,
    native_calls,
    normal,
    on_ranks,
)
from jax import lax
from swapping import assert_like_lax, calls, swap

pytestmark = [pytest.mark.filterwarnings("error:jaxreduce"), pytest.mark.x64]


def test_buckets_respect_dependencies():
    def body(x):
        first = [lax.psum(x * k, "i") for k in range(3)]
        second = [lax.psum(x * y, "i") for y in first]
        return second, lax.psum(x + 1, "i")

    program = functools.partial(on_ranks, body)
    assert len(native_calls(assert_like_lax(program, make_mesh(i=2), normal((2, 5))))) == 2


def test_buckets_span_calls_along_other_axes_and_short_jits():
    def body(x):
        results = []
        for _ in range(4):
            x = lax.psum(jnp.sin(x), "model")
            results.append(jax.jit(lambda y: lax.psum(y, "data"))(x))
        return results

    program, mesh = functools.partial(on_ranks, body), make_mesh(data=2, model=2)
    assert len(native_calls(assert_like_lax(program, mesh, normal((4, 5))))) == 4 + 1


def test_buckets_keep_the_order_of_effects():
    def body(x):
        ref = jax.new_ref(x)
        ref[...] = lax.psum(x, "i") * x
        first = lax.psum(ref[...], "i")
        ref[...] = x + 1
        return first, lax.psum(ref[...], "i")

    assert_like_lax(functools.partial(on_ranks, body), make_mesh(i=2), normal((2, 5)))


def test_large_sums_stay_apart():
    function = on_ranks(lambda x: lax.psum((x, x + 1, x[:9], x[:7]), "i"), make_mesh(i=2))
    assert len(calls(swap(function), jax.ShapeDtypeStruct((2, 1 << 19), jnp.float32))) == 3
