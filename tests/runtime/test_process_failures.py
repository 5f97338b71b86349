"""A process that is late, dead, interrupted or in another call, among others of its host."""

import re

import pytest
from cluster import run_processes
from harness import ON_GPU, needs_cuda

pytestmark = needs_cuda


def test_a_process_that_goes_alone_names_the_other_and_both_can_go_on():
    code = """
        from jaxreduce._src import compat

        mesh, xs = make_mesh(i=2), normal((2, 8))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        for alone, step in enumerate([lambda: reduce.lower(shard_rows(xs, mesh)), jr.release]):
            if jax.process_index() == alone:
                with pytest.raises(RuntimeError, match=f"process {1 - alone} did not answer"):
                    step()
            compat.distributed_store().wait_at_barrier(f"after {alone}", 60_000)
            assert_own_shards(reduce(shard_rows(xs, mesh)), oracle.psum(xs))
        assert jr.release() > 0
    """
    run_processes(code, [1, 1], JAXREDUCE_TIMEOUT="6")


def test_an_interrupted_process_stops_waiting_and_both_can_go_on():
    code = """
        import signal, threading
        from jaxreduce._src import compat
        from jaxreduce._src.runtime import bootstrap

        def interrupt_and_wait(*arguments, wait=bootstrap.wait_for):
            bootstrap.wait_for = wait
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            return wait(*arguments)

        mesh, xs = make_mesh(i=2), normal((2, 8))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        compat.distributed_store().wait_at_barrier("started", 60_000)
        if jax.process_index() == 1:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            bootstrap.wait_for = interrupt_and_wait
            with pytest.raises(KeyboardInterrupt):
                reduce.lower(shard_rows(xs, mesh))
        compat.distributed_store().wait_at_barrier("interrupted", 60_000)
        assert_own_shards(reduce(shard_rows(xs, mesh)), oracle.psum(xs))
    """
    run_processes(code, [1, 1], JAXREDUCE_TIMEOUT="1000")


def test_an_interruption_just_after_any_step_leaves_the_processes_agreed():
    code = """
        import contextlib, itertools
        from jaxreduce._src.runtime import backends
        from jaxreduce._src.runtime import bootstrap

        def interrupt_after(step, wait=bootstrap.wait_for):
            counts = itertools.count(1)

            def wait_and_interrupt(key, *arguments):
                outcome = wait(key, *arguments)
                if key.endswith("outcome") and next(counts) == step:
                    raise KeyboardInterrupt
                return outcome

            bootstrap.wait_for = wait_and_interrupt

        mesh, xs = make_mesh(i=2), normal((2, 8))
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        for step in range(1, 7):  # four to share the workspaces, and two to free them
            if jax.process_index() == 1:
                interrupt_after(step)
                outcome = pytest.raises(KeyboardInterrupt)
            elif step in (4, 6):
                outcome = contextlib.nullcontext()
            else:
                outcome = pytest.raises(RuntimeError, match="process 1 did not answer")
            with outcome:
                reduce.lower(shard_rows(xs, mesh))
                if step > 4:
                    jr.release()
            del outcome  # its traceback holds the program
            assert_own_shards(reduce(shard_rows(xs, mesh)), oracle.psum(xs))
            assert jr.release() > 0
            assert backends.load("cuda").communicators() == []
    """
    run_processes(code, [1, 1], JAXREDUCE_TIMEOUT="1000")


