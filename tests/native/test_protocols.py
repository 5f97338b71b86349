"""Runs the programs in this folder."""

import shutil
import subprocess
from importlib import resources

import pytest
from harness import needs_gpu


def built(name):
    program = resources.files("jaxreduce") / "_bin" / name
    if not program.is_file():
        pytest.skip("built without JAXREDUCE_NATIVE_TESTS; `make test-gpu` builds with it")
    return str(program)


@needs_gpu
def test_protocols():
    result = subprocess.run([built("protocols")], capture_output=True, text=True, timeout=300)
    outcomes = dict(line.split(": ", 1) for line in result.stdout.splitlines())
    assert set(outcomes.values()) == {"ok"}, outcomes
    assert result.returncode == 0, result.stderr


@needs_gpu
def test_a_short_endurance_run():
    output = subprocess.check_output([built("endurance"), "100000"], text=True, timeout=300)
    assert int(output.removeprefix("No wrong bit in ").split()[0]) >= 100000


@needs_gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
def test_memcheck_finds_nothing_but_a_planted_overrun():
    def memcheck(*arguments):
        command = ["compute-sanitizer", "--tool", "memcheck", built("bounds"), *arguments]
        return subprocess.run(command, capture_output=True, text=True, timeout=300)

    assert "Invalid __global__ write" in memcheck("--overrun").stdout
    result = memcheck()
    assert result.returncode == 0, result.stdout
    assert "ERROR SUMMARY: 0 errors" in result.stdout
