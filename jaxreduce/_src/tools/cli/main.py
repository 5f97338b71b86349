"""The command line: its arguments, and the start of JAX."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxreduce._src.tools.cli import bench, cases, doctor
from jaxreduce._src.version import __version__

CPU_DEVICES = 8


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    args = parser.parse_args(argv)
    cluster = (args.coordinator, args.processes, args.process_id)
    if cluster.count(None) not in (0, 3):
        parser.error("--coordinator, --processes and --process-id go together")
    os.environ.setdefault("JAXREDUCE_TIMEOUT", "60")
    if args.command == "bench":
        os.environ.pop("JAXREDUCE_TUNING", None)  # it measures every choice itself
    given = "xla_force_host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    distributed = args.distributed or args.coordinator
    if not (given or distributed) and jax.config.values["jax_num_cpu_devices"] < 0:
        jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    try:
        if distributed:
            jax.distributed.initialize(*cluster)
        return doctor.run() if args.command == "doctor" else bench.run(args)
    except (OSError, RuntimeError, ValueError) as error:
        print(f"jaxreduce {args.command}: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    common = argparse.ArgumentParser(add_help=False)
    add = common.add_argument_group("several processes; run the command in each").add_argument
    add("--distributed", action="store_true", help="find the others through Slurm or Open MPI")
    add("--coordinator", metavar="HOST:PORT", help="or else: where process 0 listens")
    add("--processes", type=int, metavar="N", help="how many there are")
    add("--process-id", type=int, metavar="I", help="which one this is, from 0")

    parser = argparse.ArgumentParser("python -m jaxreduce")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("doctor", parents=[common], help="check that every operation works here")
    add = commands.add_parser("bench", parents=[common], help="time it beside XLA").add_argument
    add("--quick", action="store_true", help="fewer sizes and repeats, on one size of group")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=_output, metavar="FILE", help="draw the times, as .png, .svg or .pdf")
    add("--save", type=_output, metavar="FILE", help="record the fastest, for JAXREDUCE_TUNING")
    add("--ranks", type=int, nargs="+", metavar="N", help="sizes of group; 2, 4, 8, ... and all")
    add("--sizes", type=_size, nargs="+", metavar="SIZE", help="bytes per rank, such as 4K or 16M")
    names = [case.name for case in cases.CASES]
    add("--operations", nargs="+", choices=names, metavar="NAME", help=", ".join(names))
    return parser


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d+)(?:([KMG])(?:iB)?)?", text, re.IGNORECASE)
    if not match or int(match[1]) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 4096, 64K or 16M")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _output(text: str) -> Path:
    """Checked now, so that no measurement is lost to a typing error."""
    path = Path(text)
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(f"{text!r} is not a file in a folder that can be written")
    return path
