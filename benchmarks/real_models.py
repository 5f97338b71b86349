"""Steps of language models: in XLA, under `jr.enable` fused and not, and with no collectives.

Each row comes from a process of its own, because a collective of XLA's can wait forever. Several
of them compile at once. Then they take turns to compile under `enable`, and to be timed.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import model_steps
import numpy as np
from jax.sharding import Mesh
from model_steps import OVER_PCIE, STEPS, Inference, Step
from model_trial import Result, Trial
from posing import SPLIT_GPU

# The largest sum that XLA's own kernels are known to finish in a model on a split GPU.
OWN_KERNELS_WORK_UP_TO = 64 << 10
COLUMNS = {
    **{"step": 15, "ranks": 5, "XLA uses": 11, "XLA us": 8, "ours us": 8, "speedup": 7, "share": 5},
    **{"no collectives us": 17, "most to gain": 12, "unfused us": 10, "over it": 7, "fused": 5},
    **{"hidden": 6, "memory": 6, "measuring s": 11, "error": 7},
}
COMPILED = "compiled"


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    ranks: int

    @classmethod
    def parse(cls, text: str) -> "Row":
        name, _, ranks = text.partition(":")
        if name not in STEPS or (ranks or "4") not in ("2", "4", "8"):
            raise argparse.ArgumentTypeError(f"{text} is not STEP, or STEP:2, STEP:4 or STEP:8")
        return cls(name, int(ranks or 4))

    def step(self, options: argparse.Namespace) -> Step:
        step = model_steps.tiny(STEPS[self.name]) if options.tiny else STEPS[self.name]
        model = dataclasses.replace(step.model, layers=options.layers or step.model.layers)
        model = model.shard(options.shard)
        model.shard(step.mesh_shape(self.ranks)[1])  # which raises if the ranks can't divide it
        return dataclasses.replace(step, model=model)


DEFAULT_ROWS = [Row(name, 2) for name in STEPS if name.startswith("decode")]
DEFAULT_ROWS += [Row(name, 4) for name in STEPS if name not in OVER_PCIE]


def work(row: Row, options: argparse.Namespace) -> None:
    """Tells its parent each stage that it begins, and last its result. An alarm ends a hang."""

    def tell(message: Any) -> None:
        print(f"\n{json.dumps({'message': message})}", flush=True)

    signal.alarm(options.compile_limit)
    jax.config.update("jax_num_cpu_devices", row.ranks)
    if jax.device_count() < row.ranks:
        sys.exit(f"{row.name} needs {row.ranks} devices. With one GPU, pass --split.")
    step, devices = row.step(options), np.array(jax.devices()[: row.ranks])
    mesh = Mesh(devices.reshape(step.mesh_shape(row.ranks)), ("data", "model"))
    with jax.set_mesh(mesh):
        trial = Trial(step, mesh, "native" if options.native else None)
        signal.alarm(0)
        tell(COMPILED)
        input()

        def begin(stage: str) -> None:
            signal.alarm(options.limit)
            tell(stage)

        tell(dataclasses.asdict(trial.run(begin)))


class Worker:
    """The parent's end of `work`."""

    def __init__(self, row: Row, options: argparse.Namespace, argv: Sequence[str]) -> None:
        self.row, self._stage = row, "compiling"
        command = [sys.executable, __file__, *argv, f"--work={row.name}:{row.ranks}"]
        defaults = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        defaults["JAXREDUCE_TIMEOUT"] = str(options.limit / 4)  # so that a stall of ours says so
        if options.split:
            step, limit = row.step(options), OWN_KERNELS_WORK_UP_TO * (row.ranks <= 4)
            fits = isinstance(step, Inference) and step.bytes_in_a_sum <= limit
            command = [str(SPLIT_GPU), str(row.ranks), *command]
            defaults |= {"NVLINK": "1" if fits else "", "NCCL_MAX_CTAS": "32"}
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=defaults | os.environ | {"PYTHON": sys.executable},
        )

    def wait_until_compiled(self) -> None:
        any(message == COMPILED for message in self._messages())

    def measure(self) -> Result | str:
        """Its result, or why there is none. The process has ended then, and freed its devices."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as turn:
            turn.write("\n")
        result = None
        for message in self._messages():
            if isinstance(message, dict):
                result = Result(**message)
            else:
                self._stage = message
        status = self._process.wait()
        if status in (-signal.SIGALRM, 128 + signal.SIGALRM):  # the second is a shell's report
            return result or f"hung in {self._stage}"
        return result or f"failed in {self._stage}, with status {status}"

    def _messages(self) -> Iterator[Any]:
        assert self._process.stdout
        for line in self._process.stdout:
            if line.startswith('{"message"'):
                yield json.loads(line)["message"]
            elif line.strip():
                print(line, end="", file=sys.stderr)


def line_of(*cells: Any) -> str:
    name, *others = (str(cell).rjust(n) for cell, n in zip(cells, COLUMNS.values(), strict=False))
    return "  ".join([name.strip().ljust(COLUMNS["step"]), *others])


def cells_of(result: Result) -> list[str]:
    theirs, ours, unfused, alone = (1e6 * seconds for seconds in result.seconds)
    return [
        *(result.xla_uses, f"{theirs:,.0f}", f"{ours:,.0f}", f"{theirs / ours:.2f}x"),
        *(f"{result.share:.0%}", f"{alone:,.0f}", f"{theirs / alone:.2f}x"),
        *(f"{unfused:,.0f}", f"{unfused / ours:.2f}x", f"{result.fused_share:.0%}"),
        *(f"{(unfused - ours) / (unfused - alone):.0%}", f"{result.memory:.2f}x"),
        f"{result.seconds_measuring:.1f}",
        f"{result.error:.1e}" + ("" if result.agrees else f" DISAGREES in {result.worst}"),
    ]


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"Steps: {', '.join(STEPS)}.")
    add = parser.add_argument
    add("rows", nargs="*", type=Row.parse, default=DEFAULT_ROWS, metavar="STEP[:RANKS]")
    add("--split", action="store_true", help="puts all ranks on one GPU; NVLINK=1 forces that mode")
    add("--native", action="store_true", help="leaves no collective to XLA, however fast that is")
    add("--shard", type=int, default=1, help="as if the model lay on this many times the ranks")
    add("--layers", type=int, help="in place of each step's own number")
    add("--tiny", action="store_true", help="sizes for CPUs")
    add("--jobs", type=int, default=8, help="how many rows compile and autotune at once")
    add("--compile-limit", type=int, default=300, help="seconds for a row's compilations")
    add("--limit", type=int, default=90, help="seconds for each later stage of a row")
    add("--work", type=Row.parse, help=argparse.SUPPRESS)
    options = parser.parse_args(argv)
    for name in ("shard", "layers", "jobs", "compile_limit", "limit"):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    for row in options.rows:
        try:
            row.step(options)
        except ValueError as error:
            parser.error(f"{row.name} can't have {row.ranks} ranks and that --shard: {error}")
    return options


def main(argv: Sequence[str]) -> bool:
    """Whether every row has a result that agrees with XLA's."""
    options = parse(argv)
    if options.work:
        work(options.work, options)
        os._exit(0)  # closing the devices would keep the next row waiting
    print(f"jax {jax.__version__}\n{line_of(*COLUMNS)}", flush=True)
    is_good = True
    for first in range(0, len(options.rows), options.jobs):
        workers = [Worker(row, options, argv) for row in options.rows[first:][: options.jobs]]
        for worker in workers:  # autotuning would disturb another's timing
            worker.wait_until_compiled()
        for worker in workers:
            result = worker.measure()
            cells = [result] if isinstance(result, str) else cells_of(result)
            print(line_of(worker.row.name, worker.row.ranks, *cells), flush=True)
            is_good &= isinstance(result, Result) and result.agrees
    return is_good


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:]) else 1)
