"""What runs a ragged matmul. No device is involved."""

import dataclasses
import types

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from machines import describe

from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.ragged_dots import RaggedDot
from jaxreduce._src.planning import ragged_dots
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.runtime import backends, discovery
from jaxreduce._src.runtime.measurements import Measurement

BF16, F32, INT8 = map(np.dtype, (jnp.bfloat16, np.float32, np.int8))


@pytest.fixture(autouse=True)
def described(monkeypatch):
    monkeypatch.setattr(backends, "load", lambda _: types.SimpleNamespace(has_sm90_gemm=True))
    monkeypatch.setattr(discovery, "topology_of", lambda _: describe(hosts="a"))


def call(m=16384, groups=128, k=2048, n=768, dtypes=(BF16, BF16), precision=None):
    return RaggedDot("forward", m, k, n, groups, dtypes, DotConfig(dtypes[0], precision))


def ours(call, capability="9.0"):
    device = types.SimpleNamespace(compute_capability=capability, device_kind="this GPU")
    return ragged_dots.plan(call, Native("cuda"), [device], Options())


def under_enable(call, capability="9.0", implementation=None, **microseconds):
    found = Measurement(microseconds) if microseconds else None
    options = Options(implementation=implementation)
    return ragged_dots.against_lax(call, ours(call, capability), "cuda", options, found, {})


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (BF16, INT8), (F32, BF16)])
def test_hopper_gets_the_kernel(dtypes):
    assert under_enable(call(dtypes=dtypes)).algorithm == "grouped"


@pytest.mark.parametrize(
    ("changes", "capability", "reason"),
    [
        ({}, "8.0", "for sm_90, not for this GPU"),
        ({}, "10.0", "for sm_90, not for this GPU"),
        ({"n": 772}, "9.0", "not both multiples of 8"),
        ({"m": 2**30 + 1}, "9.0", "longer than 2^30"),
        ({"dtypes": (F32, F32)}, "9.0", "float32 by float32"),
        ({"dtypes": (F32, BF16), "precision": (lax.Precision.HIGHEST,) * 2}, "9.0", "highest"),
    ],
)
def test_the_rest_gets_tiles(changes, capability, reason):
    launch = under_enable(call(**changes), capability)
    assert launch.algorithm == "tiled" and reason in launch.selection.reason


@pytest.mark.parametrize("changes", [{"m": 64}, {"groups": 2}], ids=str)
def test_lax_stays_where_tiles_would_move_or_multiply_as_much(changes):
    assert under_enable(call(**changes), "8.0").algorithm is None


@pytest.mark.parametrize(
    ("times", "algorithm"),
    [({"grouped": 50, "xla": 100}, "grouped"), ({"grouped": 100, "xla": 100}, None)],
)
def test_a_measurement_decides_and_a_tie_is_xlas(times, algorithm):
    assert under_enable(call(), **times).algorithm == algorithm


def test_a_cpu_sums_a_gradient_of_few_rows_densely():
    """In tiles it took four times as long."""
    gradient = dataclasses.replace(call(128, 32, 1024, 256), product="weights_gradient")
    assert ragged_dots.tile_rows(gradient, "cpu") is None


def test_a_tiny_call_stays_unless_the_user_insists():
    tiny = call(m=8, groups=8, k=256, n=256)
    assert under_enable(tiny).algorithm is None
    assert under_enable(tiny, implementation="native").algorithm


def test_a_measurement_outranks_the_estimate():
    assert under_enable(call(m=64), "8.0", tiled=50, xla=100).algorithm == "tiled"


@pytest.mark.parametrize("groups", [8, 64, 512, 4096])
def test_the_work_of_tiles_does_not_grow_with_the_groups(groups):
    many = call(groups=groups)
    rows = ragged_dots.tile_rows(many, "cpu")
    assert rows * ragged_dots.most_tiles(many, rows) <= 2 * many.m


def test_what_is_timed_is_small():
    huge = call(m=1 << 20, groups=256, k=7168, n=2048)
    assert ragged_dots.kind_of(huge, ours(huge)).example.whole_bytes <= 256 << 20
