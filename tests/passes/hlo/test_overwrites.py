"""Nothing moves past a write to what it reads. SEEDS=first,last tries other random programs.

XLA's schedule has such orders that neither an operand nor a control edge shows.
"""

import functools
import os
import random

import absent_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    ON_CUDA,
    assert_same_bits,
    integers,
    make_mesh,
    native_calls,
    needs_gpu,
    needs_xla_collectives,
    shard_rows,
)
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from overwrites import overwrites
from schedules import on_one_stream

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.schedule import graphs, long_calls, ordering, overlapping, streams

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


def follow_only_operands(monkeypatch):
    """A mutant of ordering.py. It ignores control edges too, which newer XLAs add for a write."""

    def predecessors(computation):
        return {x.id: {*x.operand_ids} for x in computation.instructions}

    monkeypatch.setattr(ordering, "predecessors", predecessors)


@absent_gpus.needs_plugin
def test_a_mutant_reuses_one_too_soon(monkeypatch, tmp_path):
    follow_only_operands(monkeypatch)
    with pytest.raises(AssertionError, match=r"assert \[\(.*== \[\]"):
        test_no_buffer_is_reused_too_soon(into_a_donated_operand, jr, "peer", monkeypatch, tmp_path)


def drop_copies_of_arguments(module):
    """As XLA does for GPUs: one is needless if it is read before a result overwrites its source."""
    entry = module.entry
    position = {x.id: i for i, x in enumerate(entry.instructions)}
    for donation in module.proto.input_output_alias.entries:
        writer = entry.operands(entry.root)[donation.output_shape_index[0]]
        for copy in [x for x in entry.instructions if x.opcode == "copy"]:
            (source,) = entry.operands(copy)
            readers = [x for x in entry.instructions if copy.id in x.operand_ids]
            if (
                (source.opcode, source.parameter_number) == ("parameter", donation.parameter_number)
                and writer.opcode == "copy"
                and not any(ordering._may_be_in_place(entry, x) for x in readers)
                and all(position[x.id] < position[writer.id] for x in readers)
            ):
                for x in readers:
                    x.operand_ids[:] = [source.id if id == copy.id else id for id in x.operand_ids]
                entry.splice({copy.id: []})


def reorder_as_for_gpus(module, *, late):
    """Makes a CPU program's calls asynchronous, schedules them, and puts them back on one stream.

    Returns whether anything has moved.
    """
    drop_copies_of_arguments(module)
    for computation in module.reachable():
        for x in computation.instructions:
            x.ClearField("control_predecessor_ids")  # a GPU program can have only its schedule
        calls = [
            x for x in computation.instructions if "jaxreduce_replaces" in x.frontend_attributes.map
        ]
        computation.splice({x.id: overlapping._made_async(computation, x) for x in calls})

    def other_steps():
        return [x.id for c in scheduled for x in c.instructions if x.opcode != "async-start"]

    scheduled = finding.own_computations(module)
    before = other_steps()
    overlapping.overlap_api_calls(module)
    streams.arrange(module, can_overlap=True, has_one_stream=True, shares_gpus=False, hides=True)
    on_one_stream(module, late=late)
    return other_steps() != before


def assert_reordering_changes_no_bit(program, api, monkeypatch):
    """Returns whether anything has moved."""
    mesh, rng, moved = make_mesh(i=RANKS), np.random.default_rng(0), []
    values = rng.standard_normal((MATRICES, RANKS * SIDE, SIDE), np.float32) / 64
    rewrite = compiling.Compilation.rewrite

    def results(late):
        def rewrite_and_reorder(compilation, module):
            rewrite(compilation, module)
            if late is not None:
                moved.append(reorder_as_for_gpus(module, late=late))

        monkeypatch.setattr(compiling.Compilation, "rewrite", rewrite_and_reorder)
        args = shard_rows([*values.copy()], mesh)
        with jr.enable():
            return jax.device_get(
                on_mesh(program, api, mesh, donate_argnums=range(MATRICES))(*args)
            )

    monkeypatch.setattr(Module, "attributes", lambda *_: {"over_pcie": True})
    monkeypatch.setattr(long_calls, "_LONG_BYTES", 0)
    monkeypatch.setattr(graphs, "exclude", lambda *_: None)  # CPUs have no prologue
    expected = results(None)
    assert all(np.isfinite(x).all() and x.any() for x in expected)
    for late in (False, True):
        jax.tree.map(assert_same_bits, results(late), expected)
    assert len(moved) == 2
    return any(moved)


@pytest.fixture
def on_cpus():
    """The persistent cache's key does not tell the three schedules of a program apart."""
    if ON_CUDA:
        pytest.skip("a GPU runs its own schedules")
    cache = jax.config.jax_enable_compilation_cache
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", cache)
    compilation_cache.reset_cache()


@every_api
@pytest.mark.parametrize("program", WRITES + RANDOM)
def test_a_reordered_program_has_the_same_results(program, api, on_cpus, monkeypatch):
    has_moved = assert_reordering_changes_no_bit(program, api, monkeypatch)
    assert has_moved or program is not into_what_a_sums_user_reads


@pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="XLA writes before that user reads")
@every_api
def test_a_mutant_changes_the_results(api, on_cpus, monkeypatch):
    follow_only_operands(monkeypatch)
    with pytest.raises(AssertionError, match="differ, first at"):
        assert_reordering_changes_no_bit(into_what_a_sums_user_reads, api, monkeypatch)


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
