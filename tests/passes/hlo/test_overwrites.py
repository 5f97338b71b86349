"""Nothing moves past a write to what it reads. SEEDS=first,last tries other random programs.

XLA's schedule has such orders that neither an operand nor a control edge shows.
"""

import functools
import os
import random

import absent_gpus
import jax
import jax.numpy as jnp
import pytest
from harness import (
    assert_same_bits,
    integers,
    make_mesh,
    native_calls,
    needs_gpu,
    needs_xla_collectives,
    shard_rows,
)
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from overwrites import overwrites

import jaxreduce as jr

RANKS, SIDE, MATRICES = 4, 512, 3
FIRST, LAST = map(int, os.environ.get("SEEDS", "25,29").split(","))


def into_a_donated_operand(api, a, b, c):
    return b @ c, api.psum(a, "i")


def into_what_a_sums_user_reads(api, a, b, c):
    return b @ jnp.sign(b @ c), api.psum(b * 2, "i") + a


def into_a_slice(api, a, b, c):
    total = api.psum(b * 2, "i") @ a
    return lax.dynamic_update_slice(a, (b @ c)[:8], (b[0, 0].astype(int), 0)), total


def at_random(seed, api, *matrices):
    """Each step replaces one of the matrices."""
    rng = random.Random(seed)
    kinds = [
        lambda a, b: a @ b,
        lambda a, b: a @ b,
        lambda a, b: a - b.T,
        lambda a, b: lax.dynamic_update_slice(a, b[:8], (b[0, 0].astype(int), 0)),
        lambda a, b: api.psum(a, "i"),
        lambda a, b: api.psum(a, "i") + b,
        lambda a, b: api.all_gather(a[: SIDE // RANKS], "i", tiled=True) + b,
        lambda a, b: a.at[: SIDE // RANKS].set(api.psum_scatter(b, "i", tiled=True)),
    ]

    def program(length, depth):
        steps = [rng.choice([simple] * 8 + [loop, branch] * depth)() for _ in range(length)]
        return lambda state: functools.reduce(lambda state, step: step(state), steps, state)

    def simple():
        kind, (to, a, b) = rng.choice(kinds), rng.choices(range(MATRICES), k=3)
        return lambda state: (*state[:to], kind(state[a], state[b]), *state[to + 1 :])

    def loop():
        body = program(5, 0)
        return lambda state: lax.fori_loop(0, 3, lambda _, state: body(state), state)

    def branch():
        branches = program(2, 0), program(3, 0)
        return lambda state: lax.cond(api.psum(state[0][0, 0], "i") > 0, *branches, state)

    a, b, c = program(4, 1)(matrices)
    return rng.sample([a, b, api.psum(c, "i")], MATRICES)


WRITES = [into_a_donated_operand, into_what_a_sums_user_reads, into_a_slice]
RANDOM = [pytest.param(functools.partial(at_random, s), id=f"{s}") for s in range(FIRST, LAST + 1)]
every_api = pytest.mark.parametrize("api", [jr, lax], ids=["api", "enable"])


def on_mesh(program, api, mesh, **options):
    function = functools.partial(program, api)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    return jax.jit(mapped, **options)


def compile_with_donations(program, api, mesh, args, **flags):
    with jr.enable() if api is lax else jr.disable():
        function = on_mesh(program, api, mesh, donate_argnums=range(MATRICES))
        compiled = function.lower(*args).compile(flags)
    assert any("all_reduce" in call for call in native_calls(compiled))
    return compiled


@absent_gpus.needs_plugin
@pytest.mark.parametrize("transport", ["peer", "host"])
@every_api
@pytest.mark.parametrize("program", WRITES + RANDOM)
def test_no_buffer_is_reused_too_soon(program, api, transport, monkeypatch, tmp_path):
    mesh = absent_gpus.pretend(monkeypatch, transport)
    x = jax.ShapeDtypeStruct(
        (RANKS * SIDE, SIDE), jnp.float32, sharding=NamedSharding(mesh, P("i"))
    )
    compile_with_donations(program, api, mesh, [x] * MATRICES, xla_dump_to=str(tmp_path))
    assert overwrites(tmp_path) == []


@needs_gpu
@needs_xla_collectives
@every_api
@pytest.mark.parametrize("program", WRITES)
def test_the_results_are_xlas(program, api, on_host):
    mesh = make_mesh(i=RANKS)
    values = [integers((RANKS * SIDE, SIDE), jnp.float32, seed) for seed in range(MATRICES)]
    expected = jax.device_get(on_mesh(program, lax, mesh)(*shard_rows(values, mesh)))
    args = shard_rows(values, mesh)
    compiled = compile_with_donations(program, api, mesh, args)
    jax.tree.map(assert_same_bits, jax.device_get(compiled(*args)), expected)
