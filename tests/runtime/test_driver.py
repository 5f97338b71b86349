"""Drivers and GPUs that block, hang, or cannot run the kernels.

tests/emulator/launch_guard.cc has the deadlocks that need XLA's GPU runtime to be played.
"""

import gc
import pickle

import jax
import numpy as np
import oracle
import pytest
from cluster import run_processes
from enabling import compile_enabled
from harness import (
    ON_GPU,
    assert_same_bits,
    compile_checked,
    integers,
    make_mesh,
    native_calls,
    needs_cuda,
    needs_gpu,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    run_python,
    shard_rows,
    xla_collectives,
)
from jax.experimental import serialize_executable

import jaxreduce as jr
from jaxreduce._src.runtime import backends, unloading

pytestmark = needs_cuda
emulated = pytest.mark.skipif(ON_GPU, reason="needs a machine that the test can change")

DRIVER = """
        import ctypes, time
        driver = ctypes.CDLL("libcuda.so.1")
"""

FALLS_BACK = """
        def assert_falls_back(function, xs, expected, reason):
            mesh = make_mesh(i=len(xs))
            (row,) = jr.explain(on_ranks(function, mesh), xs)
            assert row.implementation == "xla" and re.search(reason, row.reason), row
            with pytest.raises(ValueError, match=reason):
                run(lambda x: function(x, **NATIVE), xs)
            compiled = jax.jit(on_ranks(function, mesh)).lower(xs).compile()
            assert native_calls(compiled) == []
            assert_same_bits(np.asarray(compiled(xs)), expected)

        def assert_psum_falls_back(reason):
            xs = integers((2, 8), np.float32)
            with pytest.warns(RuntimeWarning, match=reason):
                assert_falls_back(lambda x, **o: jr.psum(x, "i", **o), xs, xs.sum(0), reason)
"""


@emulated
def test_a_library_that_loads_between_sums():
    code = f"""{DRIVER}
        def load(x, slow):
            time.sleep(0.2 * bool(slow))
            driver.EmulatorLoadModule()
            return x

        def program(x):
            for axis, slow in [("j", 1), ("j", 2), ("i", 3)]:
                is_slow = jax.lax.axis_index(("i", "j")) == slow
                x = jax.pure_callback(load, x, jr.psum(x, axis), is_slow)
            return jr.psum(x, "i")

        xs = integers((4, 8), np.float32)
        assert_same_bits(run(program, xs, mesh=make_mesh(i=2, j=2), check_vma=False), 4 * xs.sum(0))
        jr.check()
    """
    run_python(code, EMULATOR_DRIVER_LOCK="1", JAXREDUCE_TIMEOUT="10")


@emulated
def test_a_run_loads_and_allocates_nothing():
    code = f"""{DRIVER}
        def assert_prepared(function, *args):
            compiled = compile_checked(function, *args)
            before = driver.EmulatorBlockingCalls()
            jax.block_until_ready(compiled(*args))
            assert 0 < before == driver.EmulatorBlockingCalls()

        def collectives(x):
            normed, _ = jr.psum_rms_norm(x, x, x[0], "i", **NATIVE)
            x = jr.psum_scatter(jr.all_gather(jr.barrier(normed, "i"), "i"), "i")
            return jr.psum(x, "i", compression="q8")

        # The calls without groups come first, so that no other has loaded their kernels.
        a, signals = jax.device_put((integers((8, 8)), np.ones(2, np.uint32)), jax.devices()[3])
        assert_prepared(jr.async_input_matmul, a, a, signals)
        assert_prepared(jr.quantize_fp8, jax.device_put(a, jax.devices()[2]))
        mesh = make_mesh(i=2)
        assert_prepared(on_ranks(collectives, mesh), shard_rows(integers((2, 4, 64)), mesh))
    """
    run_python(code)


def test_a_warm_run_meets_once_in_each_group():
    mesh, xs = make_mesh(i=2, j=2), normal((4, 8))
    module, x = backends.load_gpu("cuda"), shard_rows(xs, mesh)
    compiled = compile_checked(on_ranks(lambda x: jr.psum(jr.psum(x, "j"), "i"), mesh), x)
    counts = []
    for _ in range(4):
        before = module.host_barriers()
        result = np.asarray(compiled(x))
        counts.append((module.host_barriers() - before) / mesh.size)
    assert_same_bits(result, oracle.psum(np.stack([oracle.psum(xs[:2]), oracle.psum(xs[2:])])))
    assert counts[2:] == [2, 2]
    assert ON_GPU or counts[:2] == [6, 6]  # a call in a graph does not meet


