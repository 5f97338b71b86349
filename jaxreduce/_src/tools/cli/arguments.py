"""The command line's flags. A bad one ends the program with one line, before any work."""

import argparse
import contextlib
import functools
import re
import reprlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, get_args

from jaxreduce._src.core import options
from jaxreduce._src.tools.cli import cases, output
from jaxreduce._src.version import __version__

_MOST_PROCESSES = 2**17  # and ranks


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}\n")


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = _parser()
    args = parser.parse_args(argv)
    if args.command == "run":
        if args.command_line[:1] == ["--"]:
            del args.command_line[0]
        if not args.command_line:
            parser.error("run needs a script, or -m and a module")
        return args
    if [args.coordinator, args.processes, args.process_id].count(None) not in (0, 3):
        parser.error("--coordinator, --processes and --process-id go together")
    if args.coordinator and args.process_id >= args.processes:
        parser.error(f"--process-id is from 0 to {args.processes - 1}, not {args.process_id}")
    return args


def _parser() -> argparse.ArgumentParser:
    common = _Parser(add_help=False)
    add = common.add_argument_group("several processes; run the command in each").add_argument
    add("--distributed", action="store_true", help="find the others through Slurm or Open MPI")
    add("--coordinator", type=_address, metavar="HOST:PORT", help="or where process 0 listens")
    add("--processes", type=_count(1), metavar="N", help="how many there are")
    add("--process-id", type=_count(0), metavar="I", help="which one this is, from 0")

    parser = _Parser("python -m jaxreduce")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", metavar="{run,doctor,bench}", required=True)
    _add_run(commands.add_parser("run", help="run a program with jaxreduce enabled"))
    doctor = commands.add_parser("doctor", parents=[common], help="check that all works here")
    doctor.add_argument("--json", action="store_true", help="print what a bug report needs")
    add = commands.add_parser("bench", parents=[common], help="time it beside XLA").add_argument
    add("--quick", action="store_true", help="fewer sizes and repeats, on one size of group")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--plot", type=_output, metavar="FILE", help="draw the times, as .png, .svg or .pdf")
    add("--save", type=_output, metavar="FILE", help="record the fastest, for JAXREDUCE_TUNING")
    add = functools.partial(add, nargs="+", action="extend")
    add("--ranks", type=_count(2), metavar="N", help="sizes of group; 2, 4, 8, ... and all")
    add("--sizes", type=_size, metavar="SIZE", help="bytes per rank, such as 4K or 16M")
    names = [case.name for case in cases.CASES]
    add("--operations", type=_operation, metavar="NAME", help=", ".join(names))
    return parser


def _operation(name: str) -> str:
    if name not in (case.name for case in cases.CASES):
        raise argparse.ArgumentTypeError(f"invalid choice: {name!r} (--help lists them)")
    return name


def _add_run(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (script.py | -m module) [arguments ...]"
    add = parser.add_argument_group("the options of jaxreduce.enable").add_argument
    add("--compression", choices=get_args(options.Compression))
    add("--forward-compression", choices=get_args(options.Compression), help="of the gathers")
    add("--where", choices=["gradients", "all"], help="which sums to compress")
    add("--deterministic", action="store_true")
    add("--algorithm", choices=get_args(options.Algorithm))
    add("--implementation", choices=get_args(options.Implementation))
    add(
        "--no-fuse", dest="fuse", action="store_false", help="only replace collectives, one for one"
    )
    add("--no-tune", dest="tune", action="store_false", help="do not time the program's calls")
    parser.add_argument("--explain", action="store_true", help="print each program's collectives")
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    parser.add_argument("command_line", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _is_not(text: str, expected: str) -> argparse.ArgumentTypeError:
    return argparse.ArgumentTypeError(f"{reprlib.repr(text)} is not {expected}")


def _count(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        with contextlib.suppress(ValueError):
            if least <= int(text) <= _MOST_PROCESSES:
                return int(text)
        raise _is_not(text, f"a whole number from {least} to {_MOST_PROCESSES}")

    return count


def _address(text: str) -> str:
    match = re.fullmatch(r"(?!https?://)\S+:([0-9]{1,5})", text)
    if not match or not 0 < int(match[1]) < 2**16:
        raise _is_not(text, "a host and a port from 1 to 65535, such as node1:1234")
    return text


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18})(?:([KMG])(?:iB)?)?", text, re.IGNORECASE | re.ASCII)
    if not match or int(match[1]) == 0:
        raise _is_not(text, "a size such as 4096, 64K or 16M")
    return int(match[1]) << 10 * " KMG".index((match[2] or " ").upper())


def _output(text: str) -> Path:
    """Checked now, so that no measurement is lost to a typing error."""
    if reason := output.why_not_writable(text):
        raise argparse.ArgumentTypeError(f"can't write {text!r}: {reason}")
    return Path(text)
