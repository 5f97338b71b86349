"""What the pass makes of the programs of XLA's GPU compiler. They are compiled, and not run."""

import re

import absent_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import assert_all_taken, compile_enabled
from harness import native_calls, xla_collectives
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.runtime import discovery

pytestmark = absent_gpus.needs_plugin

WIDTH, LAYERS = 512, 3
ROWS, COLUMNS, WHOLE = P("i"), P(None, "i"), P()


@pytest.fixture
def mesh(monkeypatch):
    return absent_gpus.pretend(monkeypatch)


def array(mesh, spec, *shape):
    return jax.ShapeDtypeStruct(shape, jnp.bfloat16, sharding=NamedSharding(mesh, spec))


def model(mesh, up, down, batch, tokens=2048):
    """The forward pass, the gradient, and their arguments."""

    def forward(weights, x):
        for first, second in weights:
            x = lax.with_sharding_constraint(x + jnp.tanh(x @ first) @ second, x_type.sharding)
        return x

    weights = [(array(mesh, up, WIDTH, 4 * WIDTH), array(mesh, down, 4 * WIDTH, WIDTH))] * LAYERS
    x_type = array(mesh, batch, tokens, WIDTH)
    gradient = jax.jit(
        jax.grad(lambda *args: jnp.sum(forward(*args) ** 2)),
        out_shardings=jax.tree.map(lambda w: w.sharding, weights),
    )
    return jax.jit(forward), gradient, (weights, x_type)


def schedule(compiled):
    """A letter for each step of the entry: ( and ) start and end a call of ours on another stream,
    c is a call on the main stream, and w is other work."""
    letters = {
        r"-start\(.*_xla_stream_annotation": "(",
        r"-done\(.*_xla_stream_annotation": ")",
        r'custom_call_target="jaxreduce_(?!gate)': "c",
        r" fusion\(|cublas": "w",
    }
    entry = compiled.as_text().split("\nENTRY ")[1].split("\n}")[0]
    return "".join(
        next((letter for pattern, letter in letters.items() if re.search(pattern, line)), "")
        for line in entry.splitlines()
    )


def assert_one_call_at_a_time(compiled):
    """Also that none pays for another stream without overlapping anything."""
    assert re.fullmatch(r"(w|c|\(w+\))*", schedule(compiled))


def test_a_decode_step_stays_on_the_main_stream(mesh):
    forward, _, args = model(mesh, COLUMNS, ROWS, WHOLE, tokens=8)
    compiled = compile_enabled(forward, *args)
    assert_all_taken(compiled)
    assert schedule(compiled).replace("w", "") == "c" * LAYERS


@pytest.mark.parametrize(
    ("specs", "operations"),
    [
        ((COLUMNS, ROWS, WHOLE), {"psum"}),
        ((WHOLE, WHOLE, ROWS), {"psum"}),
        ((ROWS, COLUMNS, ROWS), {"all_gather", "psum_scatter"}),
    ],
    ids=["tensor", "data", "fsdp"],
)
def test_a_training_step_keeps_its_memory_and_its_overlap(mesh, specs, operations):
    _, gradient, args = model(mesh, *specs, tokens=16384)
    theirs, ours = gradient.lower(*args).compile(), compile_enabled(gradient, *args)
    assert_all_taken(ours)
    assert {row.operation for row in jr.explain(ours)} == operations
    assert len(native_calls(ours)) == len(xla_collectives(theirs))
    assert_one_call_at_a_time(ours)
    overlapped = re.search(r"-start\(.*\n(?:(?!.*-done\().*\n)*.* fusion\(", theirs.as_text())
    assert ("(" in schedule(ours)) == bool(overlapped)
    memory = [compiled.memory_analysis().temp_size_in_bytes for compiled in (theirs, ours)]
    assert memory[1] <= 1.05 * memory[0]


