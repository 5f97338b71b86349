"""The file that `JAXREDUCE_TUNING` names: which choice was fastest, by size and group.

docs/tuning.md defines its format.
"""

import dataclasses
import functools
import hashlib
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jax.sharding import Mesh

from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.replica_groups import ReplicaGroups

FORMAT, VERSION = "jaxreduce tuning", 1
OPERATIONS = {"all_reduce": "psum", "reduce_scatter": "psum_scatter", "all_gather": "all_gather"}
CANDIDATES = ("one_shot", "two_shot", "xla")


@dataclasses.dataclass(frozen=True)
class Entry:
    operation: str
    ranks: int
    processes: int  # that a group spans
    bytes: int  # of a rank's operand
    ranking: Sequence[str]  # fastest first

    @property
    def key(self) -> tuple[str, int, int, int]:
        return self.operation, self.ranks, self.processes, self.bytes

    def __post_init__(self) -> None:
        if self.operation not in OPERATIONS.values():
            raise ValueError(
                f"the operation {self.operation!r} is not one of {[*OPERATIONS.values()]}"
            )
        for name in ("ranks", "processes", "bytes"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise ValueError(f"{name} is {value!r}, not a positive whole number")
        listed = isinstance(self.ranking, list | tuple) and self.ranking
        if not listed or not all(name in CANDIDATES for name in self.ranking):
            raise ValueError(f"the ranking {self.ranking!r} is not a list of some of {CANDIDATES}")


@dataclasses.dataclass(frozen=True)
class Tuning:
    device_kind: str
    entries: Sequence[Entry]

    def why_not_for(self, device: Any) -> str | None:
        if device.device_kind == self.device_kind:
            return None
        return f"it was measured on {self.device_kind}, and these devices are {device.device_kind}"

    def to_json(self) -> str:
        return json.dumps(
            {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self), indent=1
        )


def fastest(
    context: LoweringContext, operation: str, size: int, groups: ReplicaGroups, options: Options
) -> Any:
    """One of CANDIDATES, or None if the call is not for the file to decide."""
    is_reduction = operation != "all_gather"
    given = options.implementation or options.algorithm or (is_reduction and options.compression)
    if given or not isinstance(context.mesh, Mesh) or not (tuning := current()):
        return None
    if reason := tuning.why_not_for(context.mesh.devices.flat[0]):
        advice = "Run `python -m jaxreduce bench --save` on them"
        warn_once(f"jaxreduce ignores JAXREDUCE_TUNING: {reason}. {advice}.")
        return None
    shapes = {(len(g), len({d.process_index for d in g})) for g in groups.devices(context.mesh)}
    entries = [
        entry
        for entry in tuning.entries
        if entry.operation == OPERATIONS[operation] and {(entry.ranks, entry.processes)} == shapes
    ]
    if not entries:
        return None
    nearest = min(entries, key=lambda entry: abs(math.log(entry.bytes / size)))
    # XLA was timed without the rank order, and on CPUs it flushes subnormals.
    allowed = (
        name
        for name in nearest.ranking
        if name != "xla" or not (is_reduction and options.deterministic)
    )
    return next(allowed, None)


def current() -> Tuning | None:
    path = os.environ.get("JAXREDUCE_TUNING")
    return read(path) if path else None


def checksum() -> str:
    """By which processes see that they have the same file."""
    path = os.environ.get("JAXREDUCE_TUNING")
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()[:12] if path else ""
    except OSError:
        return "unreadable"


def read(path: str | Path) -> Tuning:
    try:
        return _parse(Path(path).read_bytes())
    except (OSError, ValueError) as error:
        raise ValueError(
            f"jaxreduce can't use the tuning file {path}: {error}. "
            "Mend it, or write a new one with `python -m jaxreduce bench --save FILE`."
        ) from error


@functools.lru_cache(1)
def _parse(data: bytes) -> Tuning:
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if type(version := document.get("version")) is not int or version != VERSION:
        raise ValueError(f"its format has version {version!r}, and this release reads {VERSION}")
    _require_keys(document, ["format", "version", "device_kind", "entries"])
    if not isinstance(document["device_kind"], str) or not isinstance(document["entries"], list):
        raise ValueError("device_kind must be a string, and entries a list")
    entries: dict[Any, Entry] = {}
    for number, fields in enumerate(document["entries"], 1):
        try:
            _require_keys(fields, [field.name for field in dataclasses.fields(Entry)])
            entry = Entry(**fields)
            if entries.setdefault(entry.key, entry) != entry:
                raise ValueError("it contradicts an earlier one")
        except ValueError as error:
            raise ValueError(f"in entry {number}, {error}") from error
    return Tuning(document["device_kind"], list(entries.values()))


def _require_keys(fields: Any, names: list[str]) -> None:
    if not isinstance(fields, dict) or set(fields) != set(names):
        found = list(fields) if isinstance(fields, dict) else fields
        raise ValueError(f"the keys must be {names}, not {found}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(fields := dict(pairs)) < len(pairs):
        raise ValueError(f"a key is repeated among {[key for key, _ in pairs]}")
    return fields