# Each of these needs a process in which no library has been loaded yet.
SUMS_IN_A_GRAPH = """
        from jax import lax

        mesh, xs = make_mesh(i=4), integers((4, 32, 32), np.float32)

        def sums(x):
            for _ in range(4):
                x = jr.psum(x, "i") % 5
            return x

        def sums_of(xs):
            for _ in range(4):
                xs = np.broadcast_to(xs.sum(0) % 5, xs.shape)
            return xs

        def through_libraries(x):  # the identity on small integers
            x = jnp.fft.ifft(jnp.fft.fft(x.astype(jnp.complex64))).real
            return jnp.round(jnp.linalg.solve(jnp.diag(2 + 0 * x[0]), 2 * x))
"""
WITHOUT_THE_PASS = """
        from jaxreduce._src.passes.hlo import compiling
        compiling.why_no_hook = lambda _: "this is jax 0.10"
"""


@needs_gpu
@pytest.mark.parametrize("jax_is", ["", WITHOUT_THE_PASS], ids=["with_pass", "without"])
@pytest.mark.parametrize("is_in_branch", [False, True], ids=["between_graphs", "in_a_late_branch"])
def test_a_librarys_first_call_stalls_no_rank(is_in_branch, jax_is):
    code = f"""{SUMS_IN_A_GRAPH}{jax_is}
        def program(x, is_taken):
            def turn(_, y):
                return sums(lax.cond(is_taken, through_libraries, lambda z: z, y))

            if {is_in_branch}:
                return lax.fori_loop(0, 2, turn, x)
            return sums(through_libraries(sums(x)))

        step = compile_checked(on_ranks(program, mesh, False), xs, np.zeros(4, bool))
        for run in range(8):
            result = np.asarray(step(xs, np.arange(4) == run - 4))
            np.testing.assert_array_equal(result, sums_of(sums_of(xs)))
        jr.check()
    """
    run_python(code, JAXREDUCE_TIMEOUT="20")


@needs_gpu
def test_another_thread_compiles_and_starts_programs():
    code = f"""{SUMS_IN_A_GRAPH}
        from concurrent.futures import ThreadPoolExecutor

        def start_programs():
            for n in (16, 32):
                ones = np.ones((n, n), np.float32)
                assert (np.asarray(jax.jit(lambda x: through_libraries(x @ x))(ones)) == n).all()
                total = jax.jit(on_ranks(lambda x: jr.psum(x, "i"), make_mesh(i=n // 8)))
                assert_same_bits(np.asarray(total(xs[: n // 8])) + 0, xs[: n // 8].sum(0))

        loop = lambda x: lax.fori_loop(0, 20, lambda _, y: sums(y * 0 + x), x)
        step, runs = compile_checked(on_ranks(loop, mesh, False), xs), 0
        with ThreadPoolExecutor() as pool:
            other = pool.submit(start_programs)
            while not other.done():
                np.testing.assert_array_equal(step(xs), sums_of(xs))
                runs += 1
            other.result()
        assert runs > 4
        jr.check()
    """
    run_python(code, JAXREDUCE_TIMEOUT="20")


@needs_gpu
def test_a_program_that_is_dropped_while_it_runs_stalls_no_rank():
    code = f"""{SUMS_IN_A_GRAPH}
        loop = lambda x, turns: lax.fori_loop(0, turns, lambda _, y: sums(y * 0 + x), x)
        step = compile_checked(on_ranks(loop, mesh, False), xs, turns := np.full(4, 100))
        large = shard_rows(np.ones((4, 4096, 4096), np.float32), mesh)
        for n in range(8):
            jax.jit(lambda x: jnp.sort(x + n))(large)
            np.testing.assert_array_equal(step(xs, turns), sums_of(xs))
        jr.check()
    """
    run_python(code, JAXREDUCE_TIMEOUT="10")


def test_a_dropped_program_is_unloaded_by_a_later_compilation(monkeypatch):
    def loaded():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    def run_and_drop():
        jax.jit(lambda x: x + 1)(np.float32(0)).block_until_ready()

    run(lambda x: jr.psum(x, "i"), normal((2, 8)))
    jr.release()
    before = loaded()
    for _ in range(3):
        run_and_drop()
        assert loaded() == before + 1

    # A device is busy until someone waits for it, which only the third program is worth.
    monkeypatch.setattr(unloading, "wait_until_idle", lambda seconds: seconds > 0)
    monkeypatch.setattr(unloading, "_FEW", 2)
    for held in (2, 3, 1, 2):
        run_and_drop()
        assert loaded() == before + held
    jr.release()
    assert loaded() == before


