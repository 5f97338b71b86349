"""Processes of one host share their workspaces by CUDA IPC, or else all fall back."""

import pytest
from cluster import run_processes
from harness import ON_GPU, needs_cuda

pytestmark = needs_cuda


UNEVEN = pytest.param([2, 1], 3, marks=pytest.mark.skipif(ON_GPU, reason="XLA refuses it on GPUs"))


@pytest.mark.parametrize(
    ("devices", "ranks"),
    [([1, 1], 2), ([1, 1, 1, 1], 4), ([2, 2], 4), ([2, 2], 3), UNEVEN],
    ids=str,
)
def test_the_bits_are_those_of_one_process(devices, ranks):
    code = f"""
        from exchanging import every_exchange

        jax.config.update("jax_enable_x64", True)
        mesh = Mesh(np.roll(jax.devices()[:{ranks}], 1), ("i",))
        xs = normal((mesh.size, mesh.size, 4096), jnp.bfloat16)

        def program(x):
            sums = [jr.psum(x, "i", algorithm=algorithm, **NATIVE) for algorithm in ALGORITHMS]
            return (
                *sums,
                jr.psum_scatter(x, "i", **NATIVE),
                jr.psum(x, "i", compression="q6", **NATIVE),
                jr.barrier(jr.all_gather(x, "i", **NATIVE), "i"),
                jr.psum_rms_norm(x, jnp.zeros_like(x), jnp.ones(4096), "i", **NATIVE)[0],
                jr.pmax(x, "i", **NATIVE),
                jr.psum(x.astype(np.complex128), "i", **NATIVE),
                *every_exchange(x),
            )

        if jax.process_index() == 0:  # sites and runs are now counted differently here
            jr.quantize_fp8(np.ones(3, np.float32), **NATIVE)
        compiled = compile_checked(on_ranks(program, mesh), shard_rows(xs, mesh))
        for _ in range(3):
            xs = np.roll(xs, 1)
            total = oracle.psum(xs)
            normed, _ = oracle.rms_norm(total, 0 * total, np.ones(4096))
            expected = *[total] * 4, oracle.compressed_psum(xs, "q6"), xs, normed
            expected += oracle.extremum(xs, largest=True), oracle.psum(xs.astype(complex))
            expected += xs, xs, xs
            for actual, right in zip(compiled(shard_rows(xs, mesh)), expected, strict=True):
                assert_own_shards(actual, right)
        jr.check()
    """
    run_processes(code, devices)


def test_matmuls_and_graphs_between_xlas_own_collectives():
    code = """
        def program(x, w):
            for _ in range(3):
                x = jr.all_gather_matmul(x, w, "i", **NATIVE)
                x = jr.matmul_psum_scatter(x, w, "i", **NATIVE) / 2
                x = jax.lax.pmean(jr.pmean(x, "i", **NATIVE) + x, "i") / 2 + x
            return x

        mesh = make_mesh(i=2)
        ws = shard_rows(np.stack([np.eye(512, dtype=jnp.float16)[::-1]] * 2), mesh)
        step = jax.jit(on_ranks(program, mesh))
        compiled = step.lower(shard_rows(integers((2, 256, 512), jnp.float16), mesh), ws).compile()
        assert len(native_calls(compiled)) == 9 and len(xla_collectives(compiled)) == 3
        assert ("all_gather_matmul" in native_calls(compiled)) == ON_HOPPER
        for seed in range(5):
            xs = integers((2, 256, 512), jnp.float16, seed) + np.float16(4)
            assert_own_shards(compiled(shard_rows(xs, mesh), ws), xs + 7 * xs.mean(0))
        jr.check()
    """
    run_processes(code, [1, 1])


def test_explain_waits_for_no_other_process():
    code = """
        mesh, xs = make_mesh(i=2), normal((2, 8))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i"), mesh))
        if jax.process_index() == 0:
            (row,) = jr.explain(reduce, shard_rows(xs, mesh))
            assert (row.implementation, row.algorithm) == ("native", "one_shot"), row
        assert_own_shards(reduce(shard_rows(xs, mesh)), oracle.psum(xs))
    """
    run_processes(code, [1, 1], JAXREDUCE_TIMEOUT="20")


def test_a_process_outside_the_mesh_waits_for_nobody():
    code = """
        mesh = make_mesh(i=2)
        x = jax.ShapeDtypeStruct((2, 8), np.float32, sharding=NamedSharding(mesh, P("i")))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        assert "jaxreduce_all_reduce" in reduce.lower(x).as_text()
    """
    run_processes(code, [2, 1], JAXREDUCE_TIMEOUT="20")


@pytest.mark.parametrize(
    "step", ["connect", "export_workspace", "import_workspace", "verify_imports"]
)
def test_if_one_process_cannot_share_none_does(step):
    code = f"""
        from jaxreduce._src.runtime import backends

        def refuse(*_):
            raise RuntimeError("jaxreduce: IPC is not allowed")

        mesh = make_mesh(i=2)
        if jax.process_index() == 1:
            backends.load("cuda").{step} = refuse
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        with pytest.raises(ValueError, match="in process 1, IPC is not allowed"):
            reduce.lower(shard_rows(normal((2, 8)), mesh))
        assert backends.load("cuda").communicators() == []
        xs = normal((2, 8))
        with pytest.warns(RuntimeWarning, match="in process 1, IPC is not allowed"):
            reduce = on_ranks(lambda x: jr.psum(x, "i"), mesh)
            compiled = compile_checked(reduce, shard_rows(xs, mesh), native=False)
        assert_own_shards(compiled(shard_rows(xs, mesh)), oracle.psum(xs))
    """
    run_processes(code, [1, 1])


def test_processes_fall_back_under_concurrent_command_buffers():
    code = """
        mesh, xs = make_mesh(i=2), normal((2, 100))
        reduce = on_ranks(lambda x: jr.pmean(x, "i", deterministic=True), mesh)
        with pytest.warns(RuntimeWarning, match="CONCURRENT"):
            compiled = compile_checked(reduce, shard_rows(xs, mesh), native=False)
        assert_own_shards(compiled(shard_rows(xs, mesh)), oracle.pmean(xs))
    """
    run_processes(code, [1, 1], XLA_FLAGS="--xla_gpu_command_buffer_scheduling_mode=CONCURRENT")
