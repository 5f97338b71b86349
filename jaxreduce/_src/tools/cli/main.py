"""The command line: the start of JAX, and one line for whatever goes wrong."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

import jax

from jaxreduce._src.runtime import backends, cpu_threads, tuning
from jaxreduce._src.tools.cli import arguments, bench, doctor, run

CPU_DEVICES = 8


def main(argv: Sequence[str] | None = None) -> int:
    args = arguments.parse(argv)
    try:
        status = _run(args)
        sys.stdout.flush()
        return status
    except BrokenPipeError:  # as after `| head`. Python flushes again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        cause, status = "interrupted", 128 + signal.SIGINT
    except (backends.UnavailableError, MemoryError, OSError, RuntimeError, ValueError) as error:
        cause, status = " ".join(str(error).splitlines()) or type(error).__name__, 1
    print(f"jaxreduce {args.command}: {cause}", file=sys.stderr)
    return status


def _run(args: argparse.Namespace) -> int:
    if args.command == "run":
        run.start(args)
    os.environ.setdefault("JAXREDUCE_TIMEOUT", "60")
    if args.command == "doctor":
        tuning.current()  # a damaged file would fail every check in turn
        _start_jax(args)
        return doctor.run(as_json=args.json)
    os.environ.pop("JAXREDUCE_TUNING", None)  # bench measures every choice itself
    os.environ["JAXREDUCE_MEASURE"] = "0"
    bench.check_files(args)
    _start_jax(args)
    return bench.run(args)


def _start_jax(args: argparse.Namespace) -> None:
    if args.distributed or args.coordinator:
        _join(args)
    elif cpu_threads.requested_devices() is None:
        jax.config.update("jax_num_cpu_devices", CPU_DEVICES)
    try:
        jax.devices()
    except AssertionError:  # JAX's answer if it has skipped every platform
        platforms = jax.config.values["jax_platforms"]
        raise RuntimeError(f"JAX finds no device for JAX_PLATFORMS={platforms}") from None


def _join(args: argparse.Namespace) -> None:
    if args.coordinator:  # JAX waits in silence
        print(f"Waiting for {args.processes} process(es) at {args.coordinator}.", file=sys.stderr)
    try:
        jax.distributed.initialize(args.coordinator, args.processes, args.process_id)
    except (IndexError, RuntimeError, ValueError) as error:
        if args.coordinator:
            raise RuntimeError(f"can't use --coordinator {args.coordinator}: {error}") from error
        raise RuntimeError(
            f"--distributed can't join a job of Slurm or Open MPI ({error}). "
            "Pass --coordinator, --processes and --process-id."
        ) from error
