"""The GPU's signalling: its scopes in the PTX, and the programs in tests/native."""

import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import pytest
from harness import needs_gpu

ROOT = Path(__file__).parents[2]
NAMES = re.findall(r'\{"(\w+)", \w+\}', (ROOT / "tests/native/protocols.cu").read_text())


def built(name):
    program = resources.files("jaxreduce") / "_bin" / name
    if not program.is_file():
        pytest.skip("built without JAXREDUCE_NATIVE_TESTS; `make test-gpu` builds with it")
    return str(program)


@pytest.fixture(scope="module")
def outcomes():
    result = subprocess.run([built("protocols")], capture_output=True, text=True, timeout=300)
    return dict(line.split(": ", 1) for line in result.stdout.splitlines())


@needs_gpu
@pytest.mark.parametrize("name", NAMES)
def test_protocol(name, outcomes):
    assert outcomes[name] == "ok"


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


@pytest.mark.nvcc
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("source", ["barrier", "compressed", "one_shot", "two_shot"])
def test_signals_are_system_scope(source, tmp_path):
    """One GPU forgives a narrower scope, so no test that runs could notice one."""
    command = ["nvcc", "-std=c++20", "-arch=sm_90", "-ptx", "-Icpp", "-o", tmp_path / "out.ptx"]
    subprocess.run([*command, f"cpp/gpu/collectives/{source}.cu"], cwd=ROOT, check=True)
    ptx = (tmp_path / "out.ptx").read_text()
    # The counts in progress.cuh are the one signal that stays within a GPU; only they are 32-bit.
    ptx = re.sub(r"\.gpu\.b32", ".sys.b32", ptx).replace("membar.gl", "")
    ordered = re.findall(r"\b((?:ld|st)\.(?:relaxed|acquire|release|volatile))\.(\w+)", ptx)
    assert {scope for _, scope in ordered} == {"sys"}
    assert {"st.release", "ld.acquire"} <= {instruction for instruction, _ in ordered}
    assert set(re.findall(r"\b(?:fence\.\w+|membar)\.(\w+)", ptx)) <= {"sys"}
    # The only atomic is a rank's claim on its own channel.
    assert set(re.findall(r"\s((?:atom|red)\.[\w.]+)", ptx)) == {"atom.global.add.u64"}
