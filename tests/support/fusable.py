"""Programs with a collective beside a matmul. What XLA computes on CPUs is the reference."""

import contextlib
import dataclasses
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import CAN_COMPILE_FOR_GPUS, ON_GPU, ON_HOPPER, assert_same_bits, make_mesh
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo.early import fusing
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.late.finding import WITH_A_MATMUL

GATHER, SCATTER, SUM = "all_gather", "psum_scatter", "psum"  # as `explain` names them
_FOR_GPUS = {"xla_gpu_autotune_level": 0, "xla_allow_excess_precision": False}


class Input(NamedTuple):
    shape: Sequence[int]
    spec: P
    dtype: Any = jnp.bfloat16


@dataclasses.dataclass(frozen=True)
class Program:
    """Its inputs are mostly zeros and ones, so that no sum needs rounding in any order."""

    function: Callable[..., Any]
    inputs: Sequence[Input]
    outputs: Any  # their specs
    is_manual: bool = True  # whether `function` is the body of a shard_map
    axes: dict[str, int] = dataclasses.field(default_factory=lambda: {"i": 4})
    density: float = 1 / 4  # the share of values that are not zero
    largest: int = 1
    least_bytes: int = 1024  # of a large collective; the pass would leave such programs alone

    @property
    def devices(self):
        return math.prod(self.axes.values())

    def mesh(self, devices):
        grid = np.reshape(devices[: self.devices], [*self.axes.values()])
        return Mesh(grid, tuple(self.axes))

    def values(self):
        """The float32 ones are no integers, but a cast to 16 bits makes them so."""
        rng = np.random.default_rng(0)

        def draw(shape, _, dtype):
            x = rng.integers(1, self.largest + 1, shape) * rng.choice([-1, 1], shape)
            x *= rng.random(shape) < self.density
            return (x * (1 + 2**-13) if dtype == jnp.float32 else x).astype(dtype)

        return [draw(*x) for x in self.inputs]

    def lower(self, devices):
        mesh, specs = self.mesh(devices), tuple(x.spec for x in self.inputs)
        function = self.function
        if self.is_manual:
            function = jax.shard_map(
                function, mesh=mesh, in_specs=specs, out_specs=self.outputs, check_vma=False
            )
        ins, outs = jax.tree.map(lambda x: NamedSharding(mesh, x), (specs, self.outputs))
        jitted = jax.jit(
            lambda *xs: function(*xs), in_shardings=ins, out_shardings=outs, keep_unused=True
        )
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jax.enable_x64(False):
            return jitted.lower(*(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in self.inputs))

    def reference(self, values):
        with jr.disable():
            lowered = self.lower(jax.devices("cpu"))
            return run(lowered.compile({"xla_allow_excess_precision": False}), values)


class Outcome(NamedTuple):
    """What the pass has made of a program."""

    compiled: Any
    fused: list[str]  # the sorted operations that run beside a matmul
    gathers: int  # fused or not
    reasons: str  # those of all near misses


def run(compiled, values):
    """Each result, with the devices' shards stacked. So copies are compared too."""
    results = compiled(*jax.device_put(values, [*compiled.input_shardings[0]]))
    return [
        np.stack([x.data for x in sorted(y.addressable_shards, key=lambda x: x.device.id)])
        for y in jax.tree.leaves(results)
    ]


def assert_right(program, compiled):
    values = program.values()
    for actual, expected in zip(run(compiled, values), program.reference(values), strict=True):
        assert expected.any()
        assert_same_bits(actual + actual.dtype.type(0), expected + expected.dtype.type(0))  # no -0


def on_gpus(program, **options):
    with jr.enable(implementation="native", **options):
        compiled = program.lower(jax.devices()).compile(_FOR_GPUS)
    rows = jr.explain(compiled)
    return Outcome(
        compiled,
        sorted(row.operation for row in rows if "matmul" in row.fused),
        sum(row.shape.count("[") for row in rows if row.operation == GATHER),
        "; ".join(row.reason for row in rows if " fused: " in (row.reason or "")),
    )


def _with_row_major_results(serialized):
    """Layouts mean nothing yet, and Shardy refuses a result with another."""
    module = Module(serialized)
    module._stage = "test"  # for names that the early stage has not used
    for x in module.entry.instructions:
        if x.opcode == "copy" or x.id == module.entry.root.id:
            for shape in shapes.parts(x.shape):
                shape.CopyFrom(shapes.row_major(shape.element_type, shape.dimensions))
    module.entry.is_edited = True
    return module.serialize()


def on_the_emulator(program, **options):
    from emulator import transplanting

    serialized = transplanting.after_early_stage(
        program.lower, program.devices, implementation="native", **options
    )
    body = transplanting.as_function(_with_row_major_results(serialized))
    flat = dataclasses.replace(
        program,
        function=lambda *xs: tuple(body(*xs)),
        outputs=tuple(jax.tree.leaves(program.outputs)),
        is_manual=True,
    )
    with jr.enable():  # which gives the fused calls their prologues
        compiled = flat.lower(jax.devices()).compile({"xla_allow_excess_precision": False})
    found = [x for c in Module(serialized).reachable() for x in c.instructions]
    operations = {PREFIX + name: spec.function for spec, name in WITH_A_MATMUL.items()}
    fused = sorted(filter(None, (operations.get(x.custom_call_target) for x in found)))
    return Outcome(
        compiled,
        fused,
        fused.count(GATHER) + sum(x.opcode == "all-gather" for x in found),
        "; ".join(reason for x in found for reason in fusing.near_misses(x)),
    )


@contextlib.contextmanager
def at_any_size(least_bytes=Program.least_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fusing, "LEAST_BYTES", least_bytes)
        patch.setattr(fusing, "_MOST_SMALL_BYTES", min(least_bytes, fusing._MOST_SMALL_BYTES))
        yield


def compile_fused(program, **options):
    make_mesh(**program.axes)  # which skips the test if there are too few devices
    with at_any_size(program.least_bytes):
        return (on_gpus if ON_GPU else on_the_emulator)(program, **options)


can_fuse = pytest.mark.skipif(
    not (ON_HOPPER or (CAN_COMPILE_FOR_GPUS and os.environ.get("EMULATOR_ARCHITECTURE") == "90")),
    reason="needs an sm_90 GPU, or the emulator's target `fusing`",
)
