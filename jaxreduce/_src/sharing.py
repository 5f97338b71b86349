"""Workspaces that the processes of one host share by CUDA IPC."""

import atexit
import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxreduce._src.conference import Conference, RefusalError

Ids = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Agreement:
    """How the opening of a call's groups ended."""

    links: frozenset[str] = frozenset()
    refusal: str | None = None


_lock = threading.Lock()
_agreements: dict[tuple[Ids, ...], _Agreement] = {}
_open: dict[Ids, frozenset[int]] = {}  # this process's shared groups, and their processes
_circles: set[frozenset[int]] = set()  # processes that have opened groups together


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
        if key not in _agreements:
            _agreements[key] = _agree(backend, groups, processes)
            _circles.add(processes)
        agreement = _agreements[key]
    if agreement.refusal:
        raise RefusalError(agreement.refusal)
    return agreement.links


def _agree(backend: Any, groups: Sequence[Sequence[Any]], processes: frozenset[int]) -> _Agreement:
    advice = "Every process of the mesh must lower the same programs, in the same order"
    conference = Conference(str([*map(_ids, groups)]), processes, backend.timeout(), advice)
    new = [g for g in groups if 0 < len(_own(g)) < len(g) and _ids(g) not in _open]
    try:
        found = _open_groups(backend, conference, groups, new)
    except RefusalError as refusal:
        _free(backend, conference, [_ids(group) for group in new])
        return _Agreement(refusal=str(refusal))
    except BaseException:  # a process is missing, and may never unmap; keep our memory for it
        _close(backend, [_ids(group) for group in new])
        raise
    for group in new:
        _open[_ids(group)] = frozenset(device.process_index for device in group)
    _close_at_exit(backend)
    return _Agreement(found)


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
        handles: dict[str, Any] = {}
        for group in new:
            members = {cards[device.id] for device in group}
            sharers = collections.Counter[str]()
            for card in members:
                sharers[card.bus] += card.devices
            backend.drop_group(_ids(group))  # what an attempt that timed out has left
            backend.add_shared_group(
                _ids(group), max(sharers.values()), min(c.sms for c in members)
            )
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
    advice = "Every process must call jaxreduce.release()"
    with _lock:
        for processes in sorted(_circles, key=sorted):
            conference = Conference("release", processes, backend.timeout(), advice)
            used = conference.union(lambda: [str(ids) for ids, held, _ in backend.groups() if held])
            _agreements.clear()
            idle = [ids for ids in _open if _open[ids] <= processes and str([*ids]) not in used]
            _free(backend, conference, idle)
        for ids, _, _ in backend.groups():
            if tuple(ids) not in _open:
                backend.drop_group(ids)


def _free(backend: Any, conference: Conference, groups: Sequence[Ids]) -> None:
    """Memory may be freed only once no other process has it mapped."""
    for ids in groups:
        _open.pop(ids, None)
    conference.step(lambda: _close(backend, groups))
    for ids in groups:
        backend.drop_group(ids)


def _close(backend: Any, groups: Sequence[Ids]) -> None:
    for ids, _, _ in backend.groups():
        if tuple(ids) in groups:
            backend.close_group(ids)


@functools.cache
def _close_at_exit(backend: Any) -> None:
    @atexit.register
    def close() -> None:
        with contextlib.suppress(RuntimeError):  # after a trap, the card answers nothing
            _close(backend, list(_open))


def _ids(group: Sequence[Any]) -> Ids:
    return tuple(device.id for device in group)


def _own(group: Sequence[Any]) -> list[tuple[int, Any]]:
    return [
        (r, device) for r, device in enumerate(group) if device.process_index == jax.process_index()
    ]