@needs_gpu
@needs_xla_collectives
@pytest.mark.parametrize("ranks", [2, 4])
def test_warm_gathers_beside_nccls_sums(ranks):
    def program(x):
        for _ in range(6):
            counts = jax.lax.psum(x.astype(jax.numpy.float8_e4m3fn), "i")  # no kernel sums this
            x = (jax.lax.all_gather(x @ x % 3, "i").sum(0) + counts.astype(x.dtype)) % 3
        return x

    mesh, module = make_mesh(i=ranks), backends.load_gpu("cuda")
    function = jax.jit(on_ranks(program, mesh, check_vma=False))
    x = shard_rows(integers((ranks, 256, 256), np.float32), mesh)
    expected, compiled = np.asarray(function(x)), compile_enabled(function, x)
    assert len(native_calls(compiled)) == len(xla_collectives(compiled)) == 6
    for _ in range(2):
        np.testing.assert_array_equal(compiled(x), expected)
    before, results = module.host_barriers(), [compiled(x) for _ in range(200)]
    assert module.host_barriers() - before == 200 * ranks
    assert (np.stack(results) == expected).all()


@emulated
@pytest.mark.parametrize(
    ("machine", "reason"),
    [
        ({"EMULATOR_DRIVER_VERSION": "12040"}, "need the NVIDIA driver 580 .* for CUDA 12.4"),
        ({"EMULATOR_ARCHITECTURE": "75"}, "GPU 0 is sm_75, and the kernels need sm_80"),
        ({"EMULATOR_ARCHITECTURE": "120"}, "no kernels for it. Build .* CUDAARCHS=120"),
    ],
    ids=["old_driver", "old_gpu", "new_gpu"],
)
def test_a_machine_that_cannot_run_the_kernels(machine, reason):
    code = f"""{FALLS_BACK}
        assert_psum_falls_back({reason!r})

        xs = np.float32([[[448, -3]]])
        quantize = lambda x, **options: jr.quantize_fp8(x, **options)[0]
        assert_falls_back(quantize, xs, xs.astype(jnp.float8_e4m3fn), {reason!r})
        assert re.search({reason!r}, jr.explain(quantize, xs)[0].reason)  # outside a shard_map

        # XLA cannot wait for a signal, so its matmul could read unfinished rows.
        with pytest.raises((RuntimeError, ValueError), match={reason!r}):
            np.asarray(jr.async_input_matmul(integers((8, 8)), integers((8, 8)), np.uint32([1])))
    """
    run_python(code, **machine)


@emulated
def test_a_probe_that_hangs():
    code = f"""{FALLS_BACK}
        assert_psum_falls_back("did not finish on GPU 0.* set NCCL_P2P_DISABLE=1")
        assert jr.release() == 0
    """
    run_python(code, EMULATOR_PEER_ACCESS_HANGS="1", JAXREDUCE_TIMEOUT="4")


@emulated
def test_a_probe_that_hangs_in_one_process_of_two():
    code = """
        from jaxreduce._src import compat

        mesh, xs = make_mesh(i=2), normal((2, 8))
        reduce, x = on_ranks(lambda x: jr.psum(x, "i"), mesh), shard_rows(xs, mesh)
        compat.distributed_store().wait_at_barrier("started", 60_000)
        with pytest.warns(RuntimeWarning, match="in process 1, a test of peer access did not"):
            compiled = compile_checked(reduce, x, native=False)
        assert_own_shards(compiled(x), oracle.psum(xs))
    """
    run_processes(code, [1, 1], [{}, {"EMULATOR_PEER_ACCESS_HANGS": "1", "JAXREDUCE_TIMEOUT": "6"}])


@emulated
def test_forbidden_peer_access_is_never_tried(tmp_path, fresh_executables):
    mesh, stored = make_mesh(i=2), tmp_path / "program"
    compiled = compile_checked(on_ranks(lambda x: jr.psum(x, "i"), mesh), normal((2, 8)))
    stored.write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    code = f"""{DRIVER}{FALLS_BACK}
        import os, pickle
        from jax.experimental.serialize_executable import deserialize_and_load

        reason = "NCCL_P2P_DISABLE=1 forbids peer access from device 0 to 1"
        os.environ["JAXREDUCE_TRANSPORT"] = "peer"
        assert_psum_falls_back(reason)
        assert driver.EmulatorBlockingCalls() == 0
        del os.environ["JAXREDUCE_TRANSPORT"]
        xs = normal((2, 8))
        assert_same_bits(run(lambda x: jr.psum(x, "i", **NATIVE), xs), oracle.psum(xs))
        with pytest.raises(RuntimeError, match=reason):
            stored = pickle.loads(Path({str(stored)!r}).read_bytes())
            deserialize_and_load(*stored, execution_devices=jax.devices()[:2])
    """
    run_python(code, NCCL_P2P_DISABLE="1", EMULATOR_PEER_ACCESS_HANGS="1")
