"""The file that `JAXREDUCE_TUNING` names: which choice was fastest, by size and group.

docs/guides/tuning.md defines its format.
"""

import dataclasses
import functools
import hashlib
import json
import math
import os
import reprlib
import stat
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jaxreduce._src.core.collectives import COLLECTIVES, CollectiveSpec

FORMAT, VERSION = "jaxreduce tuning", 2
OPERATIONS = [spec.function for spec in COLLECTIVES]
# Version 1 differs only in having just the first three.
CANDIDATES = (
    *("xla", "one_shot", "two_shot", "direct", "pairwise"),
    *("host", "host one_shot", "host two_shot"),
)
_REACH = 4  # an entry governs sizes up to this many times larger or smaller than its own
_LEAST_BYTES = 4096  # smaller calls take as long as one of this size
_ADVICE = "Mend it, or write another with `python -m jaxreduce bench --save`"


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
            known = ", ".join(OPERATIONS)
            raise ValueError(f"the operation {_brief(self.operation)} is not one of {known}")
        for name in ("ranks", "processes", "bytes"):
            _require_count(name, getattr(self, name))
        if not isinstance(self.ranking, list | tuple) or not self.ranking:
            raise ValueError(f"the ranking {_brief(self.ranking)} is not a list of choices")
        for name in self.ranking:
            if name not in CANDIDATES:
                plain = ", ".join(choice for choice in CANDIDATES if " " not in choice)
                raise ValueError(f"the ranking has {_brief(name)}, and takes {plain}")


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
        """That of the entry with the nearest size. It is empty if no entry is near enough."""
        entries = [e for e in self.entries if e.key[:3] == (spec.function, ranks, processes)]
        nearest = min(entries, key=lambda e: abs(math.log(e.bytes / nbytes)), default=None)
        if not nearest:
            return ()
        smaller, larger = sorted(max(size, _LEAST_BYTES) for size in (nearest.bytes, nbytes))
        return nearest.ranking if larger <= _REACH * smaller else ()

    def to_json(self) -> str:
        return json.dumps(
            {"format": FORMAT, "version": VERSION} | dataclasses.asdict(self), indent=1
        )


def parse_choice(choice: str) -> tuple[str | None, str | None]:
    """Its transport on GPUs, and its algorithm. XLA has neither, and "host" takes the default."""
    if choice.startswith("host"):
        return "host", choice.partition(" ")[2] or None
    return (None, None) if choice == "xla" else ("peer", choice)


def current() -> Tuning | None:
    path = os.environ.get("JAXREDUCE_TUNING")
    return read(path) if path else None


def checksum() -> str:
    """Processes compare this to see that they have the same file."""
    path = os.environ.get("JAXREDUCE_TUNING")
    try:
        return hashlib.sha256(_contents(path)).hexdigest()[:12] if path else ""
    except OSError:
        return "unreadable"


def read(path: str | Path, advice: str = _ADVICE) -> Tuning:
    try:
        return _parse(_contents(path))
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", None) or error
        raise ValueError(
            f"jaxreduce can't use the tuning file {path}: {cause}. {advice}."
        ) from None


def _contents(path: str | Path) -> bytes:
    if not stat.S_ISREG(os.stat(path).st_mode):  # reading a pipe or a device may never end
        raise OSError("it is not a regular file")
    return Path(path).read_bytes()


@functools.lru_cache(1)
def _parse(data: bytes) -> Tuning:
    if not data:
        raise ValueError("it is empty")
    try:
        document = json.loads(data, object_pairs_hook=_without_repeats, parse_int=_integer)
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"it is not JSON ({error})") from error
    except RecursionError as error:
        raise ValueError("its brackets are nested too deeply") from error
    if not isinstance(document, dict) or "format" not in document:
        raise ValueError(f'it lacks "format": "{FORMAT}"')
    if document["format"] != FORMAT:
        raise ValueError(f"its format is {_brief(document['format'])}, not {FORMAT!r}")
    _require_count("version", version := document.get("version", VERSION))
    if version > VERSION:
        raise ValueError(
            f"its format has version {version}, and this release reads up to {VERSION}"
        )
    _require_keys(document, ["format", "version", "device_kind", "entries"])
    if not isinstance(document["device_kind"], str):
        raise ValueError(f"device_kind is {_brief(document['device_kind'])}, not a string")
    if not isinstance(document["entries"], list):
        raise ValueError("entries is not a list")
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


def _brief(value: Any) -> str:
    """A damaged file can hold anything, of any length."""
    short = reprlib.Repr()
    short.maxlevel, short.maxlist, short.maxdict = 1, 1, 1
    return short.repr(value)


def _require_count(name: str, value: Any) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {_brief(value)}, not a positive integer in plain digits")


def _require_keys(fields: Any, names: list[str]) -> None:
    if not isinstance(fields, dict):
        raise ValueError(f"{_brief(fields)} stands where an object in braces belongs")
    if unknown := [name for name in fields if name not in names]:
        raise ValueError(f"the key {_brief(unknown[0])} is not one of {names}")
    if missing := [name for name in names if name not in fields]:
        raise ValueError(f"the key {missing[0]!r} is missing")


def _integer(digits: str) -> int:
    if len(digits) > 20:  # more than any 64-bit number has
        raise ValueError(f"the number {digits[:8]}... is too large, at {len(digits)} digits")
    return int(digits)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields:
            raise ValueError(f"the key {_brief(key)} is repeated")
        fields[key] = value
    return fields
