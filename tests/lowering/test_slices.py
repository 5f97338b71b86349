"""Calls whose operands or results are slices. XLA's GPU compiler would fuse those with them."""

import functools
import re

import absent_gpus
import jax
import jax.numpy as jnp
import pytest
from harness import NATIVE, assert_same_bits, integers, make_mesh, native_calls, shard_rows
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.filterwarnings("ignore:Some donated buffers were not usable")

RANKS, ROWS, PART = 4, 64, 16
RING = [(rank, (rank + 1) % RANKS) for rank in range(RANKS)]


def update_a_sum(x, **options):
    return jr.psum(x, "i", **options).at[:PART].set(x[:PART] * 2)


def shift_a_sum(x, **options):
    return x.at[:PART].set(jr.psum(x[PART // 2 :][:PART], "i", **options))


def gather_in_place(x, **options):
    return x.at[: 2 * PART].set(jr.all_gather(x[: PART // 2], "i", tiled=True, **options))


def permute_in_place(x, **options):
    return x.at[:PART].set(jr.ppermute(x[:PART], "i", RING, **options))


def stack_ragged_exchanges(x, **options):
    """Each fills only some rows of its output."""
    sizes = jnp.ones(RANKS, jnp.int32)
    tables = jnp.arange(RANKS, dtype=jnp.int32), sizes, sizes * lax.axis_index("i"), sizes

    def exchange(output):
        return jr.ragged_all_to_all(x, output, *tables, axis_name="i", **options)

    return lax.map(exchange, x.reshape(-1, PART, ROWS) * 2)


def wait_for_a_slice(x, implementation):
    part = x[PART : 2 * PART]
    return jr.barrier(part, "i") if implementation == "native" else part


@pytest.fixture(
    params=[
        update_a_sum,
        shift_a_sum,
        gather_in_place,
        permute_in_place,
        stack_ragged_exchanges,
        wait_for_a_slice,
    ]
)
def program(request):
    def on(mesh, **options):
        function = functools.partial(request.param, **options)
        mapped = jax.shard_map(function, mesh=mesh, in_specs=P("i"), out_specs=P("i"))
        return jax.jit(mapped, donate_argnums=0)

    return on


def test_the_results_are_xlas(program):
    """Those come from CPU devices, because XLA's ragged exchange hangs on a shared GPU."""
    mesh, x = make_mesh(i=RANKS), integers((RANKS * ROWS, ROWS), jnp.float32)
    compiled = program(mesh, **NATIVE).lower(shard_rows(x, mesh)).compile()
    assert native_calls(compiled)
    cpus = Mesh(jax.devices("cpu")[:RANKS], ("i",))
    expected = program(cpus, implementation="xla")(shard_rows(x, cpus))
    assert_same_bits(*jax.device_get((compiled(shard_rows(x, mesh)), expected)))


@absent_gpus.needs_plugin
def test_a_call_keeps_its_own_result_and_its_aliases(program, monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch)
    x = jax.ShapeDtypeStruct(
        (RANKS * ROWS, ROWS), jnp.float32, sharding=jax.NamedSharding(mesh, P("i"))
    )
    compiled = program(mesh, **NATIVE).lower(x).compile()
    assert native_calls(compiled)
    for fusion in re.findall(r"^%dynamic-slice-fusion.*?^}", compiled.as_text(), re.M | re.S):
        if 'custom_call_target="jaxreduce_' in fusion:
            assert not re.search(r" dynamic-update-slice\(|output_to_operand_aliasing", fusion)
