"""`enable` fuses a collective with its neighbours only where that is measured to be faster."""

import dataclasses

import absent_gpus
import jax
import jax.numpy as jnp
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
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P
from measuring import SMALL, Stopwatch

import jaxreduce as jr
from jaxreduce._src.core.collectives import ALL_REDUCE
from jaxreduce._src.core.options import Options
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.passes.hlo.measuring.fused_sums import FusedSumPrograms
from jaxreduce._src.passes.hlo.measuring.session import Session
from jaxreduce._src.planning.fused_sums import FusedSum, Neighbours
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime import discovery
from jaxreduce._src.runtime.measurements import Measurement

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
@needs_hopper
@needs_xla_collectives
def test_the_faster_form_is_taken_and_a_later_run_measures_nothing(watch, name):
    watch.seconds[FUSED] = 0.5
    first = row_of(name)
    assert first.fused == ("matmul",) and first.xla_microseconds == 4 * first.microseconds
    assert watch.contests == [[APART, FUSED, "xla"]]
    watch.restart()
    assert row_of(name) == first and not watch.contests


@needs_hopper
@needs_xla_collectives
def test_a_slower_fusion_is_left_and_says_so(watch):
    watch.seconds[FUSED] = 1.5
    for options in ({}, {"implementation": "native"}):
        row = row_of(**options)
        assert not row.fused and "it was measured to take" in row.reason


@needs_hopper
@needs_xla_collectives
def test_xla_counts_unless_an_option_needs_the_kernels(watch):
    watch.seconds |= {FUSED: 0.5, "xla": 0.4}
    assert not row_of().fused and row_of(implementation="native").fused


@needs_hopper
@needs_xla_collectives
def test_a_codec_is_timed_as_it_will_run(watch):
    watch.seconds["matmul with peer two_shot simple"] = 0.5
    row = row_of(compression="q4", where="all")
    assert (row.fused, row.codec) == (("matmul",), "q4") and row.microseconds


@needs_hopper
@needs_xla_collectives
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


NORM, MATMULS = (f"{form} with {SMALL}" for form in ("norm", "matmuls"))


@pytest.fixture
def small_row(monkeypatch):
    """Gives the row of a small sum between two matmuls, if its forms have those times."""

    def layer(x, before, after):
        y = lax.psum(x @ before, "i").astype(np.float32)
        return (y * lax.rsqrt(jnp.mean(y * y, 1, keepdims=True))).astype(x.dtype) @ after

    def row(
        norm=None,
        matmuls=None,
        xla=20,
        why_none=None,
        no_gemm=None,
        faults=None,
        turns=2,
        tokens=3,
        tune=True,
    ):
        mesh = absent_gpus.pretend(monkeypatch)
        topology = dataclasses.replace(discovery.topology_of(mesh.devices), faults=faults or {})
        monkeypatch.setattr(discovery, "topology_of", lambda _: topology)
        monkeypatch.setenv("JAXREDUCE_MEASURE", "1")
        monkeypatch.setattr(discovery, "why_no_gemm", lambda _: no_gemm)
        times = {SMALL: 10, "xla": xla, NORM: norm, MATMULS: matmuls}
        found = Measurement({} if why_none else {n: t for n, t in times.items() if t}, why_none)
        monkeypatch.setattr(Session, "measure_early", lambda _, kinds: dict.fromkeys(kinds, found))
        monkeypatch.setattr(
            Session, "measure", lambda _, kinds: dict.fromkeys(kinds, Measurement({}))
        )
        sharding = NamedSharding(mesh, P("i"))
        shapes = (4 * tokens, 16), (4 * 16, 32), (4 * 32, 16)
        args = [jax.ShapeDtypeStruct(x, jnp.bfloat16, sharding=sharding) for x in shapes]

        def layers(x, *weights):
            return lax.fori_loop(0, turns, lambda _, x: layer(x, *weights), x, unroll=turns == 1)

        mapped = jax.shard_map(
            layers, mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False
        )
        (row,) = jr.explain(compile_enabled(mapped, *args, tune=tune))
        return row

    return row


