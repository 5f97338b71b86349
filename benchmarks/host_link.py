"""The transport through host memory, beside the floor that the link sets for ranks on one GPU.

Run it in tests/split_gpu/run.sh.
"""

import dataclasses
import functools
import itertools
import os
import subprocess
from importlib import resources
from typing import Any

import jax
import jax.numpy as jnp
import loops
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.tools.cli import cases
from jaxreduce._src.tools.cli.runner import Runner
from jaxreduce._src.tools.tables import format_table

MIB = 1 << 20
CODECS = ("lossless", "fp8", "q8", "q6", "q4x", "q4")
PLAIN = {"algorithm": "two_shot"}  # by default, large calls would be lossless
ROWS, COLUMNS, WHOLE = P("i"), P(None, "i"), P()
COMPILATIONS = itertools.count()


@dataclasses.dataclass(frozen=True)
class Mlps:
    """A stack of residual MLP blocks, whose compute can be set apart from its transfers."""

    layers: int
    width: int
    tokens: int
    up: P
    down: P

    def build(self) -> tuple[Any, tuple[Any, ...], Mesh]:
        """The jitted training step, its arguments, and their mesh."""
        mesh = Mesh(np.array(jax.devices()), ("i",))
        width, keys = self.width, map(jax.random.key, itertools.count())

        def place(rows: int, columns: int, spec: P) -> jax.Array:
            values = jax.random.normal(next(keys), (rows, columns), jnp.bfloat16) / rows**0.5
            return jax.device_put(values, NamedSharding(mesh, spec))

        weights = [
            (place(width, 4 * width, self.up), place(4 * width, width, self.down))
            for _ in range(self.layers)
        ]
        step = jax.jit(self.train, out_shardings=jax.tree.map(lambda w: w.sharding, weights))
        return step, (weights, place(self.tokens, width, ROWS)), mesh

    def loss(self, weights: Any, x: jax.Array) -> jax.Array:
        for up, down in weights:
            mean_square = jnp.mean(x.astype(jnp.float32) ** 2, -1, keepdims=True)
            h = jax.nn.gelu((x * jax.lax.rsqrt(mean_square).astype(x.dtype)) @ up)
            h = jax.lax.with_sharding_constraint(h, ROWS)
            x = jax.lax.with_sharding_constraint(x + h @ down, ROWS)
        return jnp.mean(x.astype(jnp.float32) ** 2)

    def train(self, weights: Any, x: jax.Array) -> Any:
        return jax.tree.map(jnp.subtract, weights, jax.grad(self.loss)(weights, x))


def flat(tree: Any) -> np.ndarray:
    return np.concatenate([np.ravel(x).astype(np.float32) for x in jax.tree.leaves(tree)])


def link_rates() -> list[float]:
    """The copy engines' bytes per microsecond: to the GPU alone, and each way at once."""
    program = resources.files("jaxreduce") / "_bin" / "link"
    return [float(rate) for rate in subprocess.check_output([str(program)], timeout=60).split()]


def sum_microseconds(size: int, calls: int, codecs: tuple[str, ...] = ()) -> list[float]:
    """Uncompressed, and with each codec."""
    runner, functions = Runner(cases.PSUM, jax.device_count(), size), []
    for variant in [
        cases.Variant(PLAIN if size > MIB else {}),
        *(cases.PSUM.variants[codec] for codec in codecs),
    ]:
        function, row = runner.ours(variant)
        assert "through host memory" in str(row.reason), row
        runner.check(function, variant.tolerance)
        functions.append(function)
    return runner.microseconds(functions, [calls] * len(functions), repeats=3)


