"""A program computes the same with the pass and without it. SEEDS=first,last tries others."""

import os

import jax
import numpy as np
import pytest
from cluster import pose
from enabling import compile_enabled
from harness import ON_GPU, assert_same_bits, integers, make_mesh, needs_gpu, needs_xla_collectives
from random_programs import SIDE, Generator

import jaxreduce as jr
from jaxreduce._src.passes.hlo.schedule import long_calls
from jaxreduce._src.planning import selection

pytestmark = needs_xla_collectives

EXPECTED_REASONS = (
    "it is not a sum",
    "the kernels take int32",
    "there is no kernel",
    "a group of one",
)
FIRST, LAST = map(int, os.environ.get("SEEDS", "0,11").split(","))


def generator_of(seed):
    make_mesh(i=2)
    return Generator.on(jax.devices()[: 4 if ON_GPU else 8], seed)


def compare(generator, first, seed, **options):
    """Runs a program that begins with `first`. Returns what `explain` says of it."""
    rest = generator.program(6)
    program = jax.jit(lambda x: rest(first(x) % 7 - 3), out_shardings=generator.sharding())
    x = jax.device_put(integers((SIDE, SIDE), np.float32, seed), generator.sharding())

    compiled = compile_enabled(program, x, **options)
    expected = np.asarray(program(x))
    for _ in range(3):  # a GPU replays graphs from the second run on
        assert_same_bits(np.asarray(compiled(x)), expected)
    return jr.explain(compiled)


@pytest.mark.parametrize(
    "seed",
    [pytest.param(s, marks=[pytest.mark.x64] * (s < 3)) for s in range(FIRST, LAST + 1)],
)
def test_the_results_have_the_same_bits(seed):
    generator = generator_of(seed)
    rows = compare(generator, generator.manual(0), seed)
    assert rows.share > 0
    assert all(
        row.reason.startswith(EXPECTED_REASONS) for row in rows if row.implementation == "xla"
    ), rows


@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_so_they_have_between_hosts(seed, monkeypatch):
    generator = generator_of(seed)
    devices = generator.rng.sample([*generator.mesh.devices.flat], generator.mesh.size)
    pose(monkeypatch, {device.id: "ab"[i % 2] for i, device in enumerate(devices)})
    in_two_levels = len(devices) >= 4 and seed % 4 > 0
    if in_two_levels:  # as if they had won every measurement
        monkeypatch.setattr(selection, "needs_steps", lambda *_: True)
    rows = compare(generator, generator.total(), seed, deterministic=not in_two_levels)
    algorithms = {row.algorithm for row in rows if row.implementation == "native + xla"}
    assert "two_level" in algorithms if in_two_levels else algorithms, rows


@needs_gpu
@pytest.mark.parametrize("seed", range(FIRST, LAST + 1))
def test_so_they_have_if_all_calls_queue_as_long_ones_do(seed, on_host, monkeypatch):
    monkeypatch.setattr(long_calls, "_LONG_BYTES", 0)
    test_the_results_have_the_same_bits(seed)
