import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_modes")]

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"


def train(*arguments):
    command = [sys.executable, SCRIPT, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=500)


def report_of(path, *arguments):
    result = train("--json", path, *arguments)
    assert result.returncode == 0, result.stderr
    return json.loads(path.read_text())


def test_training_learns_follows_one_device_and_repeats_exactly(tmp_path, monkeypatch):
    # XLA's autotuner may otherwise pick other matmul kernels in another process.
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    first = report_of(tmp_path / "first.json", "--steps", 30, "--compare")
    second = report_of(tmp_path / "second.json", "--steps", 30)
    assert first["device"] == jax.devices()[0].device_kind
    assert set(first["collectives"]) == {"jaxreduce_all_reduce"}
    assert first["losses"][-1] < 0.65 * first["losses"][0]
    np.testing.assert_allclose(first["losses"], first["one_device_losses"], atol=1e-3)
    assert (first["losses"], first["digest"]) == (second["losses"], second["digest"])


def test_q8_gradients_end_within_a_percent(tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    flags = ["--steps", 30, "--compare", "--tensor-parallel", 1, "--compression", "q8"]
    report = report_of(tmp_path / "q8.json", *flags)
    assert set(report["collectives"]) == {"jaxreduce_all_reduce"}
    assert 0 < abs(report["losses"][-1] / report["one_device_losses"][-1] - 1) < 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--text", "missing.txt"], "No such file"),
        (["--text", "/dev/null"], "has 0 bytes"),
        (["--steps", 0], "not positive"),
    ],
)
def test_bad_arguments(arguments, message):
    result = train(*arguments)
    assert result.returncode != 0
    assert message in result.stderr
    assert "Traceback" not in result.stderr
