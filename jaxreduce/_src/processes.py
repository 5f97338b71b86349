"""How the processes of a cluster learn about each other, through `jax.distributed`'s store.

Each publishes its identity when JAX starts its devices, so reading one needs no help from it.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import os
import socket
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, ClassVar

import jax

from jaxreduce._src import compat, tuning
from jaxreduce._src.version import __version__

CONCURRENT = "--xla_gpu_command_buffer_scheduling_mode=CONCURRENT"


@dataclasses.dataclass(frozen=True)
class Identity:
    host: str
    trouble: str | None  # why its kernels can't be used
    settings: dict[str, str]  # must be the same in all processes


class RefusalError(Exception):
    """One process couldn't take a step. All of them get this error, with the same message."""


def publish(platform: str, process: int, trouble: str | None) -> None:
    if store := compat.distributed_store():
        identity = json.dumps(dataclasses.asdict(Identity(_host(), trouble, _settings())))
        store.key_value_set(f"jaxreduce/{platform}/{process}", identity, allow_overwrite=True)


@functools.cache
def identity(platform: str, process: int, timeout: float) -> Identity:
    advice = "Every process must import jaxreduce"
    return Identity(**_read(f"jaxreduce/{platform}", process, timeout, advice))


def disagreement(identities: dict[int, Identity]) -> str | None:
    """Why these processes can't use the kernels together. Each of them gets the same answer."""
    if (own := identities.get(jax.process_index())) and own.settings != _settings():
        raise ValueError(
            f"jaxreduce: the settings changed from {own.settings} to {_settings()}. With several "
            "processes, make them before JAX starts its devices."
        )
    (first, model), *_ = in_order = sorted(identities.items())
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


class Conference:
    """Steps that some processes take together. They must hold the same ones in the same order."""

    _held: ClassVar = collections.Counter[str]()

    def __init__(self, topic: str, processes: Iterable[int], timeout: float, advice: str) -> None:
        self._processes: Sequence[int] = sorted(set(processes))
        name = hashlib.sha256(f"{topic} {self._processes}".encode()).hexdigest()[:16]
        self._held[name] += 1
        self._prefix = f"jaxreduce/{name}/{self._held[name]}"
        self._timeout, self._advice, self._steps = timeout, advice, 0

    def step(self, work: Callable[[], Any]) -> dict[int, Any]:
        """What `work` returned in each process, once all have done it."""
        try:
            report = {"result": work()}
        except RuntimeError as error:
            report = {"error": str(error).removeprefix("jaxreduce: ")}
        self._steps += 1
        key = f"{self._prefix}/{self._steps}"
        compat.distributed_store().key_value_set(f"{key}/{jax.process_index()}", json.dumps(report))
        reports = {p: _read(key, p, self._timeout, self._advice) for p in self._processes}
        for process, report in reports.items():
            if "error" in report:
                raise RefusalError(f"in process {process}, {report['error']}")
        return {process: report["result"] for process, report in reports.items()}


def _read(prefix: str, process: int, timeout: float, advice: str) -> Any:
    milliseconds = min(max(1, round(timeout * 1000)), 2**31 - 1)
    try:
        store = compat.distributed_store()
        return json.loads(store.blocking_key_value_get(f"{prefix}/{process}", milliseconds))
    except jax.errors.JaxRuntimeError as error:
        raise RuntimeError(
            f"jaxreduce: process {process} did not answer within JAXREDUCE_TIMEOUT. {advice}."
        ) from error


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