def test_a_late_process_is_named_by_all_and_release_recovers():
    code = """
        from jaxreduce._src import compat

        mesh = make_mesh(i=2)
        xs = shard_rows(np.ones((2, 256), np.float32), mesh)
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", algorithm="two_shot", **NATIVE), mesh))
        assert_own_shards(reduce(xs), np.float32(2))
        for turn in range(2):
            if jax.process_index() == turn:
                assert np.isnan(reduce(xs).addressable_data(0)).all()
                with pytest.raises(RuntimeError, match="rank 1 .* did not arrive"):
                    jr.check()
            compat.distributed_store().wait_at_barrier(f"turn {turn}", 60_000)
        assert jr.release() > 0
        assert_own_shards(reduce(xs), np.float32(2))
        jr.check()
    """
    # The late one must hear of the failure, and not wait for a deadline of its own.
    run_processes(code, [1, 1], [{"JAXREDUCE_TIMEOUT": seconds} for seconds in ("10", "1000")])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("train", 'jr.pmean(x, "i", **NATIVE)'),
        ("train", 'jr.psum_rms_norm(x, x, x, "i", **NATIVE)[0]'),
        ("train", 'jr.psum(x[:7], "i", **NATIVE)'),
        ("evaluate", 'jr.psum(x, "i", **NATIVE)'),
    ],
)
def test_a_process_in_a_different_call_is_named(name, call):
    code = f"""
        mesh = make_mesh(i=2)
        function = [lambda x: jr.psum(x, "i", **NATIVE), lambda x: {call}][jax.process_index()]
        step = lambda xs: on_ranks(function, mesh)(xs)
        step.__name__ = ["train", "{name}"][jax.process_index()]
        result = jax.jit(step)(shard_rows(normal((2, 8)), mesh))
        assert np.isnan(result.addressable_data(0)).all()
        with pytest.raises(RuntimeError, match=f"rank {{1 - jax.process_index()}} .* different"):
            jr.check()
    """
    # XLA's processes tune a program together, and would wait for each other in the compiler.
    run_processes(code, [1, 1], XLA_FLAGS="--xla_gpu_shard_autotuning=false")


def test_two_calls_of_one_shape_that_change_places_are_an_error():
    code = """
        reduce = jax.jit(lambda x: jr.psum(x, "i", **NATIVE))

        def in_order(x, y):
            first, y = jax.lax.optimization_barrier((reduce(x), y))
            return first, reduce(y)

        def step(x, y):
            swapped = lambda x, y: in_order(y, x)[::-1]
            return jax.lax.cond(jax.lax.axis_index("i") == 0, in_order, swapped, x, y)

        mesh = make_mesh(i=2)
        xs = shard_rows((normal((2, 8)), normal((2, 8), seed=1)), mesh)
        with pytest.raises(RuntimeError, match=f"rank {1 - jax.process_index()} .* different"):
            results = jax.jit(on_ranks(step, mesh))(*xs)
            assert all(np.isnan(y.addressable_data(0)).all() for y in results)
            jr.check()
    """
    run_processes(code, [1, 1])


def test_a_killed_process_is_named():
    code = """
        import signal

        mesh = make_mesh(i=2)
        xs = shard_rows(np.ones((2, 64), np.float32), mesh)
        step = jax.jit(on_ranks(lambda x: jr.psum(x, "i", **NATIVE), mesh))
        for count in range(100):
            if count == 3 and jax.process_index() == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            print("result", np.asarray(step(xs).addressable_data(0))[0, 0], flush=True)
    """
    survivor, _ = run_processes(code, [1, 1], succeed=False, JAXREDUCE_TIMEOUT="8")
    assert survivor.returncode != 0
    results = re.findall("^result (.*)", survivor.stdout, re.MULTILINE)
    assert results == ["2.0", "2.0", "2.0", "nan"], survivor.stderr
    assert re.search(r"rank 1 \(device \d+, of process 1\) did not arrive", survivor.stderr)


@pytest.mark.skipif(ON_GPU, reason="would have to fill a GPU")
def test_a_workspace_that_one_process_cannot_allocate_is_an_error_in_all():
    code = """
        from jaxreduce._src.runtime import backends

        mesh = make_mesh(i=2)
        reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i"), mesh))
        with pytest.raises(RuntimeError, match="process 1.*8388608 .*JAXREDUCE_WORKSPACE_BYTES"):
            reduce.lower(shard_rows(normal((2, 8)), mesh))
        assert backends.load("cuda").communicators() == []
    """
    small = {"EMULATOR_GPU_BYTES": str(4 << 20)}
    run_processes(code, [1, 1], [{}, small], JAXREDUCE_WORKSPACE_BYTES=str(8 << 20))
