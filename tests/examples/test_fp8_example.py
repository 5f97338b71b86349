import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from harness import normal

pytestmark = pytest.mark.usefixtures("default_modes")

PATH = str(Path(__file__).parents[2] / "examples/fp8_layer.py")


def test_it_prints_both_errors(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [PATH, "--tokens", "64", "--width", "128"])
    runpy.run_path(PATH, run_name="__main__")
    plain, fp8 = map(float, re.findall(r"error ([\d.]+)%", capsys.readouterr().out))
    assert plain < 0.3 < fp8 < 5


@pytest.mark.filterwarnings("error:jaxreduce")
def test_small_gradients_survive():
    def gradient(matmul):
        return jax.grad(lambda x: 1e-8 * matmul(x, normal((32, 16))).sum())(normal((16, 32)))

    assert (gradient(runpy.run_path(PATH)["fp8_matmul"]) == gradient(jnp.dot)).all()
