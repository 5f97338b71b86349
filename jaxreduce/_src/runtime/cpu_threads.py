"""Keeps a loop of our collectives from starving XLA's CPU client of threads.

The client runs programs and launches them on one pool, with a thread for each core or for each
device, whichever is more. A rank holds a thread until its program ends. Once Python is 32 programs
ahead, each device's next launch holds a thread too, until that device's oldest program ends. If the
launches take the threads first, a rank of that program never starts, and its peers wait for it.

So where the pool is that small, Python does not run ahead of a program that holds our calls. A
larger pool would change other programs' results, because XLA divides a convolution by its size.
"""

import os
from typing import Any

import jax

from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core.programs import PREFIX

_ONE_POOL = jax.__version_info__ < (0, 12, 1)  # later versions run programs on a pool of their own


def requested_devices() -> int | None:
    """How many CPU devices this process has asked JAX for."""
    if (count := jax.config.values["jax_num_cpu_devices"]) >= 0:
        return count
    count = compiler_compat.xla_flags().get("xla_force_host_platform_device_count")
    return int(count) if count else None


def pace_programs() -> None:
    if _ONE_POOL:
        compat.wait_after_launching(_could_starve)


def _could_starve(executable: Any) -> bool:
    client, ranks = executable.client, len(executable.local_devices())
    if client is None or client.platform != "cpu" or ranks == 1:
        return False
    threads = max(_cores(), len(client.local_devices()))
    return threads < 2 * ranks and PREFIX.encode() in compiler_compat.serialized_hlo(executable)


def _cores() -> int:
    """As XLA counts them."""
    stated = (os.environ.get(name, "") for name in ("PJRT_NPROC", "NPROC"))
    return int(next(filter(str.isdecimal, stated), len(os.sched_getaffinity(0))))