def test_gradients_are_summed_where_they_lie(mesh):
    _, gradient, args = model(mesh, WHOLE, WHOLE, ROWS)
    compiled = compile_enabled(gradient, *args, deterministic=True)
    assert native_calls(compiled) == ["combined_all_reduce"]
    assert " concatenate(" not in compiled.as_text()


@pytest.fixture
def through_host(mesh, monkeypatch):
    absent_gpus.pretend(monkeypatch, "host")


@pytest.mark.parametrize(
    ("specs", "tokens"),
    [((WHOLE, WHOLE, ROWS), 1024), ((WHOLE, WHOLE, ROWS), 65536), ((ROWS, COLUMNS, ROWS), 1024)],
    ids=["in the wrong order", "without windows", "fsdp"],
)
def test_long_sums_overlap_the_backward_pass_on_one_stream(
    mesh, through_host, specs, tokens, tmp_path
):
    def steps_by_depth(compiled):
        steps = np.array([*schedule(compiled)])
        return steps, np.cumsum(steps == "(") - np.cumsum(steps == ")")

    _, gradient, args = model(mesh, *specs, tokens=tokens)
    apart = {
        f"xla_gpu_{name}_combine_threshold_bytes": 1
        for name in ("all_reduce", "all_gather", "reduce_scatter")
    }
    with jr.enable(implementation="native"):
        lowered = gradient.lower(*args)
        queued = lowered.compile(apart | {"xla_dump_to": str(tmp_path)})
        in_turn = lowered.compile(
            apart | {"xla_gpu_experimental_enable_collective_multi_streaming": True}
        )
    assert_one_call_at_a_time(in_turn)
    (thunks,) = tmp_path.glob("*thunk_sequence.txt")
    assert len(set(re.findall(r"stream=\S+\]", thunks.read_text()))) == 1

    steps, depths = steps_by_depth(queued)
    assert 2 <= depths.max() <= 3 and not depths[steps == "c"].any()
    # Only the forward pass, and the first gradient, come before the first sum.
    assert (depths[steps == "w"] == 0).sum() <= 3 * LAYERS + 2
    memory = [compiled.memory_analysis().temp_size_in_bytes for compiled in (in_turn, queued)]
    assert memory[1] <= memory[0] + 3 * args[0][0][0].size * 2


def test_through_host_memory_gradients_leave_sooner_unless_the_user_says_when(mesh, through_host):
    _, gradient, args = model(mesh, WHOLE, WHOLE, ROWS, tokens=16384)
    compiled = compile_enabled(gradient, *args)
    assert len(native_calls(compiled)) == LAYERS and "(" in schedule(compiled)
    with jr.enable():
        flags = {"xla_gpu_all_reduce_combine_threshold_bytes": 1 << 30}
        assert len(native_calls(gradient.lower(*args).compile(flags))) == 1


def test_exchanges_and_extrema_are_taken_and_a_ragged_one_stays_in_place(mesh):
    def function(x, table):
        y = lax.all_to_all(jnp.tanh(x), "i", 0, 1, tiled=True).reshape(x.shape)
        y, counts = lax.ppermute((y @ x.T @ x, table), "i", [(0, 1), (1, 2), (2, 3)])
        y = lax.ragged_all_to_all(y, 2 * x, *[lax.psum(counts, "i")] * 4, axis_name="i")
        return y - lax.pmax(y[:1], "i")

    mapped = jax.shard_map(function, mesh=mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False)
    args = array(mesh, ROWS, 1024, WIDTH), array(mesh, ROWS, 32).update(dtype=jnp.int32)
    compiled = compile_enabled(mapped, *args)
    assert_all_taken(compiled)
    assert_one_call_at_a_time(compiled)
    operations = {row.operation for row in jr.explain(compiled)}
    assert operations == {"all_to_all", "ppermute", "psum", "ragged_all_to_all", "pmax"}
    assert re.search(
        r"combined_ragged.*output_to_operand_aliasing={{}: \(1, {}\)}", compiled.as_text()
    )


