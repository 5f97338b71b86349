"""The solver and the Monte Carlo step are right, and all their calls are native."""

import re
import runpy
import sys
from pathlib import Path

import absent_gpus
import jax
import pytest
from enabling import assert_all_taken, compile_enabled
from harness import make_mesh, needs_xla_collectives

pytestmark = pytest.mark.usefixtures("default_modes")

ROOT = Path(__file__).parents[2]


@pytest.fixture
def run_script(monkeypatch, capsys):
    def run(path, *arguments):
        monkeypatch.setattr(sys, "argv", [path, *arguments])
        monkeypatch.setattr(jax, "device_count", lambda: ranks)
        monkeypatch.syspath_prepend(ROOT / "benchmarks")
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    ranks = make_mesh(i=4).size
    return run


@pytest.mark.kernels
def test_the_solver_converges(run_script):
    printed = run_script("examples/solver.py", "--rows", "2")
    assert re.search(r"psum +float64\[\] +1 x 4 +native", printed) and " xla " not in printed
    assert float(re.search(r"residual is (.*)\.", printed)[1]) < 1e-9


@pytest.mark.slow
@needs_xla_collectives
def test_the_benchmark_agrees_with_xla(run_script):
    printed = run_script("benchmarks/science.py", "--tiny")
    assert len(re.findall(r": (\d+) of \1 calls are native", printed)) == 2
    assert printed.count("In turns") == 2


@absent_gpus.needs_plugin
def test_all_calls_are_native_on_gpus(monkeypatch):
    def on_gpus(x):
        sharding = jax.NamedSharding(mesh, jax.P("i") if x.sharding.spec else jax.P())
        return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

    mesh = absent_gpus.pretend(monkeypatch)
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    science = runpy.run_path(str(ROOT / "benchmarks/science.py"))
    with jax.enable_x64():
        for function, args in (
            (science["SOLVER"]["solve"], [science["SOLVER"]["sources"](48)]),
            (science["monte_carlo_step"], science["monte_carlo_arguments"](4, 48)),
        ):
            assert_all_taken(compile_enabled(function, *jax.tree.map(on_gpus, args)))
