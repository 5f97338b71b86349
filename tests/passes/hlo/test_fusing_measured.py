"""`enable` fuses a collective with its matmul only where that is measured to be faster."""

import jax
import numpy as np
import pytest
from enabling import compile_enabled
from harness import (
    assert_same_bits,
    integers,
    make_mesh,
    needs_hopper,
    needs_xla_collectives,
    on_ranks,
    product,
    shard_rows,
)
from jax import lax
from measuring import Stopwatch

import jaxreduce as jr
from jaxreduce._src.lowering import custom_calls

pytestmark = [needs_hopper, needs_xla_collectives]

APART, FUSED = "peer two_shot direct", "matmul with peer two_shot direct"
XS, WS = integers((2, 512, 32)), integers((2, 32, 2048), seed=1)
TOTAL = (product(XS, WS).astype(np.float32).sum(0)).astype(XS.dtype)
WIDE, TALL = integers((2, 512, 1024)), np.eye(2048, 64, dtype=XS.dtype)[None].repeat(2, 0)

# A program, its operands, and its result.
PROGRAMS = {
    "psum": (lambda x, w: lax.psum(x @ w, "i"), (XS, WS), TOTAL),
    "rows": (
        lambda x, w: lax.psum_scatter(x @ w, "i", tiled=True),
        (XS, WS),
        TOTAL.reshape(2, 256, -1),
    ),
    "columns": (
        lambda x, w: lax.psum_scatter(x.T @ w, "i", scatter_dimension=1, tiled=True),
        (XS.swapaxes(1, 2), WS),
        TOTAL.reshape(512, 2, -1).swapaxes(0, 1),
    ),
    "gather": (
        lambda x, w: lax.all_gather(x, "i", axis=1, tiled=True) @ w,
        (WIDE, TALL),
        WIDE[0, :, :64],
    ),
}


@pytest.fixture
def watch(monkeypatch, tmp_path):
    yield (watch := Stopwatch(monkeypatch, tmp_path))
    watch.restart()


def row_of(name="psum", **options):
    function, operands, expected = PROGRAMS[name]
    args = shard_rows(operands, mesh := make_mesh(i=2))
    compiled = compile_enabled(on_ranks(function, mesh, check_vma=False), *args, **options)
    if "compression" not in options:
        assert_same_bits(jax.device_get(compiled(*args)) + XS.dtype.type(0), expected)
    (row,) = jr.explain(compiled)
    return row


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_faster_form_is_taken_and_a_later_run_measures_nothing(watch, name):
    watch.seconds[FUSED] = 0.5
    first = row_of(name)
    assert first.fused == ("matmul",) and first.xla_microseconds == 4 * first.microseconds
    assert watch.contests == [[APART, FUSED, "xla"]]
    watch.restart()
    assert row_of(name) == first and not watch.contests


def test_a_slower_fusion_is_left_and_says_so(watch):
    watch.seconds[FUSED] = 1.5
    for options in ({}, {"implementation": "native"}):
        row = row_of(**options)
        assert not row.fused and "it was measured to take" in row.reason


def test_xla_counts_unless_an_option_needs_the_kernels(watch):
    watch.seconds |= {FUSED: 0.5, "xla": 0.4}
    assert not row_of().fused and row_of(implementation="native").fused


def test_a_codec_is_timed_as_it_will_run(watch):
    watch.seconds["matmul with peer two_shot simple"] = 0.5
    row = row_of(compression="q4", where="all")
    assert (row.fused, row.codec) == (("matmul",), "q4") and row.microseconds


def test_a_wrong_fusion_is_never_used_again(watch, monkeypatch):
    def broken(name, *args, **attributes):
        return describe(
            name, *args, **attributes | {"column_major_b": True} if "matmul" in name else attributes
        )

    describe, watch.seconds[FUSED] = custom_calls.describe_launch, 0.5
    with monkeypatch.context() as patch, pytest.warns(RuntimeWarning, match="gave a wrong result"):
        patch.setattr(custom_calls, "describe_launch", broken)
        assert not row_of().fused
    watch.restart()
    assert "failed its test" in row_of().reason