@absent_gpus.needs_plugin
def test_a_small_sum_takes_its_fastest_form(small_row):
    row = small_row(norm=8, matmuls=6)
    assert {"norm", "matmul"} <= {*row.fused} and (row.microseconds, row.xla_microseconds) == (
        6,
        20,
    )


@absent_gpus.needs_plugin
def test_outside_a_loop_the_time_of_a_capture_counts(small_row):
    row = small_row(matmuls=6, turns=1)
    assert not row.fused and "outside a loop, the host can take" in row.reason


@pytest.mark.parametrize("tokens", [1, 3])
@absent_gpus.needs_plugin
def test_without_a_measurement_only_one_token_is_fused(small_row, tokens):
    assert ("matmul" in small_row(tokens=tokens, tune=False).fused) == (tokens == 1)


@absent_gpus.needs_plugin
def test_a_small_sum_leaves_the_matmuls_that_slow_it_down(small_row):
    row = small_row(norm=6, matmuls=8)
    assert "norm" in row.fused and "matmul" not in row.fused
    assert "measured to take 8.0 us with them" in row.reason


@pytest.mark.parametrize(
    ("found", "reason"),
    [
        ({"norm": 9.8, "matmuls": 9.9}, "measured to take 9.8 us, and apart 10.0"),
        ({"norm": 8, "matmuls": 6, "xla": 5}, "measured to take 6.0 us, and apart 5.0"),
        ({"why_none": "time ran out"}, "it was not measured: time ran out"),
        ({}, "could not be timed"),
    ],
)
@absent_gpus.needs_plugin
def test_a_small_sum_stays_apart_without_a_measured_gain(small_row, found, reason):
    row = small_row(**found)
    assert not row.fused and reason in row.reason


@pytest.mark.parametrize("faulty", [[MATMULS], [NORM, MATMULS]])
@absent_gpus.needs_plugin
def test_a_form_that_has_failed_is_not_taken(small_row, faulty):
    row = small_row(norm=8, matmuls=6, faults=dict.fromkeys(faulty, "it failed its test"))
    assert "matmul" not in row.fused and ("norm" in row.fused) == (NORM not in faulty)
    assert row.fused or "failed its test" in row.reason


@absent_gpus.needs_plugin
def test_a_gpu_without_the_matmuls_kernel_gets_the_norm(small_row):
    row = small_row(norm=8, matmuls=6, no_gemm="the kernel is for sm_90")
    assert "norm" in row.fused and "matmul" not in row.fused
    assert "no matmul fused: the kernel is for sm_90" in row.reason


@pytest.mark.parametrize(
    ("dtype", "neighbours"),
    [
        ("bfloat16", Neighbours(["norm"], ["norm", "matmul", "activation"], 16, [32, 32], True)),
        ("float32", Neighbours(["norm"], [], 0, [], False)),
    ],
)
@needs_xla_collectives
def test_the_check_of_a_small_sum_passes_xla_and_notices_a_wrong_result(dtype, neighbours):
    devices = [*make_mesh(i=2).devices.flat]
    groups, x = (tuple(x.id for x in devices),), jax.ShapeDtypeStruct((3, 64), jnp.dtype(dtype))
    request = Request(ALL_REDUCE, groups, [x], "rows", True)
    launch = Planner(devices).choose(request, Options(implementation="native"))
    programs = FusedSumPrograms(FusedSum(request, neighbours, launch), devices, {})
    with programs.in_use():
        seed, check = programs.seed(3), programs.compile_check()
        results, last = programs.compile_chain(None)(programs.compile_fill()(seed))
        assert np.all(check(seed, results)) and np.isfinite(last).all()
        for i, right in enumerate(results):
            for factor in (1.125, np.nan):
                wrong = [*results]
                wrong[i] = jax.device_put(
                    np.asarray(right) * right.dtype.type(factor), right.sharding
                )
                assert not np.any(check(seed, wrong))
