"""Drivers and GPUs that block, hang, or cannot run the kernels.

tests/emulator/launch_guard.cc has the deadlocks that need XLA's GPU runtime to be played.
"""

import pickle

import numpy as np
import oracle
import pytest
from cluster import run_processes
from harness import (
    ON_GPU,
    assert_same_bits,
    compile_checked,
    make_mesh,
    needs_cuda,
    normal,
    on_ranks,
    run_python,
    shard_rows,
)
from jax.experimental import serialize_executable

import jaxreduce as jr
from jaxreduce._src.runtime import backends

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
    if backends.local_gpus("cuda", [0])[0].devices > 1:
        pytest.skip("ranks that share a GPU never become warm")
    compiled = compile_checked(on_ranks(lambda x: jr.psum(jr.psum(x, "j"), "i"), mesh), x)
    counts = []
    for _ in range(4):
        before = module.host_barriers()
        result = np.asarray(compiled(x))
        counts.append((module.host_barriers() - before) / mesh.size)
    assert_same_bits(result, oracle.psum(np.stack([oracle.psum(xs[:2]), oracle.psum(xs[2:])])))
    assert counts[2:] == [2, 2]
    assert ON_GPU or counts[:2] == [6, 6]  # a call in a graph does not meet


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
def test_forbidden_peer_access_is_never_tried(tmp_path):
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
