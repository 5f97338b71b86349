"""A program computes the same with its small sums fused.

SEEDS=first,last tries other generated programs. It also runs all the named cases, as a GPU does.
"""

import os

import fusable
import jax.numpy as jnp
import numpy as np
import pytest
import small_sum_programs
import small_sums_at_random
from fusable import compile_fused, run
from harness import ON_GPU, assert_same_bits, needs_gpu
from small_sum_cases import CASES, LAYER, layer
from small_sum_programs import assert_right, step

import jaxreduce as jr

pytestmark = [fusable.can_fuse, pytest.mark.usefixtures("default_modes")]

FIRST, FINAL = map(int, os.environ.get("SEEDS", "0,7").split(","))
IS_THOROUGH = ON_GPU or "SEEDS" in os.environ


def compile_layer(program, **options):
    outcome = compile_fused(program, **options)
    assert small_sum_programs.fused(outcome.compiled) == [*LAYER], outcome.reasons
    return outcome.compiled


@pytest.mark.parametrize("name", [name for name, x in CASES.items() if x.is_quick or IS_THOROUGH])
def test_a_named_case(name):
    case = CASES[name]
    outcome = compile_fused(program := case.program())
    assert_right(program, outcome.compiled, keeps_roundings=case.keeps_roundings)
    assert small_sum_programs.fused(outcome.compiled) == [*case.fused], outcome.reasons
    assert case.reason in outcome.reasons


@pytest.mark.parametrize("first", range(FIRST, FINAL + 1, 8))
def test_random_programs(first):
    fused = []
    for seed in range(first, first + 8):
        outcome = compile_fused(program := small_sums_at_random.program(seed))
        fused += (own := small_sum_programs.fused(outcome.compiled))
        print(seed, own, outcome.reasons)
        assert_right(program, outcome.compiled)
    assert fused or "SEEDS" in os.environ


@pytest.mark.parametrize(
    ("ranks", "algorithm"),
    [(3, "two_shot"), (8, "one_shot"), *[(2, "two_shot"), (8, "two_shot")] * IS_THOROUGH],
)
def test_other_groups_and_algorithms(ranks, algorithm):
    program = step(layer(), {"i": ranks})
    compiled = compile_layer(program, algorithm=algorithm)
    assert {row.algorithm for row in jr.explain(compiled)} == {algorithm}
    assert_right(program, compiled)


def test_through_host_memory(on_host):
    program = step(layer())
    assert_right(program, compile_layer(program))


@pytest.mark.parametrize("name", ["a layer for 8", "FP8", "every operation"])
def test_nan_and_infinity_go_where_they_would(name):
    def spoil(values):
        values[0][[0, 1, -1], [3, 9, 0]] = np.inf, np.nan, -np.inf
        return values

    compiled = compile_fused(program := CASES[name].program()).compiled
    assert small_sum_programs.fused(compiled) == [*CASES[name].fused]
    assert_right(program, compiled, edit=spoil)


def test_deterministic_leaves_the_arithmetic_to_xla():
    outcome = compile_fused(program := step(layer()), deterministic=True)
    assert not small_sum_programs.fused(outcome.compiled)
    assert "deterministic=True" in outcome.reasons
    assert_right(program, outcome.compiled)


@needs_gpu
def test_fusing_can_be_turned_off():
    """The emulator's programs go through the early stage in any case."""
    assert not small_sum_programs.fused(compile_fused(step(layer()), fuse=False).compiled)


@pytest.mark.parametrize("width", [264, pytest.param(2048, marks=needs_gpu)])
def test_a_token_has_the_same_bits_in_any_batch(width):
    """It is each rank's last. The weights are no powers of two, and the matmuls after are split."""
    found, rng = [], np.random.default_rng(0)
    for tokens in (1, 9, *(3, 8, 33, 64) * IS_THOROUGH):
        program = step(layer(tokens, width=width), {"i": 4})
        compiled = compile_layer(program)
        if not found:
            alone = [(x * rng.uniform(1, 2, x.shape)).astype(x.dtype) for x in program.values()]
        for seed in (1, 1, 2):
            values = [*program.values(seed)[:2], *alone[2:]]
            for batch, own in zip(values[:2], alone, strict=False):
                batch[tokens - 1 :: tokens] = own
            if seed == 2 and tokens > 1:
                values[1][0] = jnp.nan
            found.append(np.concatenate([x[:, -1] for x in run(compiled, values)], axis=1))
    assert np.isfinite(found[0]).all()
    assert_same_bits(np.stack(found), found[0])


def test_layers_that_are_not_aligned_are_not_prefetched():
    (row,) = jr.explain(compile_fused(CASES["near miss: odd layers"].program()).compiled)
    assert row.fused == ("norm",)
