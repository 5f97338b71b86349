"""The NNX example, which `jit` alone shards."""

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
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    with jr.disable():  # which also undoes the example's `enable`
        yield importlib.import_module


@needs_xla_collectives
def test_the_nnx_transformer_learns_on_our_kernels(load, capsys):
    load("nnx_transformer").main(["--steps", "20"])
    output = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < 0.7 * first
    assert int(re.search(r"native kernels send (\d+)%", output)[1]) >= 95
