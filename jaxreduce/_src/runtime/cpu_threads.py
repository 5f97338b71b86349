"""Gives XLA's CPU client the threads that a loop of collectives needs.

The client runs programs and launches them on one pool, with a thread for each core or for each
device, whichever is more. A rank holds a thread until its program ends. Once Python is 32 programs
ahead, each device's next launch holds a thread too, until that device's oldest program ends. If the
launches take the threads first, a rank of that program never starts, and its peers wait for it.
"""

import contextlib
import os
import re
from collections.abc import Iterator

import jax

from jaxreduce._src import compiler_compat

_POOL_SIZE = "PJRT_NPROC"  # XLA reads it when it creates the client
_ONE_POOL = jax.__version_info__ < (0, 12, 1)  # later versions run programs on a pool of their own


def requested_devices() -> int | None:
    """How many CPU devices this process has asked JAX for."""
    if (count := jax.config.values["jax_num_cpu_devices"]) >= 0:
        return count
    flags = compiler_compat.xla_flags()
    counts = re.findall(r"--xla_force_host_platform_device_count=[\"']?(\d+)", flags)
    return int(counts[-1]) if counts else None


@contextlib.contextmanager
def two_for_each_device() -> Iterator[None]:
    """Surrounds the creation of the client. A size that the user has set stands."""
    devices = requested_devices() or 1
    if not _ONE_POOL or _POOL_SIZE in os.environ or devices == 1 or _cores() >= 2 * devices:
        yield
        return
    os.environ[_POOL_SIZE] = str(2 * devices)
    try:
        yield
    finally:
        del os.environ[_POOL_SIZE]


def _cores() -> int:
    """As XLA counts them."""
    stated = os.environ.get("NPROC", "")
    return int(stated) if stated.isdecimal() else len(os.sched_getaffinity(0))