def test_a_large_sum_stays_with_nccl(mesh):
    x = array(mesh, ROWS, 4, 1 << 25)
    (row,) = jr.explain(compile_enabled(lambda x: x.sum(0), x))
    assert row.implementation == "xla" and "NCCL is likely to be faster" in row.reason


@pytest.mark.parametrize("ranks_on_a_gpu", [4, 5])
@pytest.mark.parametrize("enabled", [False, True])
def test_calls_overlap_the_work_beside_them_unless_many_ranks_share_a_gpu(
    mesh, enabled, ranks_on_a_gpu, monkeypatch
):
    monkeypatch.setattr(discovery, "most_on_one_gpu", lambda _: ranks_on_a_gpu)

    @jax.shard_map(mesh=mesh, in_specs=ROWS, out_specs=ROWS)
    def program(x, w):
        sums = []
        for _ in range(LAYERS):
            x = jnp.tanh(x @ w)
            sums += [jr.psum(x, "i"), lax.psum(x * 2, "i") if enabled else x]
        return sums

    with jr.enable() if enabled else jr.disable():
        x, w = array(mesh, ROWS, 8192, WIDTH), array(mesh, ROWS, 4 * WIDTH, WIDTH)
        compiled = jax.jit(program).lower(x, w).compile()
    assert native_calls(compiled).count("all_reduce") == LAYERS and not xla_collectives(compiled)
    assert ("(" in schedule(compiled)) == (ranks_on_a_gpu == 4)
    assert_one_call_at_a_time(compiled)
    assert [row.algorithm for row in jr.explain(compiled)].count("auto") == LAYERS


@pytest.mark.parametrize(("transport", "leaves_graphs"), [("peer", False), ("host", True)])
def test_only_a_long_call_gets_a_prologue_on_its_stream(
    mesh, monkeypatch, transport, leaves_graphs
):
    absent_gpus.pretend(monkeypatch, transport)
    _, gradient, args = model(mesh, ROWS, COLUMNS, ROWS)
    with jr.enable(implementation="native"):
        compiled = gradient.lower(*args).compile(
            {
                "xla_gpu_all_gather_combine_threshold_bytes": 1,
                "xla_gpu_reduce_scatter_combine_threshold_bytes": 1,
            }
        )
    bodies = compiled.as_text().split("ENTRY")[0]
    assert "(w" in schedule(compiled)
    assert bodies.count('"jaxreduce_gate"') == schedule(compiled).count("(") * leaves_graphs


@pytest.mark.parametrize("enabled", [False, True])
def test_only_a_branch_in_a_loop_stays_out_of_graphs(mesh, enabled, tmp_path):
    def branch(x):
        return lax.cond(x.sum() > 0, jnp.sin, lambda y: jnp.cos(y).cumsum(0), x)

    @jax.shard_map(mesh=mesh, in_specs=ROWS, out_specs=ROWS)
    def program(x):
        def turn(_, y):
            return y + (lax if enabled else jr).psum(branch(y), "i")

        return lax.fori_loop(0, 3, turn, branch(x))

    with jr.enable() if enabled else jr.disable():
        lowered = jax.jit(program).lower(array(mesh, ROWS, 64, WIDTH))
        lowered.compile({"xla_dump_to": str(tmp_path), "xla_gpu_graph_min_graph_size": 1})
    (thunks,) = tmp_path.glob("*thunk_sequence_after_thunk_passes.txt")
    ancestors, parents = {}, []
    for indent, kind in re.findall(r"^( *)\d+: (k\w+)", thunks.read_text(), re.MULTILINE):
        ancestors = {depth: x for depth, x in ancestors.items() if depth < len(indent)}
        parents += [[*ancestors.values()]] * (kind == "kConditional")
        ancestors[len(indent)] = kind
    assert parents == [["kCommandBuffer"], ["kWhile"]]
