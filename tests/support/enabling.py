"""Compiles programs under `jr.enable`, and checks that the pass has taken their collectives."""

import jax
import numpy as np
from harness import make_mesh, native_calls, on_ranks, shard_rows, xla_collectives
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr


def place(x, mesh, *spec):
    sharding = NamedSharding(mesh, P(*spec))
    return jax.make_array_from_callback(x.shape, sharding, np.asarray(x).__getitem__)


def compile_enabled(function, *args, **options):
    with jr.enable(**options):
        return (
            (function if hasattr(function, "lower") else jax.jit(function)).lower(*args).compile()
        )


def assert_all_taken(compiled):
    assert native_calls(compiled) and "jaxreduce_replaces" in compiled.as_text()
    assert not xla_collectives(compiled), jr.explain(compiled)


def run_enabled(function, *stacked, mesh=None, **options):
    """As `harness.run`, for a function that calls `lax`. Also returns the compiled program."""
    mesh = mesh or make_mesh(i=len(jax.tree.leaves(stacked)[0]))
    args = shard_rows(stacked, mesh)
    compiled = compile_enabled(on_ranks(function, mesh, check_vma=False), *args, **options)
    assert_all_taken(compiled)
    return jax.device_get(compiled(*args)), compiled
