"""`enable` in processes that pose as hosts, and in programs for clusters of absent GPUs."""

import re

import absent_gpus
import jax
import jax.numpy as jnp
import pytest
from cluster import on_hosts, run_processes
from enabling import compile_enabled
from harness import finish, native_calls, needs_cuda, needs_gpu, needs_xla_collectives, start_python
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

# FSDP over all ranks, with automatic sharding. Both of its transfers have 1 MiB.
STEP = """
    import executables, pickle
    from enabling import compile_enabled, place
    from jax.experimental.serialize_executable import deserialize_and_load, serialize

    mesh = make_mesh(i=jax.device_count())
    W, X = normal((512, 512)) / 32, normal((2048, 512), seed=1)
    w, x, whole = place(W, mesh, "i"), place(X, mesh, "i"), NamedSharding(mesh, P())

    def loss(w, x):
        gathered = jax.lax.with_sharding_constraint(w, whole)
        return jnp.sum(jnp.matmul(x, gathered, precision="highest") ** 2)

    step = jax.jit(jax.grad(loss), out_shardings=w.sharding)

    def check(compiled):
        expected = 2 * X.T @ (X @ W)
        for shard in compiled(w, x).addressable_shards:
            error = np.linalg.norm(shard.data - expected[shard.index]) / np.linalg.norm(shard.data)
            assert 1e-3 < error < 2e-2, error
"""
STORE = """
    executables.FOLDER = None
    compiled = compile_enabled(step, w, x, compression="q8", where="all")
    assert [(row.algorithm, row.codec) for row in jr.explain(compiled)] == [("two_level", "q8")] * 2
    if jax.process_index() == 0:
        Path(os.environ["FOLDER"], "step").write_bytes(pickle.dumps(serialize(compiled)))
"""
LOAD = """
    check(deserialize_and_load(*pickle.loads(Path(os.environ["FOLDER"], "step").read_bytes())))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "hosts"),
    [
        pytest.param([2, 2], "ab", marks=needs_xla_collectives, id="a_process_a_host"),
        pytest.param([1, 1, 1, 1], "aabb", marks=needs_cuda, id="a_process_a_device"),
    ],
)
def test_a_step_is_compressed_and_loads_in_a_later_job(tmp_path, devices, hosts):
    for code in (f"{STEP}{STORE}    check(compiled)", STEP + LOAD):
        run_processes(code, devices, on_hosts(*hosts), FOLDER=str(tmp_path))


@needs_gpu
def test_one_host_compiles_for_a_cluster_whose_gpus_each_have_a_process(tmp_path):
    """MaxText compiles ahead of time in this way."""
    mock = "jax.config.update('mock_num_gpu_processes', 2)"
    mock += "; jax.config.update('jax_cuda_visible_devices', '0,1')"
    flags = "--xla_gpu_shard_autotuning=false"
    result = finish(start_python(STEP + STORE, mock, FOLDER=str(tmp_path), XLA_FLAGS=flags))
    assert result.returncode == 0, result.stderr
    run_processes(STEP + LOAD, [1] * 4, on_hosts(*"aabb"), FOLDER=str(tmp_path))


@pytest.mark.slow
@needs_xla_collectives
def test_a_late_host_is_waited_for_and_a_dead_one_ends_the_other():
    code = f"""{STEP}
    import signal, time

    compiled = compile_enabled(step, w, x, compression="q8", where="all")
    for count in range(4):
        if jax.process_index() == 1 and count == 1:
            time.sleep(1)
        if jax.process_index() == 1 and count == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        check(compiled)
        print("finished", count, flush=True)
    """
    survivor, _ = run_processes(code, [2, 2], on_hosts("a", "b"), succeed=False)
    assert survivor.returncode != 0
    assert re.findall(r"finished (\d)", survivor.stdout) == ["0", "1"], survivor.stderr
    assert "AssertionError" not in survivor.stderr


@absent_gpus.needs_plugin
@pytest.mark.parametrize(
    ("shape", "weights", "algorithm"),
    [
        ((1, 16), P("fsdp"), "two_level"),
        ((2, 8), P(), "two_level"),
        ((2, 8), P("fsdp"), "one_shot"),
    ],
)
def test_the_steps_keep_the_windows_of_xla(monkeypatch, shape, weights, algorithm):
    devices = absent_gpus.pretend(monkeypatch, count=16, hosts=2).devices
    mesh = Mesh(devices.reshape(shape), ("replica", "fsdp"))
    w, x = (
        jax.ShapeDtypeStruct((rows, 4096), jnp.bfloat16, sharding=NamedSharding(mesh, spec))
        for rows, spec in ((4096, weights), (1 << 17, P(mesh.axis_names)))
    )

    def loss(ws, y):
        for layer in ws:
            y = lax.with_sharding_constraint(jnp.tanh(y @ layer), x.sharding)
        return y.sum()

    lowered = jax.jit(jax.grad(loss), out_shardings=[w.sharding] * 3).lower([w] * 3, x)
    flags = {"xla_gpu_enable_latency_hiding_scheduler": True}
    flags |= {f"xla_gpu_{x}_combine_threshold_bytes": 1 for x in ("all_reduce", "reduce_scatter")}
    theirs = lowered.compile(flags)
    with jr.enable(compression="q8", where="all", fuse=False):
        ours = lowered.compile(flags)

    def hidden(compiled):
        """The calls that have a matmul between their start and their end."""
        entry = compiled.as_text().split("\nENTRY ")[1]
        starts = re.findall(r"(%\S+) = .*-start\(", entry)
        windows = (entry.split(f"{x} = ")[1].split(f"-done({x})")[0] for x in starts)
        return sum(bool(re.search("cublas|gemm", window)) for window in windows)

    assert "has_nan = true" not in "".join(re.findall(r"= u8\[.*", ours.as_text()))  # so they trap
    assert hidden(ours) >= hidden(theirs) > 0
    crossing = [row for row in jr.explain(ours) if row.bytes_between_hosts]
    assert {(row.algorithm, row.codec) for row in crossing} == {(algorithm, "q8")}
    assert {row.bytes_between_hosts for row in crossing} <= {
        4096 * 4096 // 8 * 34 // 32 // n for n in (1, 2)
    }


@absent_gpus.needs_plugin
def test_without_options_or_a_measurement_xla_keeps_its_call(monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch, count=16, hosts=2)
    x = jax.ShapeDtypeStruct((16, 1 << 20), jnp.float32, sharding=NamedSharding(mesh, P("i")))
    compiled = compile_enabled(lambda x: x.sum(0), x)
    assert not native_calls(compiled)
    assert "two levels are not known to be faster" in jr.explain(compiled)[0].reason


@absent_gpus.needs_plugin
def test_native_takes_every_part_of_a_combined_gather(monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch, count=16, hosts=2)
    sharded, whole = NamedSharding(mesh, P("i")), NamedSharding(mesh, P())
    xs = [jax.ShapeDtypeStruct((1 << 20,), x, sharding=sharded) for x in ("f4", "f2", "i4")]
    gather = jax.jit(lambda xs: [x * 2 for x in xs], out_shardings=whole)
    options = {"compression": "q8", "where": lambda transfer: transfer.dtype == "f4"}
    rows = jr.explain(compile_enabled(gather, xs, implementation="native", **options))
    assert [row.algorithm for row in rows] == ["two_level"] * 3
    assert [row.codec for row in rows].count("q8") == 1
