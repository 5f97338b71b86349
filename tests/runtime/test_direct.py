"""The direct protocol, in which ranks touch each other's XLA buffers."""

import functools

import jax
import numpy as np
import oracle
import pytest
from harness import (
    IS_SPLIT,
    NATIVE,
    assert_same_bits,
    compile_checked,
    make_mesh,
    needs_cuda,
    needs_gpu,
    normal,
    on_ranks,
    run_python,
    shard_rows,
)

import jaxreduce as jr
from jaxreduce._src.runtime import backends

LARGE = 1 << 18  # too many values for the low-latency protocol


def launches():
    """How many have lent their buffers, and how many could not."""
    return np.array(backends.load_gpu("cuda").direct_launches())


def all_three(x, **options):
    functions = jr.psum, jr.psum_scatter, jr.all_gather
    return [function(x, "i", **options, **NATIVE) for function in functions]


def check_all_three(ranks, length, runs=1, **options):
    """Returns the change in `launches`."""
    mesh, before = make_mesh(i=ranks), launches()
    inputs = [normal((ranks, ranks, length), seed=seed) for seed in range(runs)]
    mapped = on_ranks(functools.partial(all_three, **options), mesh)
    compiled = compile_checked(mapped, shard_rows(inputs[0], mesh))
    for xs in inputs:
        total, part, gathered = jax.device_get(compiled(shard_rows(xs, mesh)))
        assert_same_bits(total, oracle.psum(xs))
        assert_same_bits(part, oracle.psum(xs))
        assert_same_bits(gathered, xs)
    return launches() - before


@needs_cuda
@pytest.mark.parametrize(
    ("ranks", "length", "algorithm", "lends"),
    [
        (3, LARGE, None, True),
        (3, LARGE, "two_shot", False),
        (8, 5, "direct", True),
        (2, 5, None, False),
    ],
)
def test_large_calls_lend_their_buffers_by_default(ranks, length, algorithm, lends):
    lent, refused = check_all_three(ranks, length, algorithm=algorithm)
    assert (bool(lent), refused) == (lends, 0)
    mapped = on_ranks(functools.partial(all_three, algorithm=algorithm), make_mesh(i=ranks))
    rows = jr.explain(mapped, normal((ranks, ranks, length)))
    assert [row.algorithm == "direct" for row in rows] == [lends] * 3


@needs_cuda
def test_donated_operands_that_move_between_runs():
    mesh = make_mesh(i=4)
    mean = on_ranks(lambda x: jr.pmean(x, "i", algorithm="direct", **NATIVE), mesh)
    step = jax.jit(mean, donate_argnums=0)
    compile_checked(mean, shard_rows(normal((4, 1000)), mesh))
    kept = []  # so that each run gets other addresses
    for seed in range(6):
        xs = normal((4, 1000), seed=seed)
        kept.append(step(shard_rows(xs, mesh)))
        assert_same_bits(np.asarray(kept[-1]), oracle.pmean(xs))


@needs_cuda
def test_the_setting_turns_it_off_and_a_request_for_it_warns():
    run_python(
        """
        from runtime.test_direct import LARGE, check_all_three
        assert not check_all_three(2, LARGE).any()
        with pytest.warns(RuntimeWarning, match="'two_shot', because JAXREDUCE_DIRECT is 0"):
            assert not check_all_three(2, 8, algorithm="direct").any()
        """,
        JAXREDUCE_DIRECT="0",
    )


@needs_gpu
@pytest.mark.parametrize(
    ("environment", "lends"),
    [
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "default"}, True),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async"}, True),
        ({"XLA_PYTHON_CLIENT_ALLOCATOR": "platform"}, True),
        ({"TF_FORCE_UNIFIED_MEMORY": "1"}, False),
    ],
    ids=["default", "cuda_async", "platform", "unified"],
)
def test_every_allocator_gives_right_results_in_graphs(environment, lends):
    flag = "--xla_gpu_graph_min_graph_size=1"
    if IS_SPLIT and "platform" in environment.values():  # see docs/internals/development.md
        flag = "--xla_gpu_enable_command_buffer="
    run_python(
        f"""
        from runtime.test_direct import LARGE, check_all_three
        lent, refused = check_all_three(4, LARGE, runs=4)
        assert (bool(lent), bool(refused)) == {lends, not lends}, (lent, refused)
        """,
        XLA_FLAGS=flag,
        **environment,
    )
