"""The file that `JAXREDUCE_TUNING` names: which choice was fastest, by size and group.

docs/guides/tuning.md defines its format.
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

from jaxreduce._src.core.collectives import COLLECTIVES, CollectiveSpec

FORMAT, VERSION = "jaxreduce tuning", 1
OPERATIONS = [spec.function for spec in COLLECTIVES]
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
        if self.operation not in OPERATIONS:
            raise ValueError(f"the operation {self.operation!r} is not one of {OPERATIONS}")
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

    def ranking(
        self, spec: CollectiveSpec, ranks: int, processes: int, nbytes: int
    ) -> Sequence[str]:
        """That of the entry with the nearest size. It is empty if no entry is for such a call."""
        entries = [e for e in self.entries if e.key[:3] == (spec.function, ranks, processes)]
        nearest = min(entries, key=lambda e: abs(math.log(e.bytes / nbytes)), default=None)
        return nearest.ranking if nearest else ()

    def to_json(self) -> str:
        return json.dumps(
            {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self), indent=1
        )


def current() -> Tuning | None:
    path = os.environ.get("JAXREDUCE_TUNING")
    return read(path) if path else None


def checksum() -> str:
    """Processes compare this to see that they have the same file."""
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
