"""python -m jaxreduce."""

import json
import os
import re
import subprocess
import sys

import jax
import pytest
from cluster import on_hosts, run_processes
from harness import ON_CUDA, ON_GPU, ON_HOPPER, make_mesh, needs_xla_collectives

import jaxreduce as jr
from jaxreduce._src.runtime import tuning
from jaxreduce._src.tools.cli import bug_report, cases
from jaxreduce._src.tools.cli.main import main

pytestmark = pytest.mark.slow

SMALL = ["bench", "--quick", "--ranks", "2", "--sizes", "4K"]


@pytest.fixture(autouse=True)
def two_devices():
    make_mesh(i=2)


def test_doctor():
    command = [sys.executable, "-m", "jaxreduce", "doctor"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    for case in cases.CASES:
        outcome = "for sm_90" if case.name == "ragged_dot" and not ON_HOPPER else "native"
        assert re.search(rf"^ok +{case.name} .*{outcome}", result.stdout, re.MULTILINE)
    fused = "ok +enable with a matmul +native, fused" if ON_HOPPER else "skip enable with a matmul"
    assert re.search(f"^{fused}", result.stdout, re.MULTILINE)
    assert bool(re.search("ok +enable with a norm +native, fused", result.stdout)) == ON_GPU
    for name in ("matmul, psum, matmul", "psum in a scan", "psum on a 2-D mesh", "enable"):
        assert re.search(rf"^(ok +{name} +native|skip {name} +needs)", result.stdout, re.MULTILINE)
    assert "All checks passed" in result.stdout


def test_doctor_writes_a_bug_report(monkeypatch, capsys):
    monkeypatch.setattr(cases, "CASES", cases.CASES[:1])
    monkeypatch.setenv("NCCL_ALGO", "Ring")
    monkeypatch.setenv("SOME_TOKEN", "a secret")
    assert main(["doctor", "--json"]) == 0
    report = json.loads(text := capsys.readouterr().out)
    assert report["versions"]["jax"] == jax.__version__
    assert report["variables"]["NCCL_ALGO"] == "Ring" and "a secret" not in text
    assert len(report["topology"]["devices"]) == jax.device_count()
    assert {check["status"] for check in report["checks"] if "psum " in check["topic"]} == {"ok"}


def test_a_wrong_result_fails_both_commands(monkeypatch, capsys):
    monkeypatch.setattr(cases, "CASES", cases.CASES[:2])
    monkeypatch.setattr(jr, "pmean", jr.psum)
    assert main(["doctor"]) == 1
    assert re.search(r"FAIL pmean +pmean of 4096 bytes is wrong", capsys.readouterr().out)
    assert main(SMALL) == 1
    printed = capsys.readouterr()
    assert "two_shot" in printed.out
    assert "pmean of 4096 bytes is wrong" in printed.err


def test_bench_covers_every_operation(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert main([*SMALL, "--json", "--plot", str(tmp_path / "times.png")]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert {result["operation"] for result in results} == {case.name for case in cases.CASES}
    moved = {r["operation"]: (r["bus_gb_per_s"] or 0) * r["microseconds"] * 1e3 for r in results}
    assert [round(moved[name]) for name in ("psum", "psum_scatter", "all_gather")] == [
        4096,
        2048,
        4096,
    ]
    assert (tmp_path / "times.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.kernels
def test_bench_times_an_operation_on_one_device(capsys):
    assert main(["bench", "--quick", "--sizes", "4K", "--operations", "quantize_fp8"]) == 0
    assert re.search("quantize_fp8 .* native", capsys.readouterr().out)


def test_a_bug_report_names_the_copy_of_a_package_that_python_imports(tmp_path, monkeypatch):
    (tmp_path / "jax-9.dist-info").mkdir()
    (tmp_path / "jax-9.dist-info/METADATA").write_text("Name: jax\nVersion: 9\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert bug_report.facts()["versions"]["jax"] == "9"


def test_save_adds_to_a_tuning_file(tmp_path):
    path = tmp_path / "tuning.json"
    for operation in ("psum", "all_gather", "psum"):
        assert main([*SMALL, "--operations", operation, "--save", str(path)]) == 0
    psum, gather = tuning.read(path).entries
    assert (psum.key, gather.key) == (("psum", 2, 1, 4096), ("all_gather", 2, 1, 4096))
    assert {"one_shot", "two_shot"} <= set(psum.ranking)
    assert ("direct" in psum.ranking) == ("direct" in gather.ranking) == ON_CUDA


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--save", "notes.txt"], "not JSON"),
        (["--save", "new.json", "--operations", "barrier"], "--save needs"),
        (["--plot", "times.bmp"], "--plot"),
        (["--plot", "a.png", "--save", "a.png"], "--plot"),
        (["--ranks", "99"], "not 99"),
    ],
)
def test_bad_arguments_lose_nothing(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main([*SMALL, *arguments]) == 1
    assert message in capsys.readouterr().err
    assert (os.listdir(), (tmp_path / "notes.txt").read_text()) == (["notes.txt"], "mine")


@needs_xla_collectives
def test_in_two_processes():
    code = """
        from jaxreduce._src.tools.cli.main import main

        assert main(["bench", "--quick", "--sizes", "4K", "--operations", "psum"]) == 0
    """
    first, second = run_processes(code, [2, 2], on_hosts("a", "b"))
    assert re.search(r"psum +q8 +4 +2 +4,096 +native \+ xla", first.stdout)
    assert "psum" not in second.stdout
