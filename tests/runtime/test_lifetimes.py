"""Programs that come from a cache or a file, and what is left when programs go."""

import pytest
from harness import ON_CUDA, ON_GPU, make_mesh, needs_cuda, run_python

pytestmark = [pytest.mark.kernels, pytest.mark.slow]
PROGRAM = """
        mesh, xs = Mesh(make_mesh(i=4).devices[[2, 0, 3, 1]], ("i",)), normal((4, 3, 256))

        def body(x):
            normed, _ = jr.psum_rms_norm(x, x, x[0], "i", **NATIVE)
            return jr.psum(x, "i", **NATIVE), jr.quantize_fp8(normed, axis=-1, **NATIVE)[0]

        def assert_right(results):
            normed = np.stack([oracle.rms_norm(oracle.psum(xs), x, x[0])[0] for x in xs])
            assert_same_bits(np.asarray(results[0]), oracle.psum(xs))
            assert_same_bits(np.asarray(results[1]), oracle.quantize_fp8(normed, axis=-1)[0])

        program, x = jax.jit(on_ranks(body, mesh)), shard_rows(xs, mesh)
"""


def test_a_second_process_hits_the_compilation_cache(tmp_path):
    make_mesh(i=4)
    code = f"""{PROGRAM}
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        assert_right(program(x))
    """
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    assert "cache_misses" in run_python(code, **cache).stdout
    events = run_python(code, **cache).stdout
    assert "cache_hits" in events
    assert "cache_misses" not in events


def test_a_program_that_was_never_lowered_here(tmp_path):
    make_mesh(i=4)
    code = f"""{PROGRAM}
        import pickle
        from jax.experimental.serialize_executable import deserialize_and_load, serialize

        path = Path("{tmp_path}/program")
        if path.exists():
            devices = list(mesh.devices.flat)
            stored = pickle.loads(path.read_bytes())
            assert_right(deserialize_and_load(*stored, execution_devices=devices)(x))
            print("loaded")
        else:
            conftest.executables.FOLDER = None  # a kept one cannot be serialized again
            path.write_bytes(pickle.dumps(serialize(program.lower(x).compile())))
    """
    run_python(code)
    assert "loaded" in run_python(code).stdout


@pytest.mark.parametrize("programs", [70, pytest.param(1000, marks=pytest.mark.large)])
def test_memory_grows_only_with_the_groups(programs):
    make_mesh(i=4)
    code = f"""
        import gc, itertools
        from jaxreduce._src.runtime import backends

        backend = backends.load("{"cuda" if ON_CUDA else "cpu"}")
        orders = [order for size in (2, 3, 4) for order in itertools.permutations(range(4), size)]
        for count in range({programs}):
            mesh = Mesh(np.array(jax.devices())[list(orders[count % 50])], ("i",))
            xs = normal((mesh.size, 1 + count))
            assert_same_bits(run(lambda x: jr.psum(x, "i"), xs, mesh=mesh), oracle.psum(xs))
            if count == 49:
                descriptors = len(os.listdir("/proc/self/fd"))
        assert len(os.listdir("/proc/self/fd")) == descriptors
        assert jr.release() == ON_CUDA * sum(map(len, orders[:50])) << 16
        jax.clear_caches()
        gc.collect()
        assert backend.live_call_sites() == 0
    """
    run_python(code, JAXREDUCE_WORKSPACE_BYTES=str(1 << 16))


def test_programs_stay_usable_after_release():
    make_mesh(i=4)
    code = f"""{PROGRAM}
        held = program.lower(x).compile()
        assert jr.release() == 0
        assert_right(held(x))
        del held
        assert jr.release() == ON_CUDA * 4 << 20
        assert_right(program(x))
    """
    run_python(code, JAXREDUCE_WORKSPACE_BYTES=str(1 << 20))


@needs_cuda
def test_release_waits_for_the_ranks_of_a_run_that_has_raised():
    code = """
        import contextlib, threading

        def dispatch(x, experts):
            return jr.moe_dispatch(x, experts, "i", num_experts=2, **NATIVE)[0]

        mesh, experts = make_mesh(i=2), np.zeros((2, 4, 1), np.int32)
        wrong = shard_rows((normal((2, 4, 8)), experts + 2), mesh)
        held = [jax.jit(on_ranks(dispatch, mesh)).lower(*wrong).compile()]
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            held[0](*wrong).block_until_ready()
        with pytest.raises(RuntimeError, match="num_experts"):
            jr.check()
        threading.Timer(1, held.clear).start()  # like a rank that ends late
        assert jr.release() > 0
        run(dispatch, normal((2, 4, 8)), experts)
        jr.check()
    """
    run_python(code)


@needs_cuda
@pytest.mark.skipif(ON_GPU, reason="would have to fill a GPU")
def test_a_workspace_that_cannot_be_allocated():
    code = """
        with pytest.raises(RuntimeError, match="8388608 bytes.*JAXREDUCE_WORKSPACE_BYTES"):
            run(lambda x: jr.psum(x, "i"), normal((2, 8)))
    """
    run_python(code, JAXREDUCE_WORKSPACE_BYTES=str(8 << 20), EMULATOR_GPU_BYTES=str(4 << 20))


def test_the_cache_tells_partly_manual_programs_apart(tmp_path):
    make_mesh(i=4)
    code = """
        xs = normal((2, 64))
        with jax.set_mesh(make_mesh(i=2, j=2)):
            for function, right in [(jr.psum, oracle.psum), (jr.pmean, oracle.pmean)]:
                reduce = jax.shard_map(
                    lambda x: function(x, "i"), in_specs=P("i"), out_specs=P("i"), axis_names={"i"}
                )
                result = jax.jit(reduce)(jax.device_put(xs, P("i", "j")))
                assert_same_bits(np.asarray(result), right(xs))
    """
    run_python(
        code,
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
        JAX_REMOVE_CUSTOM_PARTITIONING_PTR_FROM_CACHE_KEY="1",
    )
