"""How long the workspaces that processes share last, and programs that come from elsewhere."""

from cluster import run_processes
from harness import needs_cuda

pytestmark = needs_cuda


def test_release_frees_what_no_process_uses():
    code = """
        from jaxreduce._src import compat

        store, mesh, xs = compat.distributed_store(), make_mesh(i=2), normal((2, 100))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        held = reduce.lower(shard_rows(xs, mesh)).compile()
        if jax.process_index() == 1:
            del held
        assert jr.release() == 0
        held = None
        counts = []
        for _ in range(3):
            assert_own_shards(reduce(shard_rows(xs, mesh)), oracle.psum(xs))
            assert jr.release() == 1 << 20
            store.wait_at_barrier(f"released {len(counts)}", 60_000)
            keys = store.key_value_dir_get("jaxreduce")
            counts.append((len(os.listdir("/proc/self/fd")), len(keys)))
            store.wait_at_barrier(f"counted {len(counts)}", 60_000)
        assert len(set(counts)) == 1, counts
    """
    run_processes(code, [1, 1], JAXREDUCE_WORKSPACE_BYTES=str(1 << 20))


def test_release_among_processes_that_share_different_groups():
    code = """
        from jaxreduce._src.runtime import backends
        from jaxreduce._src import compat

        def reduce_among(*processes):
            if jax.process_index() in processes:
                mesh = Mesh([jax.devices()[p] for p in processes], ("i",))
                xs = normal((mesh.size, 8))
                reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
                assert_own_shards(reduce(shard_rows(xs, mesh)), oracle.psum(xs))
            compat.distributed_store().wait_at_barrier(f"step {next(steps)}", 60_000)

        steps = iter(range(100))
        reduce_among(0, 1)
        reduce_among(0, 2)
        if jax.process_index() == 0:
            with pytest.raises(RuntimeError, match="process 2 did not answer"):
                jr.release()
        elif jax.process_index() == 1:
            assert jr.release() > 0
        reduce_among()
        reduce_among(0, 2)  # what those two share has outlived the attempt
        jr.release()
        assert backends.load("cuda").communicators() == []

        reduce_among(0, 1)
        if jax.process_index() < 2:  # 2 shares nothing any more, so it isn't needed
            assert jr.release() > 0
        reduce_among(1, 2)
        jax.distributed.shutdown()
        if jax.process_index() > 0:
            with pytest.raises(RuntimeError, match="jax.distributed is not running"):
                jr.release()
    """
    run_processes(code, [1, 1, 1], JAXREDUCE_TIMEOUT="10")


def test_a_process_that_exits_first_still_does_its_part():
    code = """
        def step(x):
            slow = jax.lax.fori_loop(0, 20, lambda _, y: y @ y / len(y), x)
            return jr.pmean(slow, "i", **NATIVE) + 0 * x

        mesh = make_mesh(i=2)
        step = jax.jit(on_ranks(step, mesh))
        x = shard_rows(np.ones((2, 512, 512), np.float32), mesh)
        for _ in range(5):
            x = step(x)
        if jax.process_index() == 0:
            assert_own_shards(x, np.float32(1))
        del x
    """
    run_processes(code, [1, 1], JAXREDUCE_TIMEOUT="20")


def test_a_second_job_hits_the_compilation_cache(tmp_path):
    code = """
        mesh, xs = Mesh(jax.devices()[::-1], ("i",)), normal((2, 100))
        x = shard_rows(xs, mesh)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", compression="q8", **NATIVE), mesh))
        assert_own_shards(reduce(x), oracle.compressed_psum(xs, "q8"))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "cache_hits" not in run_processes(code, [1, 1], **cache)[0].stdout
    assert "cache_hits" in run_processes(code, [1, 1], **cache)[0].stdout


def test_a_program_whose_workspaces_were_never_shared_says_why():
    code = """
        mesh = make_mesh(i=2)
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        lowered = reduce.lower(shard_rows(normal((2, 8)), mesh))
        assert jr.release() > 0
        with pytest.raises(RuntimeError, match="lower it in every process"):
            lowered.compile()
    """
    run_processes(code, [1, 1])
