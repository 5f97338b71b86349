"""Runs a benchmark on a cluster, or in two processes of one machine that pose as its hosts."""

import argparse
import os
import socket
import subprocess
import sys
from pathlib import Path

import jax

SPLIT_GPU = Path(__file__).parents[1] / "tests" / "split_gpu" / "run.sh"
HOSTS = 2


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--ranks", type=int, default=2, help="on each posing host")
    parser.add_argument("--split", action="store_true", help="puts all ranks on one GPU")
    parser.add_argument("--host", nargs=2, help=argparse.SUPPRESS)


def join(options: argparse.Namespace) -> None:
    """Returns in each process of the job. The one that starts the posing hosts exits with them."""
    if "SLURM_JOB_ID" in os.environ:
        return jax.distributed.initialize()
    if not options.host:
        sys.exit(_run_hosts(options))
    address, host = options.host[0], int(options.host[1])
    first = 0 if options.split else host * options.ranks
    jax.config.update("jax_num_cpu_devices", options.ranks)
    jax.distributed.initialize(address, HOSTS, host, [*range(first, first + options.ranks)])


def _run_hosts(options: argparse.Namespace) -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [*[str(SPLIT_GPU), str(options.ranks)] * options.split, sys.executable, *sys.argv]
    shared = os.environ | {"NCCL_SOCKET_IFNAME": "lo", "PYTHON": sys.executable}
    processes = [
        subprocess.Popen(
            [*command, "--host", address, str(host)], env=shared | {"NCCL_HOSTID": f"host {host}"}
        )
        for host in range(HOSTS)
    ]
    return max(abs(process.wait()) for process in processes)
