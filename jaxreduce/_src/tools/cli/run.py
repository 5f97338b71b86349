"""`python -m jaxreduce run`: a program under `enable`, with no line of it changed."""

import argparse
import getopt
import marshal
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.hlo import api, compiling
from jaxreduce._src.tools.cli.report import Report

_STARTUP = Path(__file__).absolute().parent / "startup"


def start(args: argparse.Namespace) -> NoReturn:
    """Replaces this process with plain `python`, which finds startup/sitecustomize.py."""
    names = "compression", "forward_compression", "deterministic", "algorithm", "implementation"
    options = {name: getattr(args, name) for name in names}
    api.checked_settings(Options(**options), None, args.fuse, args.tune)
    if sys.flags.no_site:
        raise ValueError("Python's flag -S skips the hook that enables jaxreduce. Leave it out.")

    flags, program = _interpreter_flags(), ["-m"] * args.module + args.command_line
    environment = _first_environment()
    is_deaf = sys.flags.ignore_environment  # under -E or -I, so the hook has to imitate those
    hidden = {
        name: environment.pop(name)
        for name in [*environment]
        if name == b"PYTHONPATH" or (is_deaf and name.startswith(b"PYTHON"))
    }
    given = {
        "options": options
        | {name: getattr(args, name) for name in ("where", "fuse", "tune", "explain")},
        "root": str(_STARTUP.parents[4]),  # `-m` may have found jaxreduce only in here
        "environment": hidden,
        "orig_argv": [sys.orig_argv[0], *flags, *program],
        "flags": {"ignore_environment": 1, "isolated": sys.flags.isolated} if is_deaf else {},
    }
    path = [bytes(_STARTUP), None if is_deaf else hidden.get(b"PYTHONPATH")]
    environment[b"PYTHONPATH"] = b":".join(filter(None, path))
    environment[b"JAXREDUCE_RUN"] = marshal.dumps(given).hex().encode()
    flags = _heeding_the_environment(flags) if is_deaf else flags
    os.execve(sys.executable, [sys.executable, *flags, *program], environment)


def enable_and_watch(options: dict[str, Any]) -> Callable[[], str]:
    """For the hook. Returns a function that sums up the programs compiled so far."""
    report = Report(prints_tables=options.pop("explain"))
    compiling.observers.append(report.add)
    api.enable(**options)
    os.register_at_fork(after_in_child=api.disable)
    return report.summary


def _interpreter_flags() -> list[str]:
    """What precedes `-m jaxreduce`, which can also be spelled as in `-umjaxreduce`."""
    words = sys.orig_argv[1 : len(sys.orig_argv) - len(sys.argv) + 1]
    match = re.fullmatch(r"(.*)m\0?jaxreduce", "\0".join(words), re.DOTALL)
    return [word for word in match[1].split("\0") if word != "-"] if match else []


def _heeding_the_environment(flags: list[str]) -> list[str]:
    parsed, _ = getopt.getopt(flags, "bBdEiIOPqRsuvxW:X:", ["check-hash-based-pycs="])
    words = [word for flag in parsed if flag[0] != "-E" for word in flag if word]
    return ["-sP" if word == "-I" else word for word in words]


def _first_environment() -> dict[bytes, bytes]:
    """As it was before Python and JAX added to it."""
    entries = (x.partition(b"=") for x in Path("/proc/self/environ").read_bytes().split(b"\0"))
    return {name: value for name, _, value in entries if name}
