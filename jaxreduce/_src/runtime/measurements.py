"""What has been measured on this machine: the times of calls, and the kernels that have failed.

Each fact is a small file in the user's cache folder, which is written whole or not at all. A file
that can't be read counts as absent. Where none can be written, the facts last until the exit.
"""

import contextlib
import dataclasses
import json
import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from jaxreduce._src import compiler_compat
from jaxreduce._src.core.digests import digest
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.runtime import bootstrap


@dataclasses.dataclass(frozen=True)
class Measurement:
    microseconds: Mapping[str, float]  # by the name of a kernel, or "xla"
    why_none: str | None = None


_known: dict[tuple[str, str], Measurement] = {}
_new_faults: dict[tuple[frozenset[int], str], str] = {}  # by who saw it, and the kernel's name


def are_wanted() -> bool:
    value = os.environ.get("JAXREDUCE_MEASURE") or "1"
    if value not in ("0", "1"):
        raise ValueError(f"jaxreduce: JAXREDUCE_MEASURE is {value!r}. Use 0 or 1, or unset it.")
    return value == "1"


def folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(base, "jaxreduce", "measurements")


def recall(
    kind: Any, topology: Topology, purpose: str, default: Measurement | None = None
) -> Measurement | None:
    """With several processes, the first that asks for a purpose answers for all of them."""
    name = _name(kind, topology)

    def load() -> Measurement | None:
        return _parse(_read(name)) or default

    if len(processes := topology.processes([*topology.devices])) == 1:
        return _known.get((name, str(processes))) or load()
    if purpose != "api" and (known := _known.get((name, str(processes)))):
        return known
    topic = digest(kind, sorted(topology.devices), purpose)
    return _parse(bootstrap.first_answer(topic, lambda: json.dumps(load(), default=vars)))


def remember(kind: Any, topology: Topology, found: Measurement, *, lasting: bool) -> None:
    name = _name(kind, topology)
    _known[name, str(topology.processes([*topology.devices]))] = found
    if lasting:
        _write(folder() / name, json.dumps({"call": kind} | vars(found)))


def stored() -> dict[str, str]:
    """The text of every file, by its path within the folder."""
    names = (str(path.relative_to(folder())) for path in sorted(folder().glob("**/*.*")))
    return {name: _read(name) for name in names}


def stored_faults(uuid: str, software: str) -> dict[str, str]:
    """A file's name is the kernel's, so damage to its text does not bring the kernel back."""
    found = {}
    with contextlib.suppress(OSError):
        for path in sorted(_faults_folder(uuid, software).glob("*.txt")):
            found[path.stem] = _describe(path.stem)
    return found


def faults(topology: Topology) -> dict[str, str]:
    """Only those that all processes of these devices know of."""
    gpus = [device.gpu for device in topology.devices.values() if device.gpu]
    processes = topology.processes([*topology.devices])
    new = {name: why for (seen_by, name), why in _new_faults.items() if processes <= seen_by}
    return {name: why for gpu in gpus for name, why in gpu.faults.items()} | new


def record_fault(kernel: str, details: str, topology: Topology) -> None:
    _new_faults[topology.processes([*topology.devices]), kernel] = _describe(kernel)
    for device in topology.devices.values():
        if device.gpu and device.process == jax.process_index():
            _write(_faults_folder(device.gpu.uuid, device.gpu.software) / f"{kernel}.txt", details)


def _describe(kernel: str) -> str:
    return f"the kernel '{kernel}' failed its test on this machine"


def _faults_folder(uuid: str, software: str) -> Path:
    return folder() / "faults" / digest(uuid, software)


def _name(kind: Any, topology: Topology) -> str:
    """It covers all that a time depends on. Hosts that are built alike share their files."""
    settings = dataclasses.replace(topology, devices={}, faults={})
    flags = {k: v for k, v in compiler_compat.xla_flags().items() if k.startswith("xla_gpu")}
    nccl = {k: v for k, v in os.environ.items() if k.startswith("NCCL_") and not _is_incidental(k)}
    return f"{digest(kind, topology.build, settings, sorted((flags | nccl).items()))}.json"


def _is_incidental(variable: str) -> bool:
    return variable.startswith(("NCCL_DEBUG", "NCCL_HOSTID", "NCCL_COMM_ID"))


def _read(name: str) -> str:
    path = folder() / name
    with contextlib.suppress(OSError):
        if path.is_file():  # reading a pipe would never end
            return path.read_text(errors="replace")
    return ""


def _parse(text: str) -> Measurement | None:
    with contextlib.suppress(AttributeError, KeyError, RecursionError, TypeError, ValueError):
        fields = json.loads(text)
        found = Measurement(*(fields[x.name] for x in dataclasses.fields(Measurement)))
        if all(0 < time < math.inf for time in found.microseconds.values()):
            return found
    return None


def _write(path: Path, text: str) -> None:
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(text)
        os.replace(draft.name, path)
