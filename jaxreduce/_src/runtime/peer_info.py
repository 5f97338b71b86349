"""What the processes of a cluster know about each other, from `jax.distributed`'s store.

A process publishes its record when JAX starts its devices, so reading one needs no cooperation.
"""

import contextlib
import dataclasses
import functools
import json
import os
import socket
import time
from pathlib import Path
from typing import Any

import jax

from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core.topology import Colocation, Gpu, PciLocation
from jaxreduce._src.runtime import bootstrap, peer_access, tuning
from jaxreduce._src.version import __version__

CONCURRENT = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"
_SHARED_VARIABLES = (
    "JAXREDUCE_WORKSPACE_BYTES",
    "JAXREDUCE_DIRECT",
    "JAXREDUCE_TRANSPORT",
    "JAXREDUCE_SMS",
    "JAXREDUCE_MEASURE",
    "JAXREDUCE_MATMUL_TRANSFER_SMS",
)


@dataclasses.dataclass(frozen=True)
class PeerInfo:
    """Every version publishes these fields, so a difference in versions can be seen."""

    host: str
    trouble: str | None  # why the process cannot use its kernels
    settings: dict[str, str]  # must be the same in all processes


def has_peers() -> bool:
    return jax.distributed.is_initialized()


def publish(platform: str, process: int, load_error: str | None, gpus: dict[int, Gpu]) -> None:
    if has_peers():
        write = functools.partial(compat.distributed_store().key_value_set, allow_overwrite=True)
        info = PeerInfo(_host(), load_error, _settings())
        write(f"jaxreduce/gpus/{platform}/{process}", json.dumps(gpus, default=vars))
        write(f"jaxreduce/{platform}/{process}", json.dumps(vars(info)))


@functools.cache
def read(platform: str, processes: frozenset[int], timeout: float) -> dict[int, PeerInfo]:
    store, prefix = compat.distributed_store(), f"jaxreduce/{platform}"
    texts = {int(key.rpartition("/")[2]): text for key, text in store.key_value_dir_get(prefix)}
    deadline = time.monotonic() + timeout
    for process in sorted(processes - texts.keys()):
        if (text := bootstrap.wait_for(f"{prefix}/{process}", deadline)) is None:
            raise bootstrap.timeout_error(process, "Every process must import jaxreduce")
        texts[process] = text
    return {process: PeerInfo(**json.loads(texts[process])) for process in processes}


@functools.cache
def read_gpus(platform: str, processes: frozenset[int]) -> dict[int, Gpu]:
    """By device id. Call it after `read`, for processes that have no `disagreement`."""
    records = compat.distributed_store().key_value_dir_get(f"jaxreduce/gpus/{platform}")
    return {
        int(device): _decode_gpu(**fields)
        for key, text in records
        if int(key.rpartition("/")[2]) in processes
        for device, fields in json.loads(text).items()
    }


def disagreement(known: dict[int, PeerInfo]) -> str | None:
    """Why these processes can't use the kernels together. Each of them gets the same answer."""
    if (own := known.get(jax.process_index())) and own.settings != _settings():
        raise ValueError(
            f"jaxreduce: the settings changed from {own.settings} to {_settings()}. With several "
            "processes, make them before JAX starts its devices."
        )
    (first, model), *_ = in_order = sorted(known.items())
    for process, other in in_order:
        if other.trouble:
            return f"in process {process}, {other.trouble}"
        for name, value in model.settings.items():
            if other.settings.get(name) != value:
                return (
                    f"{name} is {value!r} in process {first} "
                    f"and {other.settings.get(name)!r} in process {process}"
                )
    return None


def runs_calls_at_once(options: Any = None) -> bool:
    """Whether XLA does, in this process or in one compilation."""
    name, value = CONCURRENT.removeprefix("--").split("=")
    return compiler_compat.xla_flags(options).get(name) == value


def _decode_gpu(colocation: Any, location: Any, **fields: Any) -> Gpu:
    location = location and PciLocation(*location)
    return Gpu(**fields, colocation=Colocation(*colocation), location=location)


def _host() -> str:
    """NCCL_HOSTID overrides the hostname here as in NCCL, so that both see the same hosts."""
    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot}"


def _settings() -> dict[str, str]:
    limit = peer_access.limit()
    return {
        "jaxreduce's version": __version__,
        **{name: os.environ.get(name, "") for name in _SHARED_VARIABLES},
        "the checksum of JAXREDUCE_TUNING": tuning.checksum(),
        "the limit on peer access": limit.setting if limit else "",
        CONCURRENT: "on" if runs_calls_at_once() else "off",
    }