def sums(sizes: list[int]) -> None:
    ranks, (reading, both) = jax.device_count(), link_rates()
    print(f"The link carries {reading / 1e3:.1f} GB/s to the GPU, or {both / 1e3:.1f} each way.")
    rows = []
    for size in sizes:
        written, read = ranks * size, 2 * (ranks - 1) * size
        floor = written / both + (read - written) / reading
        plain, *coded = sum_microseconds(size, max(1024 * MIB // size, 24), CODECS)
        rows.append([size >> 10, round(plain), round(floor), floor / plain])
        rows[-1] += [plain / time for time in coded]
    print(format_table(["KiB", "us", "floor us", "share", *CODECS], rows))
    print(f"4 KiB take {sum_microseconds(4 << 10, 1000)[0]:.2f} us.")


def step_microseconds(model: Mlps, *modes: dict[str, Any]) -> list[float]:
    """With peer access, and then on the host with each of these options. The results must agree."""
    step, args, mesh = model.build()
    versions = []
    with jax.set_mesh(mesh):
        for transport, options in [("peer", {}), *(("host", mode) for mode in modes)]:
            os.environ["JAXREDUCE_TRANSPORT"] = transport
            # A new value of an option that changes nothing keeps JAX from reusing an executable.
            unseen = {"xla_dump_max_hlo_modules": next(COMPILATIONS)}
            with jr.enable(**options):
                versions.append(step.lower(*args).compile(unseen))
            assert jr.explain(versions[-1]).share > 0.99
        before = flat(args[0])
        first, *others = (flat(version(*args)) - before for version in versions)
        # FP8 weights change the gradient of these random layers by about a fifth.
        errors = [np.linalg.norm(x - first) / np.linalg.norm(first) for x in others]
        assert max(errors, default=0) < 0.35, errors
        seconds = loops.seconds_in_a_loop([functools.partial(f, *args) for f in versions])
        return [1e6 * time for time in seconds]


def steps(model: Mlps) -> None:
    """On one GPU, peer access costs almost nothing, so a step with it stands for the compute."""
    (transfer,) = sum_microseconds(model.layers * 8 * model.width**2 * 2, 8)
    compute, plain, coded = step_microseconds(model, PLAIN, {"compression": "q8"})
    print(f"A step that computes for {compute:.0f} us and transfers for {transfer:.0f} us", end=" ")
    print(f"takes {plain:.0f} us, and is {plain / coded:.2f}x as fast with Q8.")

    # No gradient exists before the backward pass, which is two thirds of the compute.
    for part, wanted in (("step", transfer), ("backward pass", 1.5 * transfer)):
        model = computing_for(wanted, model, compute)
        compute, whole = step_microseconds(model, PLAIN)
        hidden = (compute + transfer - whole) / min(compute, transfer)
        print(f"If the {part} is as long as the transfer ({model.tokens} tokens), it", end=" ")
        print(f"computes for {compute:.0f} us and takes {whole:.0f} us: {hidden:.0%} is hidden.")


def fsdp_step(model: Mlps) -> None:
    codecs = "lossless", "fp8", "q8"
    modes = [{"compression": codec, "where": "all"} for codec in codecs]
    compute, plain, *coded = step_microseconds(model, PLAIN, *modes)
    speedups = ", ".join(f"{c} {plain / time:.2f}x" for c, time in zip(codecs, coded, strict=True))
    print(f"An FSDP step that computes for {compute:.0f} us takes {plain:.0f} us; {speedups}.")


def computing_for(wanted: float, model: Mlps, compute: float) -> Mlps:
    """Changes the tokens of a model whose step takes `compute` microseconds."""

    def scaled(model: Mlps, compute: float) -> Mlps:
        return dataclasses.replace(model, tokens=round(model.tokens * wanted / compute / 512) * 512)

    guess = scaled(model, compute)
    return scaled(guess, *step_microseconds(guess))


if __name__ == "__main__":
    os.environ["JAXREDUCE_TRANSPORT"] = "host"
    print(f"{jax.device_count()} x {jax.devices()[0].device_kind}, on one link; {cases.DTYPE}")
    sums([16 * MIB, 64 * MIB])
    steps(Mlps(4, 1024, 2048, WHOLE, WHOLE))
    fsdp_step(Mlps(4, 1024, 2048, ROWS, COLUMNS))
