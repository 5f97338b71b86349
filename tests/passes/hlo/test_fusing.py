"""A program computes the same with its collectives fused. SEEDS=first,last tries other programs."""

import dataclasses
import os

import fusable
import fusable_at_random
import jax
import numpy as np
import pytest
from fusable import GATHER, SCATTER, SUM, Input, Program, assert_right, compile_fused, run
from fusable_cases import (
    CASES,
    COLUMNS,
    LAST,
    MIDDLE,
    ROWS,
    WHOLE,
    down,
    gather,
    scatter,
    total,
    up,
)
from harness import ON_GPU, assert_same_bits, needs_gpu, normal

import jaxreduce as jr

pytestmark = fusable.can_fuse

FIRST, FINAL = map(int, os.environ.get("SEEDS", "0,15").split(","))
OPERATIONS = {
    "gather rows": GATHER,
    "gather a sequence": GATHER,
    "gather the depth": GATHER,
    "scatter rows": SCATTER,
    "scatter a sequence": SCATTER,
    "scatter columns": SCATTER,
    "scatter a gradient": SCATTER,
    "sum": SUM,
}


def sized(name, ranks, m, k, n):
    """A pattern whose matmul has these sizes on each rank. `m` counts the rows of all ranks."""
    columns, rows = ((k, ranks * n), COLUMNS), ((ranks * k, n), ROWS)
    function, inputs, outputs = {
        "gather rows": (up, [((m, k), ROWS), columns], COLUMNS),
        "gather a sequence": (lambda x, w: gather(x, 1) @ w, [((2, m, k), MIDDLE), columns], LAST),
        "gather the depth": (
            lambda x, w: gather(x, 1) @ w,
            [((m - 48, k), COLUMNS), columns],
            COLUMNS,
        ),
        "scatter rows": (down, [((m, ranks * k), COLUMNS), rows], ROWS),
        "scatter a sequence": (
            lambda x, w: scatter(x @ w, 1),
            [((2, m, ranks * k), LAST), rows],
            MIDDLE,
        ),
        "scatter columns": (
            lambda x, w: scatter(x @ w, 1),
            [((m - 48, ranks * k), COLUMNS), rows],
            COLUMNS,
        ),
        "scatter a gradient": (lambda x, w: scatter(x.T @ w), [((ranks * k, m), ROWS), rows], ROWS),
        "sum": (total, [((m - 48, ranks * k), COLUMNS), rows], WHOLE),
    }[name]
    density = min(1 / 4, 16 / (ranks * k) ** 0.5)
    return Program(
        function, [Input(*x) for x in inputs], outputs, axes={"i": ranks}, density=density
    )


def compile_pattern(name, program, **options):
    outcome = compile_fused(program, **options)
    assert outcome.fused == [OPERATIONS[name]], outcome.reasons
    return outcome.compiled


@pytest.mark.parametrize("name", CASES)
def test_a_named_case(name):
    program, fused, allows_more, reason, gathers = CASES[name]
    outcome = compile_fused(program)
    assert_right(program, outcome.compiled)
    assert outcome.fused == fused or (allows_more and {*fused} <= {*outcome.fused}), outcome.reasons
    assert reason in outcome.reasons
    assert gathers in (None, outcome.gathers)


@pytest.mark.parametrize("algorithm", ["BF16_BF16_F32", "F16_F16_F32", "F32_F32_F32"])
def test_a_matmul_that_names_its_algorithm_keeps_its_result(algorithm):
    """By the time of the pass, XLA has spelled the algorithm out in casts."""

    def function(x, w):
        return jax.numpy.dot(gather(x), w, precision=algorithm)

    program = dataclasses.replace(CASES["gather rows"].program, function=function)
    outcome = compile_fused(program)
    assert_right(program, outcome.compiled)
    if algorithm != "F32_F32_F32":  # whose exact casts some versions of XLA remove
        assert bool(outcome.fused) == (algorithm == "BF16_BF16_F32")


@pytest.mark.parametrize("first", range(FIRST, FINAL + 1, 8))
def test_random_programs(first):
    fused = []
    for seed in range(first, first + 8):
        program = fusable_at_random.program(seed)
        outcome = compile_fused(program)
        print(seed, outcome.fused, outcome.reasons)
        assert_right(program, outcome.compiled)
        fused += outcome.fused
    assert fused or "SEEDS" in os.environ


@pytest.mark.parametrize(("ranks", "algorithm"), [(2, "direct"), (4, "two_shot"), (8, None)])
@pytest.mark.parametrize(
    "name", ["gather a sequence", "gather the depth", "scatter columns", "sum"]
)
def test_other_groups_and_algorithms(name, ranks, algorithm):
    program = sized(name, ranks, 128 * ranks, 32 * ranks, 32 * ranks)
    assert_right(program, compile_pattern(name, program, algorithm=algorithm))


@pytest.mark.parametrize("name", ["gather the depth", "scatter a sequence", "sum"])
def test_through_host_memory(name, on_host):
    program = sized(name, 4, 512, 128, 128)
    assert_right(program, compile_pattern(name, program))


@pytest.mark.parametrize("name", OPERATIONS)
def test_many_rounds(name):
    is_gather = OPERATIONS[name] == GATHER
    wide, narrow = (2048, 256) if ON_GPU else (1024, 8)
    k, n = (wide, narrow) if is_gather else (narrow // 4 if ON_GPU else narrow, wide)
    program = sized(name, 4, 2048 if ON_GPU else 1024, k, n)
    assert_right(program, compile_pattern(name, program))


def relative_error(actual, exact):
    return np.linalg.norm(actual.astype(np.float64) - exact) / np.linalg.norm(exact)


def exact_results(program, values):
    """float32 is exact enough beside 16 bits."""
    inputs = [x._replace(dtype=np.float32) for x in program.inputs]
    wide = dataclasses.replace(program, inputs=inputs)
    return wide.reference([x.astype(np.float32) for x in values])


@pytest.mark.parametrize("name", ["gather rows", "gather the depth", "scatter columns", "sum"])
def test_compression_applies(name):
    k, n = (4096, 8) if OPERATIONS[name] == GATHER else (8, 4096)
    program = sized(name, 4, 1024 if k > n else 512, k, n)
    compiled = compile_pattern(name, program, compression="q8", where="all")
    values = [normal(x.shape, x.dtype, seed) for seed, x in enumerate(program.inputs)]
    assert 0.004 < relative_error(*run(compiled, values), *exact_results(program, values)) < 0.02


@needs_gpu
@pytest.mark.xla_collectives
@pytest.mark.parametrize("name", ["gather the depth", "scatter a gradient", "sum"])
def test_results_repeat_and_are_as_close_as_those_of_xla(name):
    program = sized(name, 4, 1024, 512, 512)
    compiled = compile_pattern(name, program)
    values = [normal(x.shape, x.dtype, seed) for seed, x in enumerate(program.inputs)]
    (first,), (exact,) = run(compiled, values), exact_results(program, values)
    for _ in range(4):
        assert_same_bits(*run(compiled, values), first)
    with jr.disable():
        plain = program.lower(jax.devices()).compile({"xla_gpu_autotune_level": 0})
    assert relative_error(first, exact) <= 1.1 * relative_error(*run(plain, values), exact)
