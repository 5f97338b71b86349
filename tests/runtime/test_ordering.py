"""Calls find their own partners, whatever else runs before, after or beside them."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
import ranges
from harness import (
    ALGORITHMS,
    ON_GPU,
    assert_same_bits,
    compile_checked,
    make_mesh,
    needs_cuda,
    needs_gpu,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    run_python,
    shard_rows,
)
from jax import lax

import jaxreduce as jr


@needs_gpu
def test_replays_sum_this_runs_input():
    algorithms = ALGORITHMS * 2

    def chain(x):  # long enough for XLA to make a CUDA graph of it
        for algorithm in algorithms:
            x = jr.psum(x, "i", algorithm=algorithm) - 3 * x
        return x

    def expected(xs):
        for _ in algorithms:
            xs = xs.sum(0) - 3 * xs
        return xs

    mesh, random = make_mesh(i=4), np.random.default_rng(0)
    compiled = compile_checked(on_ranks(chain, mesh), shard_rows(normal((4, 64)), mesh))
    before = ranges.count("all_reduce")
    for _ in range(1000):
        xs = random.integers(-9, 9, (4, 64)).astype(np.float32)
        assert_same_bits(np.asarray(compiled(shard_rows(xs, mesh))), expected(xs))
    # A graph's replay runs no handler. Without graphs, they would run 1000 times on every rank.
    assert 0 < ranges.count("all_reduce") - before < 1000 * 4 * len(algorithms) / 2


def test_ten_thousand_calls_with_a_random_rank_delayed():
    def step(i, wrong):
        i, rank = i.astype(np.int32), lax.axis_index("i")
        dice = (i * 40503 + 7) % 65521
        spins = jnp.where((dice % 4 == rank) & (dice % 3 == 0), dice % 7, 0)
        late = lax.fori_loop(0, spins, lambda _, v: jnp.sin(v), rank.astype(np.float32))
        values = jnp.arange(520, dtype=np.int32)
        x = jnp.where(late > 9, 0, values * (rank + 1) + i).astype(jnp.float32)
        total = jr.psum(jr.psum(x, "i", algorithm="one_shot") + x, "i", algorithm="two_shot")
        return wrong + (total != 5 * (values * 10 + 4 * i).astype(x.dtype)).sum(dtype=wrong.dtype)

    wrong = run(lambda zero: lax.fori_loop(0, 5000, step, zero), np.zeros(4, np.int32))
    assert wrong.tolist() == [0] * 4


@pytest.mark.kernels
def test_independent_calls_of_one_shape():
    mesh = make_mesh(i=min(8, max(2, jax.device_count())))
    inputs = [normal((mesh.size, 3000), seed=seed) for seed in range(32)]
    shared = jax.jit(lambda x: jr.psum(x * 2, "i"))  # one jaxpr, many call sites
    args = shard_rows(inputs, mesh)
    compiled = compile_checked(on_ranks(lambda xs: [shared(x) for x in xs], mesh), args)
    for _ in range(20):
        for result, xs in zip(compiled(args), inputs, strict=True):
            assert_same_bits(np.asarray(result), oracle.psum(xs * 2))


def test_two_python_threads_on_the_same_devices():
    mesh = make_mesh(i=4)
    inputs = [normal((4, 5000), seed=seed) for seed in range(2)]
    args = [shard_rows(xs, mesh) for xs in inputs]
    compiled = compile_checked(on_ranks(lambda x: jr.psum(x, "i"), mesh), args[0])

    def repeat(thread):
        for _ in range(200):
            assert_same_bits(np.asarray(compiled(args[thread])), oracle.psum(inputs[thread]))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(repeat, range(2)))


@needs_xla_collectives
def test_between_xlas_own_collectives():
    def alternate(x):
        for _ in range(10):
            x = lax.pmean(jr.pmean(x, "i") + x, "i") - x
        return x

    xs = np.arange(8, dtype=np.float32)[:, None] * np.ones(100, np.float32)
    assert_same_bits(run(alternate, xs, native=None), xs)


@needs_gpu
def test_a_program_has_one_prologue():
    chain = on_ranks(lambda x: jr.psum(jr.psum(x, "i") * x, "i"), make_mesh(i=2))
    text = compile_checked(chain, normal((2, 8))).as_text()
    assert text.count('custom_call_target="jaxreduce_prologue"') == 1


@needs_gpu
def test_calls_that_overlap_under_concurrent_command_buffers_are_refused():
    code = """
        def delay(x):
            y = jnp.full((8192, 8192), x[0])
            return x + 0 * (y @ y @ y)[0, 0]

        def program(x):  # rank 0's sums all wait for rank 1, so they are running at the same time
            x = jax.lax.cond(jax.lax.axis_index("i") == 1, delay, lambda x: x, x)
            return [jr.psum(x * factor, "i") for factor in range(2, 10)]

        xs, reduce = normal((2, 4096)), jax.jit(on_ranks(program, make_mesh(i=2)))
        with pytest.raises(RuntimeError, match="two calls at once"):
            for _ in range(10):  # the first runs may be outside a graph
                # A device_get that raises leaves copies running, which can abort JAX's exit.
                for factor, result in enumerate(map(np.asarray, reduce(xs)), 2):
                    assert ((result == oracle.psum(xs * factor)) | np.isnan(result)).all()
                jr.check()
    """
    run_python(code, XLA_FLAGS="--xla_gpu_command_buffer_scheduling_mode=CONCURRENT")


@needs_cuda
@pytest.mark.skipif(ON_GPU, reason="needs GPUs that the test can divide")
def test_a_group_in_which_only_some_ranks_share_a_gpu():
    code = """
        xs = normal((3, 100))
        assert_same_bits(run(lambda x: jr.psum(x, "i"), xs), oracle.psum(xs))
    """
    run_python(code, EMULATOR_DEVICES_PER_GPU="2", JAXREDUCE_TIMEOUT="10")
