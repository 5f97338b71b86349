"""Programs with a small sum, and a comparison that notices a single dropped rounding."""

import dataclasses
import math

import fusable
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusable import Input, Program
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src import compiler_compat
from jaxreduce._src.passes.hlo.early import fusing
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late.finding import FUSED_SUM
from jaxreduce._src.tools import explain_compiled

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
_DRAWS = 4


@dataclasses.dataclass(frozen=True)
class Step(Program):
    """Its inputs are normally distributed, so every rounding matters."""

    least_bytes: int = fusing.LEAST_BYTES
    depths: tuple[int, ...] = ()  # for each input, its matmul's if it is weights, and else 0

    def values(self, seed=0):
        rng = np.random.default_rng(seed)

        def draw(shape, dtype, depth):
            if jnp.issubdtype(dtype, jnp.integer):
                return rng.integers(-128, 128, shape)
            x = rng.standard_normal(shape)
            if not depth:
                return x
            # XLA rounds each product of a single token, unless the weight is a power of two.
            return np.sign(x) * 2 ** np.round(np.log2(abs(x) / depth**0.5 + 2**-8))

        pairs = zip(self.inputs, self.depths, strict=True)
        return [draw(x.shape, x.dtype, depth).astype(x.dtype) for x, depth in pairs]


class Source:
    """Gives a function a new input whenever it asks. Each rank has its own values."""

    def __init__(self, arrays=None):
        self.asked, self._arrays = [], arrays

    def __call__(self, *shape, dtype=BF16, depth=0, is_shared=False):
        self.asked.append((shape, dtype, depth, is_shared))
        return self._arrays[len(self.asked) - 1] if self._arrays else jnp.zeros(shape, dtype)

    def weights(self, *shape, dtype=BF16, is_shared=False):
        return self(*shape, dtype=dtype, depth=shape[-2], is_shared=is_shared)


def step(function, axes=None, **fields):
    """The program whose ranks run `function` of a `Source`. It sums over the axis "i"."""
    axes, source = axes or {"i": 2}, Source()
    own, devices = P(tuple(axes)), math.prod(axes.values())

    def results(source):
        return tuple(map(jnp.atleast_1d, jax.tree.leaves(function(source))))

    with jax.enable_x64(False):
        count = len(jax.make_jaxpr(lambda: results(source), axis_env=[*axes.items()])().out_avals)
    inputs = [
        Input(shape, P(), dtype) if is_shared else Input((devices * first, *rest), own, dtype)
        for shape, dtype, _, is_shared in source.asked
        for first, *rest in [shape]
    ]
    depths = tuple(depth for _, _, depth, _ in source.asked)
    return Step(
        lambda *xs: results(Source(xs)), inputs, (own,) * count, axes=axes, depths=depths, **fields
    )


def fused(compiled):
    """For each fused sum, the words of `explain`. "before" and "after" stand for "matmul"."""
    module = Module(compiler_compat.serialized_hlo(compiled.runtime_executable()))
    calls = [x for _, x, _ in explain_compiled._walk(module.entry, 1)]
    steps = [module.attributes(x) for x in calls if x.custom_call_target == FUSED_SUM]
    rows = [x for x in jr.explain(compiled) if x.operation == "psum"]
    found = []
    for row in (x for x in rows if {"norm", "matmul"} & {*x.fused} and steps):
        own = steps.pop(0)
        words = {"matmul": [x for x in ("before", "after") if x in own], "prefetch": []}
        found.append(" ".join(y for x in row.fused for y in words.get(x, [x])))
    assert not steps
    return found


def compare(actual, expected):
    """The share of the values that differ by more than float32's errors, and the relative error."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    is_finite = np.isfinite(expected)
    assert np.array_equal(actual[~is_finite], expected[~is_finite], equal_nan=True), (
        "the results differ"
    )
    errors, sizes = abs(actual[is_finite] - expected[is_finite]), abs(expected[is_finite])
    if not errors.any():
        return 0, 0
    is_close = errors <= 2**-15 * (sizes + np.median(sizes))
    return 1 - is_close.mean(), np.linalg.norm(errors) / np.linalg.norm(sizes)


def unfused(program):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusing, "_MOST_SMALL_BYTES", 0)
        return fusable.compile_fused(program).compiled


def assert_right(program, compiled, **how):
    """It must agree with XLA's program for CPUs, or else with that for GPUs.

    The two differ in a few roundings, as in a sigmoid or in a quotient that is divided again.
    """
    with jr.disable():
        lowered = program.lower(jax.devices("cpu"))
        for_cpus = lowered.compile({"xla_allow_excess_precision": False})
    try:
        _assert_agree(program, compiled, for_cpus, **how)
    except AssertionError:
        _assert_agree(program, compiled, unfused(program), **how)


def _assert_agree(program, compiled, reference, keeps_roundings=True, edit=lambda values: values):
    """Another order of a float32 sum flips a rounding now and then, and a whole row follows it.

    So one draw of the values that agrees is enough. A wrong rounding shows in all of them.
    """
    least = 1
    for seed in range(_DRAWS):
        values = edit(program.values(seed))
        pairs = zip(fusable.run(compiled, values), fusable.run(reference, values), strict=True)
        shares, errors = np.transpose([compare(*pair) for pair in pairs])
        assert (errors < 0.02).all(), f"the results differ by {errors}"
        least = np.minimum(least, shares)
        if not keeps_roundings or (least < 0.02).all():
            return
    raise AssertionError(f"the results differ in these shares of their values: {least}")
