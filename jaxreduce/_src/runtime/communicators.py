"""Workspaces that the processes of one host share by CUDA IPC."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxreduce._src.runtime.bootstrap import Conference, FatalError, RefusalError

Ids = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Agreement:
    """How the opening of a call's groups ended."""

    links: frozenset[str] = frozenset()
    refusal: str | None = None


@dataclasses.dataclass
class _Circle:
    """What some processes have opened together. They change it only together, too."""

    agreements: dict[tuple[Ids, ...], _Agreement] = dataclasses.field(default_factory=dict)
    groups: set[Ids] = dataclasses.field(default_factory=set)  # those with a rank in this process


_lock = threading.Lock()
_circles: dict[frozenset[int], _Circle] = {}


def links(backend: Any, groups: Sequence[Sequence[Any]]) -> frozenset[str]:
    """Opens the groups, and returns the kinds of link within those of more than two ranks.

    The first time, every process with a device in any of them takes part. All get the same
    result, or the same `RefusalError`.
    """
    key = tuple(_ids(group) for group in groups)
    processes = frozenset(device.process_index for group in groups for device in group)
    if jax.process_index() not in processes:  # it may lower the program, but runs none of it
        return frozenset()
    if len(processes) == 1:
        try:
            return frozenset(_connect(backend, groups, {}))
        except RuntimeError as error:
            raise RefusalError(str(error).removeprefix("jaxreduce: ")) from error
    with _lock:
        circle = _circles.get(processes, _Circle())
        if key not in circle.agreements:
            advice = "Every process of the mesh must lower the same programs, in the same order"
            with Conference(str(key), processes, backend.timeout(), advice) as conference:
                circle.agreements[key] = _agree(backend, conference, groups)
                if not circle.agreements[key].refusal:
                    circle.groups |= {_ids(group) for group in groups if _is_shared(group)}
                _circles[processes] = circle
        agreement = circle.agreements[key]
    if agreement.refusal:
        raise RefusalError(agreement.refusal)
    return agreement.links


def _agree(backend: Any, conference: Conference, groups: Sequence[Sequence[Any]]) -> _Agreement:
    new = [group for group in groups if _is_shared(group) and not _is_open(_ids(group))]
    try:
        return _Agreement(_open_groups(backend, conference, groups, new))
    except (RefusalError, FatalError) as error:
        _free(backend, conference, [_ids(group) for group in new])
        if isinstance(error, FatalError):
            raise RuntimeError(f"jaxreduce: {error}") from None
        return _Agreement(refusal=str(error))
    except BaseException:  # a process is missing, and may never unmap; keep our memory for it
        _close(backend, [_ids(group) for group in new])
        raise


def _open_groups(
    backend: Any,
    conference: Conference,
    groups: Sequence[Sequence[Any]],
    new: Sequence[Sequence[Any]],
) -> frozenset[str]:
    groups = [group for group in groups if _own(group)]
    own = [device.id for group in groups for _, device in _own(group)]
    described = conference.step(lambda: {device: backend.card(device) for device in own})
    cards = {
        device.id: _Card(device.process_index, *described(device.process_index)[str(device.id)])
        for group in groups
        for device in group
    }

    def export() -> dict[str, Any]:
        list(_connect(backend, groups, cards))  # a refusal, which must not pass for a fatal error
        handles: dict[str, Any] = {}
        for group in new:
            _allocate(backend, _ids(group), {cards[device.id] for device in group})
            handles |= {str(d.id): backend.export_workspace(_ids(group), r) for r, d in _own(group)}
        return handles

    def import_(handles: Callable[[int], Any]) -> None:
        for group in new:
            for rank, device in enumerate(group):
                if device.process_index != jax.process_index():
                    handle = handles(device.process_index).get(str(device.id))
                    if handle is None:
                        raise RuntimeError(f"device {device.id} has its group open already")
                    backend.import_workspace(_ids(group), rank, handle)

    def verify() -> list[str]:
        for group in new:
            backend.verify_imports(_ids(group))
        return list(_connect(backend, groups, cards))

    conference.step(functools.partial(import_, conference.step(export)))
    return frozenset(conference.union(verify))


@dataclasses.dataclass(frozen=True)
class _Card:
    process: int
    bus: str
    sms: int
    devices: int  # how many of that process's devices it is


def _allocate(backend: Any, ids: Ids, cards: set[_Card]) -> None:
    sharers = collections.Counter[str]()
    for card in cards:
        sharers[card.bus] += card.devices
    backend.drop_group(ids)  # what an attempt that timed out has left
    try:
        backend.add_shared_group(ids, max(sharers.values()), min(card.sms for card in cards))
    except RuntimeError as error:
        raise FatalError(str(error)) from error


def _connect(
    backend: Any, groups: Sequence[Sequence[Any]], cards: dict[int, _Card]
) -> Iterator[str]:
    for group in groups:
        for (_, source), target in itertools.product(_own(group), group):
            if target.process_index != source.process_index:
                link = backend.link(source.id, cards[target.id].bus)
            else:
                link = backend.connect(source.id, target.id)
            if len(group) > 2:
                yield link


def release(backend: Any) -> None:
    """Frees the groups that no process uses. All that have opened one together take part."""
    with _lock:
        for processes in sorted(_circles, key=sorted):
            _release_together(backend, processes)
        for ids, _, _ in backend.groups():  # this process's own, and what failed attempts left
            if not _is_open(tuple(ids)):
                backend.drop_group(ids)


def _release_together(backend: Any, processes: frozenset[int]) -> None:
    advice = "Every process must call jaxreduce.release()"
    groups = _circles[processes].groups
    held = groups & {tuple(ids) for ids, in_use, _ in backend.groups() if in_use}
    with Conference("release", processes, backend.timeout(), advice) as conference:
        used = conference.union(lambda: [*map(str, held)])
        _circles[processes] = _Circle(groups={ids for ids in groups if str(ids) in used})
        _free(backend, conference, [ids for ids in groups if not _is_open(ids)])
        if not used:
            del _circles[processes]


def _free(backend: Any, conference: Conference, groups: Sequence[Ids]) -> None:
    """Memory may be freed only once no other process has it mapped."""
    _close(backend, groups)
    conference.step(lambda: None)
    for ids in groups:
        backend.drop_group(ids)


def _close(backend: Any, groups: Sequence[Ids]) -> None:
    for ids, _, _ in backend.groups():
        if tuple(ids) in groups:
            backend.close_group(ids)


def _is_open(ids: Ids) -> bool:
    return any(ids in circle.groups for circle in _circles.values())


def _is_shared(group: Sequence[Any]) -> bool:
    return 0 < len(_own(group)) < len(group)


def _ids(group: Sequence[Any]) -> Ids:
    return tuple(device.id for device in group)


def _own(group: Sequence[Any]) -> list[tuple[int, Any]]:
    return [
        (r, device) for r, device in enumerate(group) if device.process_index == jax.process_index()
    ]
