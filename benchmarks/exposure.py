"""How many bytes of a step's transfers have no matmul beside them, without and with fusing.

It compiles for four H100s that need not exist, and runs nothing. That takes JAX's CUDA plugin.
"""

import argparse
import functools
import importlib
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import model_trial
import pytest
from jax.sharding import Mesh
from model_steps import STEPS

import jaxreduce as jr
from jaxreduce._src.passes.hlo.early import fusing
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.measuring.programs import module_of
from jaxreduce._src.passes.hlo.schedule import hiding, work
from jaxreduce._src.tools import explain_compiled, tables

HEADER = ["step", "MiB sent", "with fusing", "exposed", "left", "gone", "memory", "compilation"]


def exposed(computation: Computation, runs: int = 1) -> Iterator[tuple[int, bool]]:
    """The bytes of each such call in a run, and whether it feeds or follows a matmul."""
    module, order = computation.module, computation.instructions
    ends = {id: order.index(done) for id, done in work.dones_by_start(computation).items()}
    for i, x in enumerate(order):
        if x.opcode == "while":
            yield from exposed(module.callees(x)[0], runs * (module.trip_count(x) or 1))
        elif not any(hiding.is_matmul(computation, y) for y in order[i : ends.get(x.id, i + 1)]):
            for home, call in _calls(computation, x):
                size = explain_compiled.of_a_call(home, call, runs).bytes_sent or 0
                yield runs * size, bool(fusing.near_misses(call))


def _calls(computation: Computation, x: Message) -> Iterator[tuple[Computation, Message]]:
    if finding.communicates(x):
        yield computation, x
    for callee in computation.module.callees(x) if x.opcode in ("async-start", "call") else ():
        for y in callee.instructions:
            yield from _calls(callee, y)


def compare(name: str, compile: Callable[[], Any], rounds: int) -> list[Any]:
    """A row of the table. Memory and time are relative to XLA's."""
    with jr.enable(implementation="native", fuse=False):
        unfused = compile()
    versions, ratios = {}, []
    for _ in range(rounds):
        seconds = []
        for is_ours in (False, True):
            jax.clear_caches()
            start = time.perf_counter()
            with jr.enable(implementation="native") if is_ours else jr.disable():
                versions[is_ours] = compile()
            seconds.append(time.perf_counter() - start)
        ratios.append(seconds[1] / seconds[0])
    theirs, ours = versions.values()
    after = [*exposed(module_of(ours).entry)]
    left, elsewhere = (sum(size for size, is_near in after if is_near == x) for x in (True, False))
    before = sum(size for size, _ in exposed(module_of(unfused).entry)) - elsewhere
    sizes = jr.explain(unfused).total_bytes, jr.explain(ours).total_bytes, before, left
    memory = model_trial.peak_bytes(ours) / model_trial.peak_bytes(theirs)
    figures = f"{1 - left / before:.0%}", f"{memory:.2f}x", f"{statistics.median(ratios):.2f}x"
    return [name, *(size >> 20 for size in sizes), *figures]


def compiler_of(name: str, devices: Any) -> Callable[[], Any]:
    step = STEPS[name]
    mesh = Mesh(devices.reshape(step.mesh_shape(devices.size)), ("data", "model"))
    function, tensors = step.program(mesh.size)
    types = jax.tree.map(functools.partial(model_trial.type_on, mesh), tensors)
    kept = jax.tree.map(lambda x: x.sharding, types[0])

    def compile() -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            jitted = jax.jit(function, donate_argnums=0, out_shardings=(kept, None))
            return jitted.lower(*types).compile(step.flags)

    return compile


def absent_gpus(patch: pytest.MonkeyPatch, count: int = 4, hosts: int = 1) -> Any:
    patch.setenv("JAXREDUCE_MEASURE", "0")
    patch.syspath_prepend(Path(__file__).parents[1] / "tests" / "support")
    jax.config.update("jax_platforms", "cpu")
    jax.devices()  # before any handler is registered
    return importlib.import_module("absent_gpus").pretend(patch, count=count, hosts=hosts).devices


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="*", default=["prefill", "tp", "fsdp", "fsdp-tp"])
    parser.add_argument("--rounds", type=int, default=3, help="of timed compilations")
    options = parser.parse_args()
    devices = absent_gpus(pytest.MonkeyPatch())
    rows = [compare(name, compiler_of(name, devices), options.rounds) for name in options.steps]
    print(f"jax {jax.__version__}\n{tables.format_table(HEADER, rows)}")


if __name__ == "__main__":
    main()
