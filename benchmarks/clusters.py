"""A training step whose groups span hosts: in XLA, and under `jr.enable` with each codec."""

import argparse
import dataclasses
import functools
import statistics
import time
from typing import Any

import jax
import jax.numpy as jnp
import model_steps
import model_trial
import numpy as np
import optax
import posing
from jax.experimental import multihost_utils
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from models.llama import Llama
from models.tensors import integers

import jaxreduce as jr
from jaxreduce._src.tools import tables

# TinyLlama's widths, with a quarter of its vocabulary.
MODEL = Llama(4, width=2048, heads=32, kv_heads=4, head_width=64, hidden=5632, vocabulary=8192)
STEP = model_steps.Training(MODEL, batch=1, tokens=1024, flags=model_steps.TUNED)
# The options of `enable`, and the relative L2 error that the gradients may have with them.
VERSIONS: dict[str, tuple[dict[str, Any], float]] = {
    "none": ({}, 0.02),
    "q8": ({"compression": "q8", "where": "all"}, 0.05),
    "fp8": ({"compression": "fp8", "where": "all"}, 0.2),
    "q4+q8": ({"compression": "q4", "where": "gradients", "forward_compression": "q8"}, 0.25),
}
LAYOUTS = ("fsdp", "dp-fsdp")  # in the second, each host has all the weights
HEADER = ["layout", "codec", "ms a step", "speedup", "MiB between hosts", "error"]
ROUNDS = 5


def program(step: model_steps.Training, mesh: Mesh) -> tuple[Any, Any]:
    """The jitted step, and the `Tensor`s of its arguments."""
    function, (state, _) = step.program(mesh.size)
    shape = mesh.shape["replica"], step.batch * mesh.shape["data"], step.tokens + 1
    tokens = integers(shape, P("replica", "data"), 0, step.model.vocabulary)
    kept = jax.tree.map(lambda x: model_trial.type_on(mesh, x).sharding, state)
    return jax.jit(function, donate_argnums=0, out_shardings=(kept, None)), (state, tokens)


def mesh_of(layout: str, devices: Any, hosts: int) -> Mesh:
    shape = hosts if layout == "dp-fsdp" else 1, -1, 1
    return Mesh(np.reshape(devices, shape), ("replica", "data", "model"))


def compile_step(step: model_steps.Training, mesh: Mesh) -> Any:
    jitted, tensors = program(step, mesh)
    types = jax.tree.map(functools.partial(model_trial.type_on, mesh), tensors)
    is_gpu = mesh.devices.flat[0].platform == "gpu"
    return jitted.lower(*types).compile(step.flags if is_gpu else None)


@jax.jit
def error_of(actual: Any, expected: Any) -> jax.Array:
    return optax.tree.norm(optax.tree.sub(actual, expected)) / optax.tree.norm(expected)


def mib_between_hosts(rows: Any) -> int | None:
    return sum(x.bytes_between_hosts * (x.count or 1) for x in rows) >> 20 or None


def compare(layout: str, step: model_steps.Training, codecs: list[str], mesh: Mesh) -> list[Any]:
    compiled = {"XLA": compile_step(step, mesh)}
    for name in codecs:
        with jr.enable(**VERSIONS[name][0]):
            compiled[name] = compile_step(step, mesh)
    draw = model_trial.compile_draws(program(step, mesh)[1], mesh)

    def gradients(name: str) -> Any:
        """After one step, Adam's first moment is a multiple of them."""
        state, loss = compiled[name](*draw())
        assert jnp.isfinite(loss), name
        return optax.tree.get(state["optimizer"], "mu")

    expected = gradients("XLA")
    errors = {name: float(error_of(gradients(name), expected)) for name in compiled}
    assert all(errors[name] <= VERSIONS[name][1] for name in codecs), errors

    (state, tokens), seconds = draw(), {name: list[float]() for name in compiled}
    for _ in range(1 + ROUNDS):
        for name, version in compiled.items():
            multihost_utils.sync_global_devices(name)
            start = time.perf_counter()
            state, _ = jax.block_until_ready(version(state, tokens))
            seconds[name].append(time.perf_counter() - start)
    jr.check()
    medians = {name: statistics.median(times[1:]) for name, times in seconds.items()}

    def row(name: str) -> list[Any]:
        crossing = mib_between_hosts(jr.explain(compiled[name]))
        times = f"{1e3 * medians[name]:,.0f}", f"{medians['XLA'] / medians[name]:.2f}x"
        return [layout, name, *times, crossing, f"{errors[name]:.1%}"]

    return [*map(row, compiled)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--codecs", nargs="+", choices=VERSIONS, default=[*VERSIONS])
    parser.add_argument("--tiny", action="store_true", help="sizes for CPUs")
    posing.add_arguments(parser)
    options = parser.parse_args()
    posing.join(options)
    step = STEP
    if options.tiny:
        model = dataclasses.replace(MODEL, layers=1, width=512, heads=4, hidden=1024, vocabulary=64)
        step = dataclasses.replace(STEP, model=model, tokens=16)
    for layout in options.layouts:
        with jax.set_mesh(mesh := mesh_of(layout, jax.devices(), jax.process_count())):
            rows = compare(layout, step, options.codecs, mesh)
        if jax.process_index() == 0:
            print(f"jax {jax.__version__}\n{tables.format_table(HEADER, rows)}", flush=True)


if __name__ == "__main__":
    main()
