"""What the processes of a cluster know about each other, from `jax.distributed`'s store.

Each publishes its identity when JAX starts its devices, so reading one needs no help from it.
"""

import contextlib
import dataclasses
import functools
import json
import os
import socket
import time
from pathlib import Path

import jax

from jaxreduce._src import compat
from jaxreduce._src.runtime import bootstrap, tuning
from jaxreduce._src.version import __version__

CONCURRENT = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"


@dataclasses.dataclass(frozen=True)
class PeerInfo:
    host: str
    load_error: str | None  # why its kernels can't be used
    settings: dict[str, str]  # must be the same in all processes


def publish(platform: str, process: int, load_error: str | None) -> None:
    if store := compat.distributed_store():
        identity = json.dumps(dataclasses.asdict(PeerInfo(_host(), load_error, _settings())))
        store.key_value_set(f"jaxreduce/{platform}/{process}", identity, allow_overwrite=True)


@functools.cache
def identities(platform: str, processes: frozenset[int], timeout: float) -> dict[int, PeerInfo]:
    store, prefix = compat.distributed_store(), f"jaxreduce/{platform}"
    texts = {int(key.rpartition("/")[2]): text for key, text in store.key_value_dir_get(prefix)}
    deadline = time.monotonic() + timeout
    for process in sorted(processes - texts.keys()):
        if (text := bootstrap.wait_for(f"{prefix}/{process}", deadline)) is None:
            raise bootstrap.silence(process, "Every process must import jaxreduce")
        texts[process] = text
    return {process: PeerInfo(**json.loads(texts[process])) for process in processes}


def disagreement(known: dict[int, PeerInfo]) -> str | None:
    """Why these processes can't use the kernels together. Each of them gets the same answer."""
    if (own := known.get(jax.process_index())) and own.settings != _settings():
        raise ValueError(
            f"jaxreduce: the settings changed from {own.settings} to {_settings()}. With several "
            "processes, make them before JAX starts its devices."
        )
    (first, model), *_ = in_order = sorted(known.items())
    for process, other in in_order:
        if other.load_error:
            return f"in process {process}, {other.load_error}"
        for name, value in model.settings.items():
            if other.settings.get(name) != value:
                return (
                    f"{name} is {value!r} in process {first} "
                    f"and {other.settings.get(name)!r} in process {process}"
                )
    return None


def _host() -> str:
    """NCCL's variable decides for us too, so that both see the same hosts."""
    boot = ""
    with contextlib.suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return os.environ.get("NCCL_HOSTID") or f"{socket.gethostname()} {boot}"


def _settings() -> dict[str, str]:
    concurrent = CONCURRENT in os.environ.get("XLA_FLAGS", "")
    return {
        "jaxreduce's version": __version__,
        "JAXREDUCE_WORKSPACE_BYTES": os.environ.get("JAXREDUCE_WORKSPACE_BYTES", ""),
        "the checksum of JAXREDUCE_TUNING": tuning.checksum(),
        CONCURRENT: "on" if concurrent else "off",
    }
