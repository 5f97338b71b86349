"""No two collectives of a program have the same fingerprint, however alike they are."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import compile_checked, make_mesh, on_ranks
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr


def reduce(x):
    return jr.psum(x, "i")


inner = jax.jit(reduce)
nested = jax.jit(lambda x: inner(x) + inner(2 * x))


def fingerprints(function, *args):
    text = compile_checked(function, *args).as_text()
    return re.findall(r'"jaxreduce_all_reduce".*fingerprint = (\d+)', text)


@pytest.mark.parametrize(
    "four_sums",
    [
        lambda xs: [reduce(x) for x in xs],
        lambda xs: reduce(list(xs)),
        lambda xs: [inner(x) for x in xs],
        lambda xs: [nested(xs[0]), nested(xs[1])],
        lambda xs: lax.scan(lambda _, x: (None, reduce(x)), None, xs, unroll=4)[1],
    ],
    ids=["calls", "large leaves", "a jit", "nested jits", "an unrolled scan"],
)
def test_calls_of_one_shape(four_sums):
    x = jax.ShapeDtypeStruct((2, 4, 1 << 19), np.float32)
    function = on_ranks(four_sums, make_mesh(i=2))
    numbers = fingerprints(function, x)
    assert len(set(numbers)) == 4
    jax.clear_caches()
    assert fingerprints(function, x) == numbers


def test_calls_that_xla_partitions():
    mesh = make_mesh(i=2, j=2)
    specs = {"in_specs": P("i"), "out_specs": P(), "axis_names": {"i"}}
    function = jax.shard_map(lambda x: (nested(x), nested(jnp.sin(x))), mesh=mesh, **specs)
    x = jax.ShapeDtypeStruct((2, 8), np.float32, sharding=jax.NamedSharding(mesh, P("i", "j")))
    assert len(set(fingerprints(function, x))) == 4
