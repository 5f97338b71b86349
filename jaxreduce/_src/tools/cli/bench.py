"""`python -m jaxreduce bench`."""

import argparse
import dataclasses
import json
import os
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from tqdm import tqdm

import jaxreduce as jr
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning.plans import ON_HOST
from jaxreduce._src.runtime import tuning
from jaxreduce._src.tools import tables
from jaxreduce._src.tools.cli import cases, output, plot
from jaxreduce._src.tools.cli.cases import Case
from jaxreduce._src.tools.cli.runner import Runner, variants_of, xla_collectives_run

_ONE_DEVICE = "A collective needs two devices, and JAX has one."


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


def check_files(args: argparse.Namespace) -> None:
    """Needs no devices, so a process can fail before the others wait for it."""
    if args.plot:
        plot.check(args.plot)
        if args.save and args.save.resolve() == args.plot.resolve():
            raise ValueError("--save and --plot name the same file")
    if args.save:
        _saved(args.save)


def run(args: argparse.Namespace) -> int:
    grid = list(_grid(args))
    _check(grid, args)
    reports = jax.process_index() == 0
    results: list[Result] = []
    try:
        with tqdm(grid, leave=False, disable=not (reports and sys.stderr.isatty())) as bar:
            for case, ranks, size in bar:
                bar.set_description(f"{case.name}, {ranks} ranks")
                with case.with_its_dtype():
                    results += _measure(case, ranks, size, args.quick)
        if args.save and reports:
            _save(results, args.save)
        if args.plot and reports:
            plot.draw(results, _conditions(), args.plot)
    finally:  # what was measured before a failure is still worth seeing
        if results and reports:
            print(_as_json(results) if args.json else _as_table(results))
    return 0


def _check(grid: Sequence[tuple[Case, int, int]], args: argparse.Namespace) -> None:
    measured = {case.name for case, _, _ in grid}
    if not measured:
        raise ValueError(f"there is nothing to measure. {_ONE_DEVICE}")
    if args.save:
        if measured.isdisjoint(tuning.OPERATIONS):
            names = ", ".join(tuning.OPERATIONS)
            raise ValueError(f"--save needs a run of one of {names}, on two or more devices")
        _earlier_entries(args.save)
    # The host holds every rank's operand as it was drawn, as it is passed, and as it is expected.
    _, ranks, size = max(grid, key=lambda cell: cell[1] * cell[2])
    if 3 * ranks * size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(
            f"--sizes of {size:,} bytes on {ranks} rank(s) needs more than this host's "
            f"{memory >> 30} GiB of memory"
        )
    if left_out := measured ^ set(args.operations or (case.name for case in cases.CASES)):
        note = f"there is nothing to measure for {len(left_out)} operation(s). {_ONE_DEVICE}"
        print(f"jaxreduce bench: {note}", file=sys.stderr)


def _grid(args: argparse.Namespace) -> Iterator[tuple[Case, int, int]]:
    devices, several = jax.device_count(), jax.process_count() > 1
    possible = [n for n in range(2, devices + 1) if not (several and devices % n)]
    if args.ranks and not possible:
        raise ValueError(f"there is nothing to measure for --ranks. {_ONE_DEVICE}")
    if unfit := set(args.ranks or ()) - set(possible):
        fitting = f"a divisor of {devices}" if several else f"2 to {devices}"
        raise ValueError(f"--ranks takes {fitting} on these {devices} devices, not {min(unfit)}")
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
    ours = {label: runner.ours(variant) for label, variant in variants_of(case, ranks).items()}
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
        if label == codecs.LOSSLESS and not row.codec:
            continue  # it sent plain bytes
        if ON_HOST in (row.reason or "") and label != "host":
            label = f"host {label}".strip()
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
    header = ["operation", "variant", "ranks", "processes", "bytes", "runs", "us", "bus GB/s"]
    header += ["XLA us", "XLA bus GB/s", "speedup"]
    return f"{_conditions()}\n{tables.format_table(header, map(dataclasses.astuple, results))}"


def _saved(path: Path) -> tuning.Tuning | None:
    if not path.exists() or path.stat().st_size == 0:
        return None
    return tuning.read(path, advice="--save leaves it as it is, so name another file")


def _earlier_entries(path: Path) -> Sequence[tuning.Entry]:
    """A file keeps what this run doesn't measure again. Any other is not ours to overwrite."""
    if not (earlier := _saved(path)):
        return []
    if reason := earlier.why_not_for(jax.devices()[0]):
        raise ValueError(f"--save would overwrite {path}, but {reason}")
    return earlier.entries


def _save(results: Sequence[Result], path: Path) -> None:
    # The file is read again, because it may have been edited during the run.
    entries = {entry.key: entry for entry in [*_earlier_entries(path), *_entries(results)]}
    output.replace(path, tuning.Tuning(jax.devices()[0].device_kind, [*entries.values()]).to_json())


def _entries(results: Sequence[Result]) -> Iterator[tuning.Entry]:
    times: dict[tuple[str, int, int, int], dict[str, float]] = {}
    for r in results:
        if r.operation in tuning.OPERATIONS:
            cell = times.setdefault((r.operation, r.ranks, r.processes, r.bytes), {})
            # The default variant is two-shot, unless a later one has that name.
            if (name := r.variant or "two_shot") in tuning.CANDIDATES and r.implementation != "xla":
                cell[name] = r.microseconds
            if r.xla_microseconds:
                cell["xla"] = r.xla_microseconds
    for key, cell in times.items():
        if cell:
            yield tuning.Entry(*key, sorted(cell, key=cell.__getitem__))
