"""The programs that `jit` alone shards: the NNX example, and the benchmark's steps."""

import importlib
import re
from pathlib import Path

import jax
import pytest
from harness import make_mesh, needs_xla_collectives

import jaxreduce as jr

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_modes")]


@pytest.fixture
def load(monkeypatch):
    devices = list(make_mesh(i=4).devices)
    monkeypatch.setattr(jax, "devices", lambda: devices)
    for folder in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / folder)
    with jr.disable():  # which also undoes the example's `enable`
        yield importlib.import_module


@needs_xla_collectives
def test_the_nnx_transformer_learns_on_our_kernels(load, capsys):
    load("nnx_transformer").main(["--steps", "20"])
    output = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < 0.7 * first
    assert int(re.search(r"native kernels send (\d+)%", output)[1]) >= 95


@needs_xla_collectives
def test_the_benchmark_checks_a_step_and_its_share(load, monkeypatch):
    benchmark = load("whole_steps")
    monkeypatch.setattr(benchmark, "LOOPS", 1)
    monkeypatch.setattr(benchmark, "SECONDS_OF_COMPILING", 0.1)
    row = dict(zip(benchmark.HEADER, benchmark.measure("fsdp", 64, {}), strict=True))
    assert row["share"] == 1 and float(row["error"]) < 0.05
