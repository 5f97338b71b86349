"""What the pass makes of the programs of XLA's GPU compiler. They are compiled, and not run."""

import collections
import functools
import re

import absent_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import assert_all_taken, compile_enabled
from harness import native_calls, xla_collectives
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src import compiler_compat
from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.measuring.session import Session
from jaxreduce._src.passes.hlo.schedule import overlapping
from jaxreduce._src.runtime import discovery, measurements
from jaxreduce._src.runtime.measurements import Measurement

pytestmark = absent_gpus.needs_plugin

WIDTH, LAYERS = 512, 3
ROWS, COLUMNS, WHOLE = P("i"), P(None, "i"), P()
# XLA would otherwise combine so small a model's collectives into one, with nothing to overlap.
APART = {
    f"xla_gpu_{name}_combine_threshold_bytes": 1
    for name in ("all_reduce", "all_gather", "reduce_scatter")
}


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


def test_a_scatter_of_extrema_is_taken_whole(mesh):
    """The kernel that also writes a slice or casts can only add."""

    def program(x):
        results = x.max(0).astype(np.float32), x.min(0), (x > 0).any(0)
        return lax.with_sharding_constraint(results, NamedSharding(mesh, ROWS))

    compiled = compile_enabled(program, array(mesh, ROWS, 8, 1 << 22))
    assert_all_taken(compiled)
    assert native_calls(compiled) == ["reduce_scatter"] * 3
    rows = sorted((row.operation, row.fused) for row in jr.explain(compiled))
    assert rows == [("pmax_scatter", ())] * 2 + [("pmin_scatter", ())]


