"""Python and the extension modules agree on what both of them describe."""

import inspect
import re
import typing

import jax.numpy as jnp
import machines
import numpy as np
import pytest
import ranges
from harness import NATIVE, needs_cuda, normal, run, run_python

import jaxreduce as jr
from jaxreduce._src.core import constants, options
from jaxreduce._src.core.collectives import REPLACEABLE
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.numerics.codecs import CODECS
from jaxreduce._src.runtime import backends
from jaxreduce._src.runtime.extension import Extension, GpuExtension

_ON_BOTH = (
    "all_reduce_norm quantize_fp8 barrier copy_when_raised moe_route moe_dispatch moe_combine "
    "pack unpack"
)
TARGETS = {
    "cpu": _ON_BOTH,
    "cuda": f"{_ON_BOTH} prologue all_gather_matmul matmul_reduce_scatter async_input_matmul "
    "matmul_all_reduce ragged_dot quantize_weights fused_all_reduce skinny_matmul",
}


@pytest.fixture(params=PLATFORMS)
def platform(request):
    try:
        backends.import_module(request.param)  # this needs no GPU
    except backends.UnavailableError as error:
        pytest.skip(str(error))
    return request.param


def test_it_has_the_interface(platform):
    protocols = [Extension, GpuExtension][: 1 + PLATFORMS[platform].has_communicators]
    names = {name for p in protocols for name in (*vars(p), *inspect.get_annotations(p))}
    module = backends.import_module(platform)
    assert {n for n in names if n[0] != "_"} == {n for n in vars(module) if n[0] != "_"}


def test_it_has_every_target(platform):
    names = [*TARGETS[platform].split(), *(spec.name for spec in REPLACEABLE)]
    assert set(backends.import_module(platform).targets) == {f"jaxreduce_{n}" for n in names}


def test_the_constants_agree(platform):
    ours = {name: value for name, value in vars(constants).items() if name.isupper()}
    theirs = backends.import_module(platform).constants
    assert theirs == ours if platform == "cuda" else theirs.items() < ours.items()


def test_the_codecs_agree(platform):
    sizes = {name: (codec.block, codec.wire_bytes) for name, codec in CODECS.items()}
    assert backends.import_module(platform).codecs == sizes
    assert typing.get_args(options.Compression) == (*CODECS, "lossless")


def test_the_described_machines_have_the_extensions_workspace(platform, monkeypatch):
    monkeypatch.delenv("JAXREDUCE_WORKSPACE_BYTES", raising=False)
    if PLATFORMS[platform].has_communicators:
        module = backends.import_module(platform)
        grids = {ranks: module.low_latency_grid(ranks, machines.H100) for ranks in range(2, 9)}
        assert grids == machines.WORKSPACE["low_latency_grids"]
        assert module.workspace_bytes() == machines.WORKSPACE["workspace_bytes"]


@pytest.mark.kernels
def test_a_program_from_another_version_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(custom_calls, "__version__", "0.0.1")
    with pytest.raises(Exception, match=rf"jaxreduce 0\.0\.1.*{re.escape(jr.__version__)}"):
        run(lambda x: jr.psum(x, "i"), normal((2, 100)))


@needs_cuda
def test_each_call_has_an_nvtx_range():
    def program(x):
        normed, _ = jr.psum_rms_norm(x, x, x[0], "i", **NATIVE)
        x = jr.psum_scatter(jr.all_gather(jr.barrier(normed, "i"), "i"), "i")
        return jr.quantize_fp8(jr.psum(x, "i"), **NATIVE)[1]

    targets = "prologue all_reduce_norm barrier all_gather reduce_scatter all_reduce quantize_fp8"
    before = np.array([ranges.count(target) for target in targets.split()])
    run(program, normal((2, 4, 64), jnp.bfloat16))
    assert all([ranges.count(target) for target in targets.split()] - before >= 2)


@needs_cuda
def test_a_setting_limits_the_sms():
    code = """
        from jaxreduce._src.runtime import discovery

        xs = normal((2, 100_000))
        assert_same_bits(run(lambda x: jr.psum(x, "i"), xs), oracle.psum(xs))
        assert discovery.topology_of(jax.devices()[:2]).colocation([0, 1]).most_blocks == 2
    """
    run_python(code, JAXREDUCE_SMS="2")
