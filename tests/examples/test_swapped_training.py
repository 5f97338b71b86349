"""By default, a compressed swap trains as an uncompressed one does."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from harness import make_mesh

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("default_modes")]


@pytest.mark.parametrize(
    ("model", "compressed", "statistics"),
    [
        ("transformer", {"a gradient", "an activation"}, 0),
        ("batch_norm_network", {"a gradient"}, 3),
    ],
)
def test_the_losses_stay_within_a_percent(model, compressed, statistics, monkeypatch):
    make_mesh(i=4)
    for folder in ("examples", "benchmarks"):
        monkeypatch.syspath_prepend(Path(__file__).parents[2] / folder)
    benchmark = importlib.import_module("swapped_training")
    tiny = type(benchmark.train.SHAPE)(layers=1, width=32, heads=2, context=16)
    monkeypatch.setattr(benchmark.train, "SHAPE", tiny)
    program = getattr(benchmark, model)()
    exact, _ = benchmark.run(program, "uncompressed", steps=15)
    losses, reasons = benchmark.run(program, "default", steps=15)
    assert {r.removeprefix("compressed: it is ") for r in reasons if r[0] == "c"} == compressed
    assert reasons["not compressed: it is a statistic"] == statistics
    assert exact[-1] < 0.95 * exact[0]
    assert losses != exact
    np.testing.assert_allclose(losses, exact, rtol=0.01)
