"""explain, and that the compiled program agrees with it."""

import dataclasses
import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    NATIVE,
    ON_CUDA,
    ON_HOPPER,
    make_mesh,
    native_calls,
    needs_cuda,
    normal,
    on_ranks,
)
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.core.topology import Device, Topology
from jaxreduce._src.runtime import discovery

pytestmark = [pytest.mark.kernels, pytest.mark.x64]


def explain(function, *stacked):
    return jr.explain(on_ranks(function, make_mesh(i=len(stacked[0]))), *stacked)


def test_a_row_and_its_table():
    line = inspect.currentframe().f_lineno + 1
    rows = explain(lambda x: jr.psum(x, "i", compression="q4"), normal((4, 8, 128), jnp.bfloat16))
    source = f"test_explain.py:{line}"
    assert rows == (
        jr.Row(source, "psum", "bfloat16[8,128]", "i (4)", "native", "two_shot", "q4", 864),
    )
    assert str(rows).splitlines() == [
        "source              operation  shape            group  implementation  algorithm  codec"
        "  bytes sent  count  reason",
        f"{source}  psum       bfloat16[8,128]  i (4)  native          two_shot   q4   "
        "         864      1",
        "In a run, native kernels send 100% of a rank's 864 bytes.",
    ]


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: jr.psum(x, "i", algorithm="one_shot"), ("psum", "native", "one_shot", 1200)),
        (lambda x: jr.pmean(x, "i", algorithm="two_shot"), ("pmean", "native", "two_shot", 600)),
        (lambda x: jr.psum_scatter(x, "i"), ("psum_scatter", "native", "two_shot", 300)),
        (lambda x: jr.all_gather(x, "i"), ("all_gather", "native", "two_shot", 1200)),
        (lambda x: jr.barrier(x, "i"), ("barrier", "native", None, None)),
        (lambda x: jr.psum(x, "i", implementation="xla"), ("psum", "xla", None, 600)),
        (lambda x: lax.psum(x, "i"), ("psum", "lax", None, 600)),
        (lambda x: lax.all_gather(x, "i"), ("all_gather", "lax", None, 1200)),
        (
            lambda x: jr.psum(x, "i", implementation="xla", deterministic=True),
            ("psum", "xla", "one_shot", 1200),
        ),
        (
            lambda x: jr.quantize_fp8(x, axis=-1, **NATIVE),
            ("quantize_fp8", "native", "per_token", None),
        ),
        (
            lambda x: jr.psum_rms_norm(x, x, x[0], "i", algorithm="two_shot", **NATIVE),
            ("psum_rms_norm", "native", "two_shot", 600),
        ),
    ],
)
def test_each_operation(function, expected):
    (row,) = explain(function, normal((4, 4, 25)))
    assert (row.operation, row.implementation, row.algorithm, row.bytes_sent) == expected
    assert (row.reason is None) == (row.implementation == "native")


def test_the_default_algorithm_is_the_back_ends():
    small, large = explain(lambda x: [jr.psum(x[:8], "i"), jr.psum(x, "i")], normal((4, 2**20)))
    assert (small.algorithm, large.algorithm) == (
        ("one_shot", "direct") if ON_CUDA else ("two_shot", "two_shot")
    )


def test_there_is_a_native_row_for_each_launch():
    def loss(weights, x):
        weights = jr.pvary(weights, "i")
        jr.psum(x, "i")  # unused
        hidden = lax.scan(lambda h, _: (jr.all_gather(h, "i").sum(0), None), x, length=2)[0]
        return jr.pmean(sum((w.astype(x.dtype) * hidden[0]).sum() for w in weights), "i")

    weights = [normal(8), normal(2**19), normal(3, jnp.bfloat16), normal(5)]
    step = jax.shard_map(
        jax.value_and_grad(loss), mesh=make_mesh(i=2), in_specs=(P(), P("i")), out_specs=P()
    )
    rows = jr.explain(step, weights, normal(4))
    calls = native_calls(jax.jit(step).lower(weights, normal(4)).compile())
    assert [row.implementation for row in rows] == ["native"] * len(calls)
    assert "float32[8], float32[5]" in [row.shape for row in rows]


