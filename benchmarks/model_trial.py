"""One row of real_models.py: compiles a step's four versions, checks them and times them."""

import collections
import dataclasses
import functools
import math
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import loops
import no_collectives
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from model_steps import Step
from models.tensors import Tensor

import jaxreduce as jr
from jaxreduce._src.passes.hlo.measuring import session
from jaxreduce._src.tools import agreement

XLA, OURS, ALONE = "XLA's version", "jaxreduce's version", "the version without collectives"
UNFUSED = "jaxreduce's version with fuse=False"
_SAMPLES = 1 << 16  # of a rank's part of each array


@dataclasses.dataclass(frozen=True)
class Result:
    xla_uses: str
    share: float
    fused_share: float  # of the bytes, which travel beside a matmul in the same call
    memory: float  # the program's peak, over XLA's
    seconds: list[float]  # of XLA, OURS, UNFUSED and ALONE
    seconds_measuring: float
    error: float
    worst: str | None  # the array that has that error
    agrees: bool


class Trial:
    """Making one compiles most of what it needs, and runs nothing. Use it under `jax.set_mesh`."""

    def __init__(self, step: Step, mesh: Mesh, implementation: Any = None) -> None:
        self._implementation = implementation
        function, tensors = step.program(mesh.size)
        self._platform, self._tolerance = mesh.devices.flat[0].platform, step.tolerance
        types = jax.tree.map(functools.partial(type_on, mesh), tensors)
        kept = jax.tree.map(lambda x: x.sharding, types[0])

        def compile(function: Any) -> Any:
            """XLA remembers what it has autotuned, so all versions get the same matmuls."""
            jitted = jax.jit(function, donate_argnums=0, out_shardings=(kept, None))
            return jitted.lower(*types).compile(step.flags)

        self._compile_ours = functools.partial(compile, function)
        with jr.disable():
            self.versions = {
                XLA: compile(function),
                ALONE: compile(no_collectives.marked(function, self._platform)),
            }
        assert not jr.explain(self.versions[ALONE]), jr.explain(self.versions[ALONE])
        self._arguments = compile_draws(tensors, mesh)
        self._sample_state, self._sample_output = (
            _compile_sample(x, mesh) for x in self.versions[XLA].out_info
        )

    def run(self, announce: Callable[[str], None] = lambda _: None) -> Result:
        """`announce` hears what comes next, so that a hang can be laid at the right door."""
        announce("the compilation under enable")
        measuring = self.compile_ours()
        verdict = self.check(announce)
        seconds = self._seconds(announce)
        jr.check()
        uses = "threads" if self._platform == "cpu" else what_xla_uses(self.versions[XLA])
        rows = jr.explain(self.versions[OURS])
        fused = jr.Explanation(row for row in rows if "matmul" in row.fused)
        ours, theirs = (peak_bytes(self.versions[name]) for name in (OURS, XLA))
        figures = rows.share, fused.total_bytes / rows.total_bytes, ours / theirs
        return Result(
            uses, *figures, seconds, measuring, verdict.error, verdict.leaf, verdict.agrees
        )

    def compile_ours(self) -> float:
        """It times kernels, so the devices must be idle. Returns the seconds that this took."""
        durations = collections.Counter[str]()
        jax.monitoring.register_event_duration_secs_listener(
            lambda event, duration_secs, **_: durations.update({event: duration_secs})
        )
        with jr.enable(implementation=self._implementation):
            self.versions[OURS] = self._compile_ours()
        seconds = durations[session.EVENT]
        with jr.enable(implementation=self._implementation, fuse=False):
            self.versions[UNFUSED] = self._compile_ours()
        return seconds

    def check(self, announce: Callable[[str], None] = lambda _: None) -> agreement.Verdict:
        """Judges the output, and the change of each array in the state."""
        results = {}
        for name in self.versions:
            announce(name)
            before, results[name] = self._first_step(name)
        is_finite = all(np.isfinite(x).all() for x in jax.tree.leaves(results[ALONE]))
        assert is_finite and results[ALONE]["output"].any(), f"{ALONE} runs on zeros or NaNs"
        verdict = agreement.judge(before, results[XLA], results[OURS])
        return dataclasses.replace(verdict, tolerance=self._tolerance)

    def _first_step(self, name: str) -> Any:
        """Samples of the state before it, and of its results."""
        args = self._arguments()
        before = jax.device_get(self._sample_state(args[0]))
        state, output = jax.block_until_ready(self.versions[name](*jax.block_until_ready(args)))
        after = {"state": self._sample_state(state), "output": self._sample_output(output)}
        return before, jax.device_get(after)

    def _seconds(self, announce: Callable[[str], None]) -> list[float]:
        args = list(jax.block_until_ready(self._arguments()))
        announce_once = functools.lru_cache(1)(announce)  # for each loop

        def advance(name: str) -> Any:
            announce_once(f"a loop of {name}")
            args[0], output = self.versions[name](*args)
            return output

        return loops.seconds_in_a_loop(
            [functools.partial(advance, x) for x in (XLA, OURS, UNFUSED, ALONE)]
        )


def what_xla_uses(compiled: Any) -> str:
    """On GPUs."""
    own = len(re.findall(r" fusion(?:-start)?\(.*__triton_collective", compiled.as_text()))
    return "NCCL" if not own else "own kernels" if own == len(jr.explain(compiled)) else "both"


def peak_bytes(compiled: Any) -> int:
    sizes = compiled.memory_analysis()
    results = sizes.output_size_in_bytes - sizes.alias_size_in_bytes
    return sizes.argument_size_in_bytes + sizes.temp_size_in_bytes + results


def type_on(mesh: Mesh, x: Tensor) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, x.spec))


def compile_draws(tensors: Any, mesh: Mesh) -> Callable[[], Any]:
    """It gives the same arrays at each call. The largest states would not fit on a GPU twice."""
    leaves, structure = jax.tree.flatten(tensors)
    draws = {x: _compile_draw(x, mesh) for x in dict.fromkeys(leaves)}
    return lambda: jax.tree.unflatten(
        structure, [draws[x](np.uint32(seed)) for seed, x in enumerate(leaves)]
    )


def _compile_draw(x: Tensor, mesh: Mesh) -> Any:
    """All layers share it, so it costs far less than a program for the whole model."""

    def draw(seed: jax.Array) -> jax.Array:
        if x.low == x.high:
            return jnp.full(x.shape, x.low, x.dtype)
        values = jax.random.uniform(jax.random.key(seed), x.shape, jnp.float32, x.low, x.high)
        return values.astype(x.dtype)

    jitted = jax.jit(draw, in_shardings=P(), out_shardings=NamedSharding(mesh, x.spec))
    return jitted.lower(np.uint32(0)).compile()


def _compile_sample(types: Any, mesh: Mesh) -> Any:
    """Values from all over each rank's part. The host would need minutes for whole states."""

    def sample(x: jax.Array) -> jax.Array:
        stride = x.size // _SAMPLES + 1
        while math.gcd(stride, x.size) > 1:  # or it would skip whole columns
            stride += 1
        return x.ravel()[::stride]

    sharded = jax.shard_map(
        functools.partial(jax.tree.map, sample),
        in_specs=(jax.tree.map(lambda x: x.sharding.spec, types),),
        out_specs=P(mesh.axis_names),
        check_vma=False,
    )
    return jax.jit(sharded).lower(types).compile()
