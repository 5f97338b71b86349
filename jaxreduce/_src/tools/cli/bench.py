"""`python -m jaxreduce bench`."""

import argparse
import dataclasses
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from tqdm import tqdm

import jaxreduce as jr
from jaxreduce._src.runtime import tuning
from jaxreduce._src.tools import tables
from jaxreduce._src.tools.cli import cases, plot
from jaxreduce._src.tools.cli.cases import Case
from jaxreduce._src.tools.cli.runner import Runner, xla_collectives_run


@dataclasses.dataclass(frozen=True)
class Result:
    operation: str
    variant: str
    ranks: int
    processes: int  # that a group spans
    bytes: int  # of a rank's operand
    implementation: str
    microseconds: float
    bus_gb_per_s: float | None
    xla_microseconds: float | None  # None where XLA's collectives can't run
    xla_bus_gb_per_s: float | None
    speedup: float | None


def run(args: argparse.Namespace) -> int:
    if args.plot:
        plot.check(args.plot)
        if args.save and args.save.resolve() == args.plot.resolve():
            raise ValueError("--save and --plot name the same file")
    earlier = _earlier_entries(args.save) if args.save else []
    grid = list(_grid(args))
    if args.save and not any(case.name in tuning.OPERATIONS for case, _, _ in grid):
        raise ValueError(
            f"--save needs a run of one of {tuning.OPERATIONS}, on two or more devices"
        )
    results: list[Result] = []
    try:
        for case, ranks, size in (bar := tqdm(grid, leave=False, disable=jax.process_index() > 0)):
            bar.set_description(f"{case.name}, {ranks} ranks")
            results += _measure(case, ranks, size, args.quick)
    finally:  # what was measured before a failure is still worth seeing
        if results and jax.process_index() == 0:
            print(_as_json(results) if args.json else _as_table(results))
    if args.plot and jax.process_index() == 0:
        plot.draw(results, _conditions(), args.plot)
    if args.save and jax.process_index() == 0:
        entries = {entry.key: entry for entry in [*earlier, *_entries(results)]}
        draft = args.save.with_name(args.save.name + ".part")
        draft.write_text(tuning.Tuning(jax.devices()[0].device_kind, [*entries.values()]).to_json())
        draft.replace(args.save)
    return 0


def _grid(args: argparse.Namespace) -> Iterator[tuple[Case, int, int]]:
    devices, several = jax.device_count(), jax.process_count() > 1
    possible = [n for n in range(2, devices + 1) if not (several and devices % n)]
    if unfit := set(args.ranks or ()) - set(possible):
        raise ValueError(f"--ranks takes {possible} on these {devices} devices, not {min(unfit)}")
    usual = [n for n in possible if n == devices or (n.bit_count() == 1 and not args.quick)]
    on_gpu = jax.default_backend() == "gpu"
    sizes = [4 << 10, 1 << 20] if args.quick else [4**k << 12 for k in range(8 if on_gpu else 6)]
    for case in cases.CASES:
        if args.operations and case.name not in args.operations:
            continue
        most = (
            0 if case.name == "barrier" else 256 << 10 if case.multiplies and not on_gpu else 2**40
        )
        for ranks in dict.fromkeys(args.ranks or usual) if case.collective else [1]:
            for size in dict.fromkeys(args.sizes or [s for s in sizes if s <= most] or sizes[:1]):
                yield case, ranks, size


def _measure(case: Case, ranks: int, size: int, quick: bool) -> Iterator[Result]:
    runner = Runner(case, ranks, size)
    ours = {label: runner.ours(variant) for label, variant in case.variants.items()}
    for label, (function, _) in ours.items():
        runner.check(function, case.variants[label].tolerance)
    functions = [function for function, _ in ours.values()]
    if compares := xla_collectives_run() or not case.collective:
        runner.check(case.theirs)
        functions.append(case.theirs)
    # Enough calls that the start of a program hardly counts. Every process makes as many.
    most, budget = (100, 256 << 20) if jax.default_backend() == "gpu" else (16, 4 << 20)
    calls = min(max(budget // size, 1), most)
    # The fallback's codec is slow to compile, and each call of it takes many kernels.
    counts = [
        max(calls // 8, 1) if row.codec and row.implementation != "native" else calls
        for _, row in ours.values()
    ]
    times = runner.microseconds(functions, counts + [calls] * compares, repeats=3 if quick else 9)
    theirs = times.pop() if compares else None

    def bandwidth(microseconds: float | None) -> float | None:
        moved = case.bus_bytes and case.bus_bytes(runner.size, ranks)
        return moved / microseconds / 1e3 if moved and microseconds else None

    processes = len({device.process_index for device in runner.mesh.devices[0]})
    for (label, (_, row)), time in zip(ours.items(), times, strict=True):
        yield Result(
            *(case.name, label, ranks, processes, runner.size, row.implementation),
            *(time, bandwidth(time), theirs, bandwidth(theirs), theirs and theirs / time),
        )


def _conditions() -> str:
    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    sharing = "" if xla_collectives_run() else " that share a GPU, so without NCCL"
    return f"jaxreduce {jr.__version__}, jax {jax.__version__}; {cases.DTYPE} on {devices}{sharing}"


def _as_json(results: Sequence[Result]) -> str:
    rows = [dataclasses.asdict(result) for result in results]
    return json.dumps({"conditions": _conditions(), "results": rows}, indent=1)


def _as_table(results: Sequence[Result]) -> str:
    header = ["operation", "", "ranks", "processes", "bytes", "runs", "us", "bus GB/s"]
    header += ["XLA us", "XLA bus GB/s", "speedup"]
    return f"{_conditions()}\n{tables.format_table(header, map(dataclasses.astuple, results))}"


def _earlier_entries(path: Path) -> Sequence[tuning.Entry]:
    """A file keeps what this run doesn't measure again. Any other is not ours to overwrite."""
    if not path.exists() or path.stat().st_size == 0:
        return []
    earlier = tuning.read(path)
    if reason := earlier.why_not_for(jax.devices()[0]):
        raise ValueError(f"--save would overwrite {path}, but {reason}")
    return earlier.entries


def _entries(results: Sequence[Result]) -> Iterator[tuning.Entry]:
    times: dict[tuple[str, int, int, int], dict[str, float]] = {}
    for r in results:
        if r.operation in tuning.OPERATIONS:
            cell = times.setdefault((r.operation, r.ranks, r.processes, r.bytes), {})
            if (name := r.variant or "two_shot") in tuning.CANDIDATES and r.implementation != "xla":
                cell[name] = r.microseconds
            if r.xla_microseconds:
                cell["xla"] = r.xla_microseconds
    for key, cell in times.items():
        if cell:
            yield tuning.Entry(*key, sorted(cell, key=cell.__getitem__))