@pytest.mark.parametrize("ranks", [2, 4])
def test_the_rows_are_the_plans_that_lowering_emits(ranks, caplog):
    def function(x, w):
        normed, _ = jr.psum_rms_norm(x, x, x[0], "i")
        y = jr.matmul_psum_scatter(jr.all_gather_matmul(normed, w, "i"), w, "i", compression="q8")
        sums = jr.psum([y, jnp.tile(y, 80), y.astype(int)], "i", deterministic=True)
        return jr.barrier(sums, "i"), jr.quantize_fp8(y), jr.all_gather(jax.random.key(0), "i")

    arguments = normal((ranks, 128, 64), jnp.bfloat16), normal((ranks, 64, 64), jnp.bfloat16)
    caplog.set_level("DEBUG", "jaxreduce")
    jax.jit(on_ranks(function, make_mesh(i=ranks))).lower(*arguments)
    plans = [record.args[-1] for record in caplog.records if record.name == "jaxreduce"]
    assert [dataclasses.astuple(row)[4:9] for row in explain(function, *arguments)] == [
        (plan.implementation(x), x.algorithm, x.codec, x.bytes_sent, plan.reason(x))
        for plan in plans
        for x in plan.launches
    ]
    assert len(plans) == 7


@needs_cuda
def test_a_token_too_wide_for_the_fused_one_shot_kernel_shows_two_shot():
    def function(x):
        return jr.psum_rms_norm(x, x, x[0], "i"), jr.psum(x, "i")

    assert [row.algorithm for row in explain(function, normal((2, 1, 8192)))] == [
        "two_shot",
        "one_shot",
    ]


def test_reasons():
    def function(x):
        return jr.psum([x, x.astype(jnp.int4)], "i"), lax.psum(x.astype(jnp.int4), "i")

    integers, native, theirs = explain(function, normal((2, 8)))
    (vmapped,) = jr.explain(jax.vmap(lambda y: lax.psum(y, "v"), axis_name="v"), normal(8))
    assert "not sum int4" in integers.reason
    assert native.reason is None
    assert "it is exact already" in theirs.reason
    assert "axis of vmap" in vmapped.reason

    abstract = on_ranks(lambda x: jr.psum(x, "i"), make_mesh(i=2).abstract_mesh)
    assert "mesh is abstract" in jr.explain(abstract, normal((2, 8)))[0].reason
    with jax.set_mesh(make_mesh(i=2)):
        assert jr.explain(abstract, normal((2, 8)))[0].implementation == "native"


def test_a_matmul_that_the_kernel_cannot_tile():
    def function(x, w):
        local = jr.async_input_matmul(x, w, jnp.ones(1, jnp.uint32))
        return local, jr.matmul_psum_scatter(jr.all_gather_matmul(x, w, "i"), w.T, "i")

    rows = explain(function, normal((2, 128, 12), jnp.bfloat16), normal((2, 12, 16), jnp.bfloat16))
    assert [row.implementation for row in rows] == ["native + xla"] * 3
    assert [row.bytes_sent for row in rows] == [None, 3072, 3072]
    assert all(("multiples of 8" if ON_HOPPER else "for sm_90") in row.reason for row in rows)


def test_abstract_and_static_arguments():
    function = jax.jit(lambda x, axis: jr.quantize_fp8(x, axis=axis), static_argnames="axis")
    (row,) = jr.explain(function, jax.ShapeDtypeStruct((2, 4), np.float16), axis=-1)
    assert (row.shape, row.algorithm) == ("float16[2,4]", "per_token")
    assert "automatic sharding" in str(jr.explain(jnp.sin, 1.0))


def test_a_call_that_would_raise_and_one_that_does_nothing():
    (row,) = explain(lambda x: jr.psum(x.astype(jnp.int4), "i", **NATIVE), normal((2, 8)))
    assert row.implementation == "error"
    (row,) = explain(lambda x: jr.psum(x, "i", **NATIVE), normal((1, 8)))
    assert row.implementation == "none"


def test_a_symbolic_shape():
    x = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), np.float32)
    rows = jr.explain(on_ranks(lambda x: jr.psum(x, "i") + lax.psum(x, "i"), make_mesh(i=2)), x)
    assert [(row.implementation, row.bytes_sent) for row in rows] == [("xla", None), ("lax", None)]


@pytest.mark.parametrize(
    ("collective", "compression", "within", "between"),
    [
        (jr.psum, None, 4096, 2048),
        (jr.psum, "q4", 2048 + 288, 288),
        (jr.psum_scatter, "q8", 2048, 272),
        (jr.all_gather, None, 8192, 4096),
    ],
)
def test_bytes_between_hosts_are_xlas(collective, compression, within, between, monkeypatch):
    devices = {i: Device(host=host) for i, host in enumerate("aabb")}
    monkeypatch.setattr(discovery, "topology_of", lambda _: Topology("cpu", devices))
    rows = explain(lambda x: collective(x, "i", compression=compression), normal((4, 4, 256)))
    assert (rows.native_bytes, rows.total_bytes) == (within, within + between)
    assert rows.share == within / (within + between)