def schedule(compiled):
    """A letter for each step of the entry: ( and ) start and end a call of ours on another stream,
    c is a call on the main stream, and w is other work."""
    letters = {
        r"-start\(.*_xla_stream_annotation": "(",
        r"-done\(.*_xla_stream_annotation": ")",
        r'custom_call_target="jaxreduce_(?!prologue)': "c",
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
    theirs = gradient.lower(*args).compile(APART)
    with jr.enable(fuse=False):
        ours = gradient.lower(*args).compile(APART)
    assert_all_taken(ours)
    assert {row.operation for row in jr.explain(ours)} == operations
    assert len(native_calls(ours)) == len(xla_collectives(theirs))
    assert_one_call_at_a_time(ours)
    overlapped = re.search(r"-start\(.*\n(?:(?!.*-done\().*\n)*.* fusion\(", theirs.as_text())
    # Before jax 0.12.2, XLA gives the sums of replicated weights no window.
    expected = specs[0] != WHOLE or jax.__version_info__ >= (0, 12, 2)
    assert ("(w" in schedule(ours)) == bool(overlapped) == expected
    memory = [compiled.memory_analysis().temp_size_in_bytes for compiled in (theirs, ours)]
    assert memory[1] <= 1.05 * memory[0]


def test_gradients_are_summed_where_they_lie_on_an_nvswitch_too(monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch, has_multicast=True)
    _, gradient, args = model(mesh, WHOLE, WHOLE, ROWS)
    compiled = compile_enabled(gradient, *args)
    assert native_calls(compiled) == ["all_reduce"]
    assert " concatenate(" not in compiled.as_text()


def test_xla_packs_the_sums_that_it_was_measured_to_run_faster(mesh, monkeypatch):
    def measure(_, kinds):
        for kind in kinds:
            measurements.remember(kind.key, topology, found, lasting=False)
        return dict.fromkeys(kinds, found)

    topology, found = discovery.topology_of(mesh.devices), Measurement({"xla": 1})
    monkeypatch.setenv("JAXREDUCE_MEASURE", "1")
    monkeypatch.setattr(measurements, "_known", {})
    monkeypatch.setattr(Session, "measure", measure)
    _, gradient, args = model(mesh, WHOLE, WHOLE, ROWS)
    theirs, ours = gradient.lower(*args).compile(), compile_enabled(gradient, *args)
    assert xla_collectives(ours) == xla_collectives(theirs) and not native_calls(ours)
    assert ours.as_text().count(" concatenate(") == theirs.as_text().count(" concatenate(") > 0


def test_gathers_that_hide_behind_each_others_matmuls_are_not_all_fused(mesh):
    forward, _, args = model(mesh, ROWS, COLUMNS, ROWS)
    with jr.enable(implementation="native"):
        first, *others = jr.explain(forward.lower(*args).compile(APART))
    assert "its matmul hides another collective" in first.reason
    assert all("other matmuls can hide it" in row.reason for row in others)


def test_the_pass_keeps_each_calls_source_line(mesh):
    _, gradient, args = model(mesh, COLUMNS, ROWS, WHOLE)
    expected = [row.source for row in jr.explain(gradient.lower(*args).compile(APART))]
    for options in ({"fuse": False}, {}):
        with jr.enable(**options):
            assert [
                row.source for row in jr.explain(gradient.lower(*args).compile(APART))
            ] == expected
    assert "?" not in expected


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
    with jr.enable(implementation="native", fuse=False):
        lowered = gradient.lower(*args)
        queued = lowered.compile(APART | {"xla_dump_to": str(tmp_path)})
        in_turn = lowered.compile(
            APART | {"xla_gpu_experimental_enable_collective_multi_streaming": True}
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
        r"jaxreduce_ragged.*output_to_operand_aliasing={{}: \(1, {}\)}", compiled.as_text()
    )


def test_a_large_sum_stays_with_nccl(monkeypatch):
    x = array(absent_gpus.pretend(monkeypatch, has_multicast=True), ROWS, 4, 1 << 25)
    (row,) = jr.explain(compile_enabled(lambda x: x.sum(0), x))
    assert row.implementation == "xla" and "NCCL adds in the NVSwitch" in row.reason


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
    assert len(native_calls(compiled)) >= LAYERS + enabled and not xla_collectives(compiled)
    assert ("(" in schedule(compiled)) == (ranks_on_a_gpu == 4)
    assert_one_call_at_a_time(compiled)
    assert {row.algorithm for row in jr.explain(compiled)} == {"direct"}


@pytest.mark.parametrize(("transport", "leaves_graphs"), [("peer", False), ("host", True)])
def test_only_a_long_call_gets_a_prologue_on_its_stream(
    mesh, monkeypatch, transport, leaves_graphs
):
    absent_gpus.pretend(monkeypatch, transport)
    _, gradient, args = model(mesh, ROWS, COLUMNS, ROWS)
    with jr.enable(implementation="native", fuse=False):
        compiled = gradient.lower(*args).compile(APART)
    bodies = compiled.as_text().split("ENTRY")[0]
    assert "(w" in schedule(compiled)
    assert bodies.count('"jaxreduce_prologue"') == schedule(compiled).count("(") * leaves_graphs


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


def compile_on_rows(function, mesh):
    mapped = jax.shard_map(function, mesh=mesh, in_specs=ROWS, out_specs=ROWS, check_vma=False)
    return jax.jit(mapped).lower(array(mesh, ROWS, 4 * WIDTH, WIDTH)).compile()


@pytest.mark.filterwarnings("ignore:jax.lax.p(send|recv) is deprecated")
def test_a_send_stays_before_its_receive(mesh, monkeypatch):
    def program(x):
        total, pairs = jr.psum(x, "i"), [(0, 1)]
        lax.psend(total, "i", pairs)
        like = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return total, lax.precv(lax.create_token(), out_shape=like, axis_name="i", perm=pairs)

    def steps():
        text = compile_on_rows(lambda x: program(x), mesh).as_text()
        return re.findall(r'(?:send|recv)(?:-done)?(?=\()|"jaxreduce_all_reduce"', text)

    ours = steps()
    assert ours.index('"jaxreduce_all_reduce"') < ours.index("send") < ours.index("recv-done")
    monkeypatch.setattr(overlapping, "overlap_api_calls", lambda _: None)
    assert ours == steps()


def placed(function, place):
    return compute_on(function, compute_type=place, out_memory_spaces=jax.memory.Space.Device)


def calls_on_other_streams(compiled):
    """Checks that no call begins while another runs, or before a prologue. Counts the former."""
    module = Module(compiler_compat.serialized_hlo(compiled.runtime_executable()))

    def calls(computation, x):
        callees = [] if x.opcode == "async-done" else module.callees(x)
        inner = sum(calls(callee, y) for callee in callees for y in callee.instructions)
        if not (x.custom_call_target.startswith(PREFIX) and x.custom_call_target != PROLOGUE):
            return inner
        prologue = computation.operands(x)[-1]
        assert prologue.custom_call_target == PROLOGUE or prologue.opcode == "parameter"
        return 1

    for computation in module.reachable():
        running = None
        for x in computation.instructions:
            if x.opcode == "async-done" and x.operand_ids[0] == running:
                running = None
            elif calls(computation, x):
                assert running is None
                running = x.id if x.opcode == "async-start" else None
    starts = [x for x in module.entry.instructions if x.opcode == "async-start"]
    chosen = [x for x in starts if x.frontend_attributes.map["_xla_stream_annotation"].isdigit()]
    return sum(calls(module.entry, x) for x in chosen)


def test_calls_on_the_users_streams_take_turns(mesh):
    def others(x):
        parts = jr.all_gather(x, "i"), jr.all_to_all(x, "i", 0, 1, tiled=True)
        return *parts, jr.barrier(x, "i"), *jr.psum_rms_norm(x, x, x[0], "i")

    def program(x):
        first = placed(lambda x: jr.psum(x, "i"), "gpu_stream:1")(x)
        third = placed(lambda x: jr.pmax(x, "i"), "gpu_stream:collective")(x)
        return first, placed(others, "gpu_stream:2")(x), third, jr.psum(2 * x, "i")

    compiled = compile_on_rows(program, mesh)
    assert len(native_calls(compiled)) == 7 and calls_on_other_streams(compiled) == 5


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA compiles no loop on such a stream")
def test_so_they_do_in_nested_loops(mesh):
    def turn(_, x):
        return jax.jit(lambda x: jr.psum(x, "i"))(x) + jax.jit(lambda x: jr.pmax(x, "i"))(x)

    def loops(x):
        return lax.fori_loop(0, 3, lambda _, x: lax.fori_loop(0, 2, turn, x), x)

    assert calls_on_other_streams(compile_on_rows(placed(loops, "gpu_stream:1"), mesh)) == 2


@pytest.mark.parametrize(("place", "has_pass"), [("device_host", True), ("gpu_stream:1", False)])
def test_a_call_that_no_kernel_can_safely_take_there_is_xlas(mesh, place, has_pass):
    function = placed(lambda x: jr.psum(x, "i", deterministic=True), place)
    jax.config.update("jax_share_binary_between_hosts", not has_pass)
    try:
        assert not native_calls(compile_on_rows(function, mesh))
    finally:
        jax.config.update("jax_share_binary_between_hosts", False)


def experts(mesh, multiply):
    """The gradients of a tensor-parallel MLP of 16 experts, and their arguments."""

    @jax.shard_map(
        mesh=mesh, in_specs=(WHOLE, P(None, None, "i"), P(None, "i"), WHOLE), out_specs=WHOLE
    )
    def layer(x, up, down, sizes):
        return lax.psum(multiply(jnp.tanh(multiply(x, up, sizes)), down, sizes), "i")

    up, down = (array(mesh, spec, 16, WIDTH, WIDTH) for spec in (P(None, None, "i"), P(None, "i")))
    sizes = jax.ShapeDtypeStruct((16,), np.int32, sharding=NamedSharding(mesh, WHOLE))
    gradient = jax.grad(lambda *args: jnp.sum(layer(*args) ** 2), (0, 1, 2))
    return gradient, array(mesh, WHOLE, 4096, WIDTH), up, down, sizes


def test_no_dense_form_of_a_ragged_matmul_is_left(mesh):
    compiled = compile_enabled(*experts(mesh, lax.ragged_dot))
    assert sorted(native_calls(compiled)) == ["all_reduce"] * 2 + ["ragged_dot"] * 6
    assert not re.search(r" dot\(|cublas", compiled.as_text())
    assert jr.explain(compiled).summary().endswith("jaxreduce runs 6 of 6 ragged matmul(s)")


def test_fp8_quantizes_only_for_the_forward_pass(mesh):
    gradient, *args = experts(mesh, functools.partial(jr.ragged_dot, fp8=True))
    calls = collections.Counter(native_calls(jax.jit(gradient).lower(*args).compile()))
    assert calls == {"ragged_dot": 6, "quantize_fp8": 2, "quantize_weights": 2, "all_reduce": 1}
