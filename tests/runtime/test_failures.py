"""A rank that is absent or in another call: every operation names it, and gives no wrong number."""

import pytest
from harness import finish, make_mesh, needs_gpu, needs_hopper, run_python, start_python

pytestmark = pytest.mark.slow

# Each takes a matrix of ones to a matrix of ones, on two ranks. On a GPU they use every kernel that
# waits for a peer, but the barrier.
OPERATIONS = """
        import functools, time
        from jax import lax

        def on_first(rows, function):
            return lambda x: jnp.resize(function(x[:rows]), x.shape)

        def mean(rows, **options):
            return on_first(rows, lambda x: jr.pmean(x, "i", **options, **NATIVE))

        def scatter(rows, **options):
            halve = functools.partial(jr.psum_scatter, tiled=True, **options, **NATIVE)
            return on_first(rows, lambda x: halve(x, "i") / 2)

        def norm(x):
            return jr.psum_rms_norm(x, x, x[0], "i", **NATIVE)[0]

        def fp8_norm(x):
            (q, scale), _ = jr.psum_rms_norm(x, x, x[0], "i", fp8=True, **NATIVE)
            return jr.dequantize_fp8(q, scale, x.dtype)

        def gather(x):
            return jr.all_gather(x[:128], "i", tiled=True, **NATIVE)

        def gather_matmul(x):
            return jr.all_gather_matmul(x[:128], jnp.ones((WIDTH, WIDTH), x.dtype), "i") / WIDTH

        def matmul_scatter(x):
            half = jr.matmul_psum_scatter(x, jnp.ones((WIDTH, WIDTH), x.dtype), "i") / (2 * WIDTH)
            return jnp.vstack([half, half])

        def permute(x):
            return jr.ppermute(x, "i", [(0, 1), (1, 0)], **NATIVE)

        def ragged(x):
            starts, sizes = jnp.int32([0, 128]), jnp.int32([128, 128])
            tables = starts, sizes, sizes * lax.axis_index("i"), sizes
            return jr.ragged_all_to_all(x, x, *tables, axis_name="i", **NATIVE)

        WIDTH = 2048 if ON_GPU else 32
        operations = [
            *(mean(rows, algorithm=name) for rows in (1, 256) for name in ALGORITHMS),
            mean(256, compression="q8"),
            *(scatter(2), scatter(256), scatter(256, compression="q4"), gather),
            *(on_first(1, norm), on_first(1, fp8_norm), norm, gather_matmul, matmul_scatter),
            *(permute, ragged),
        ]
        mesh = make_mesh(i=2)
        xs, threes = (shard_rows(np.full((2, 256, WIDTH), x, jnp.bfloat16), mesh) for x in (1, 3))

        def compiled(program):
            return jax.jit(on_ranks(program, mesh, check_vma=False))

        def assert_fails(step, operation, callers, blamed):
            with pytest.raises((RuntimeError, ValueError), match=blamed):
                results = np.asarray(step(threes, np.array([True, False]))[0], np.float32)[:callers]
                if operation in (gather, gather_matmul):  # rank 0's own rows need no peer
                    results[0, :128][results[0, :128] == 3] = np.nan
                assert np.isnan(results).all(), operations.index(operation)
                jr.check()
            with pytest.raises(RuntimeError, match=blamed):
                jr.check()
"""


@pytest.mark.parametrize("warm", [False, True], ids=["first_run", "replay"])
def test_a_peer_that_never_calls_is_named(warm):
    make_mesh(i=2)
    code = f"""{OPERATIONS}
        def program(operation, x, calls):
            def chain(x):  # long enough for XLA to make a CUDA graph of it
                return functools.reduce(lambda x, _: operation(x), range(6), x)

            return [lax.cond(calls, chain, lambda x: x, jr.pmean(x, "i"))]

        blamed = r"rank 1 \\(device 1\\) did not arrive within JAXREDUCE_TIMEOUT"
        if ON_GPU and not {warm}:  # rank 1 then waits at the barrier after the branch
            blamed += "|was in a different call"
        everyone = np.array([True, True])
        for operation in operations:
            step = compiled(functools.partial(program, operation))
            for _ in range({3 * warm}):
                assert (np.asarray(step(xs, everyone)[0]) == 1).all()
            jr.check()
            assert_fails(step, operation, 1, blamed)
            with pytest.raises((RuntimeError, ValueError), match=blamed):
                jax.block_until_ready(step(xs, everyone))
            jr.release()

        assert (np.asarray(step(xs, everyone)[0]) == 1).all()
        jr.check()
    """
    run_python(code, JAXREDUCE_TIMEOUT="1")


@pytest.mark.parametrize("name", ["sums", "scatter", pytest.param("fused", marks=needs_hopper)])
def test_a_collective_that_enable_took_fails_in_the_same_way(name):
    make_mesh(i=2)
    code = f"""{OPERATIONS}
        def sums(x):
            return sum(lax.psum([x / 4, x[:1, :1] / 4], "i"))

        def scatter(x):
            return jnp.resize(lax.psum_scatter(x[:2, :3] / 2, "i"), x.shape)

        def fused(x):
            return lax.psum(x @ jnp.full((WIDTH, WIDTH), 0.5 / WIDTH, x.dtype), "i")

        def late_unless(on_time, x):  # a branch would leave the collective to XLA
            def wait(on_time, x):
                time.sleep(0 if on_time else 2)
                return x

            return jax.pure_callback(wait, jax.ShapeDtypeStruct(x.shape, x.dtype), on_time, x)

        jr.enable(implementation="native")
        operations = [operation := {name}]
        step = compiled(lambda x, on_time: [operation(late_unless(on_time, x))])
        program = step.lower(xs, np.array([True, True])).compile()
        assert not xla_collectives(program)
        assert ("matmul_all_reduce" in native_calls(program)) == (operation is fused)
        for _ in range(3):
            assert (np.asarray(step(xs, np.array([True, True]))[0]) == 1).all()
        assert_fails(step, operation, 1, r"rank 1 \\(device 1\\) did not arrive")
    """
    run_python(code, JAXREDUCE_TIMEOUT="1")


def test_a_peer_in_a_different_call_is_named():
    make_mesh(i=2)
    code = f"""{OPERATIONS}
        for operation in operations:
            step = compiled(lambda x, first: [lax.cond(first, operation, mean(2), x)])
            for first in (True, True, False, False):  # a cold call would fail before its kernel
                jax.block_until_ready(step(xs, np.array([first, first])))
            assert_fails(step, operation, 2, "rank [01] .* different call")
            jr.release()
    """
    run_python(code, JAXREDUCE_TIMEOUT="1")


@needs_gpu
@pytest.mark.parametrize("call", ['jr.barrier(x, "i")', 'jr.all_gather(x, "i").sum(0)'])
def test_where_no_nan_fits_the_program_ends(call):
    make_mesh(i=2)
    code = f"""
        def chain(x):
            for _ in range(6):
                x = {call} // 2
            return x

        def program(x, calls):
            return jax.lax.cond(calls, chain, lambda x: x, jr.barrier(x, "i"))

        step = jax.jit(on_ranks(program, make_mesh(i=2), check_vma=False))
        for calls in [[True, True]] * 3 + [[True, False]]:
            np.asarray(step(np.ones((2, 64), np.int32), np.array(calls)))
            print("finished", flush=True)
    """
    result = finish(start_python(code, JAXREDUCE_TIMEOUT="2"))
    assert result.returncode != 0
    assert result.stdout.count("finished") == 3
    assert "rank 1 (device 1) did not arrive" in result.stderr
