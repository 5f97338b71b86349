"""Workspaces that the processes of one host share by CUDA IPC."""

import collections
import dataclasses
import functools
import itertools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax

from jaxreduce._src.runtime.bootstrap import Bootstrap, FatalSetupError, SetupError

Ids = tuple[int, ...]


@dataclasses.dataclass(frozen=True)
class _Agreement:
    """How the opening of a call's groups ended."""

    links: frozenset[str] = frozenset()
    error: str | None = None


@dataclasses.dataclass
class _ProcessGroup:
    """What some processes have opened together. They change it only together, too."""

    agreements: dict[tuple[Ids, ...], _Agreement] = dataclasses.field(default_factory=dict)
    groups: set[Ids] = dataclasses.field(default_factory=set)  # those with a rank in this process


_lock = threading.Lock()
_process_groups: dict[frozenset[int], _ProcessGroup] = {}


def links(backend: Any, groups: Sequence[Sequence[Any]]) -> frozenset[str]:
    """Opens the groups, and returns the kinds of link within those of more than two ranks.

    The first time, every process with a device in any of them takes part. All get the same
    result, or the same `SetupError`.
    """
    key = tuple(_ids(group) for group in groups)
    processes = frozenset(device.process_index for group in groups for device in group)
    if jax.process_index() not in processes:  # it may lower the program, but runs none of it
        return frozenset()
    if len(processes) == 1:
        try:
            return frozenset(_connect(backend, groups, {}))
        except RuntimeError as error:
            raise SetupError(str(error).removeprefix("jaxreduce: ")) from error
    with _lock:
        process_group = _process_groups.get(processes, _ProcessGroup())
        if key not in process_group.agreements:
            advice = "Every process of the mesh must lower the same programs, in the same order"
            with Bootstrap(str(key), processes, backend.timeout(), advice) as bootstrap:
                process_group.agreements[key] = _agree(backend, bootstrap, groups)
                if not process_group.agreements[key].error:
                    process_group.groups |= {_ids(group) for group in groups if _is_shared(group)}
                _process_groups[processes] = process_group
        agreement = process_group.agreements[key]
    if agreement.error:
        raise SetupError(agreement.error)
    return agreement.links


def _agree(backend: Any, bootstrap: Bootstrap, groups: Sequence[Sequence[Any]]) -> _Agreement:
    new = [group for group in groups if _is_shared(group) and not _is_open(_ids(group))]
    try:
        return _Agreement(_open_groups(backend, bootstrap, groups, new))
    except (SetupError, FatalSetupError) as error:
        _free(backend, bootstrap, [_ids(group) for group in new])
        if isinstance(error, FatalSetupError):
            raise RuntimeError(f"jaxreduce: {error}") from None
        return _Agreement(error=str(error))
    except BaseException:  # a process is missing, and may never unmap; keep our memory for it
        _close(backend, [_ids(group) for group in new])
        raise


def _open_groups(
    backend: Any,
    bootstrap: Bootstrap,
    groups: Sequence[Sequence[Any]],
    new: Sequence[Sequence[Any]],
) -> frozenset[str]:
    groups = [group for group in groups if _own(group)]
    own = [device.id for group in groups for _, device in _own(group)]
    described = bootstrap.step(lambda: {device: backend.gpu(device) for device in own})
    gpus = {
        device.id: _Gpu(device.process_index, *described(device.process_index)[str(device.id)])
        for group in groups
        for device in group
    }

    def export() -> dict[str, Any]:
        list(_connect(backend, groups, gpus))  # a refusal, which must not pass for a fatal error
        handles: dict[str, Any] = {}
        for group in new:
            _allocate(backend, _ids(group), {gpus[device.id] for device in group})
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
        return list(_connect(backend, groups, gpus))

    bootstrap.step(functools.partial(import_, bootstrap.step(export)))
    return frozenset(bootstrap.union(verify))


@dataclasses.dataclass(frozen=True)
class _Gpu:
    process: int
    bus: str
    sms: int
    devices: int  # how many of that process's devices it is


def _allocate(backend: Any, ids: Ids, gpus: set[_Gpu]) -> None:
    ranks_per_gpu = collections.Counter[str]()
    for gpu in gpus:
        ranks_per_gpu[gpu.bus] += gpu.devices
    backend.drop_group(ids)  # what an attempt that timed out has left
    try:
        backend.add_shared_group(ids, max(ranks_per_gpu.values()), min(gpu.sms for gpu in gpus))
    except RuntimeError as error:
        raise FatalSetupError(str(error)) from error


def _connect(backend: Any, groups: Sequence[Sequence[Any]], gpus: dict[int, _Gpu]) -> Iterator[str]:
    for group in groups:
        for (_, source), target in itertools.product(_own(group), group):
            if target.process_index != source.process_index:
                link = backend.link(source.id, gpus[target.id].bus)
            else:
                link = backend.connect(source.id, target.id)
            if len(group) > 2:
                yield link


def release(backend: Any) -> None:
    """Frees the groups that no process uses. All that have opened one together take part."""
    with _lock:
        for processes in sorted(_process_groups, key=sorted):
            _release_together(backend, processes)
        for ids, _, _ in backend.groups():  # this process's own, and what failed attempts left
            if not _is_open(tuple(ids)):
                backend.drop_group(ids)


def _release_together(backend: Any, processes: frozenset[int]) -> None:
    advice = "Every process must call jaxreduce.release()"
    groups = _process_groups[processes].groups
    held = groups & {tuple(ids) for ids, in_use, _ in backend.groups() if in_use}
    with Bootstrap("release", processes, backend.timeout(), advice) as bootstrap:
        used = bootstrap.union(lambda: [*map(str, held)])
        _process_groups[processes] = _ProcessGroup(
            groups={ids for ids in groups if str(ids) in used}
        )
        _free(backend, bootstrap, [ids for ids in groups if not _is_open(ids)])
        if not used:
            del _process_groups[processes]


def _free(backend: Any, bootstrap: Bootstrap, groups: Sequence[Ids]) -> None:
    """Memory may be freed only once no other process has it mapped."""
    _close(backend, groups)
    bootstrap.step(lambda: None)
    for ids in groups:
        backend.drop_group(ids)


def _close(backend: Any, groups: Sequence[Ids]) -> None:
    for ids, _, _ in backend.groups():
        if tuple(ids) in groups:
            backend.close_group(ids)


def _is_open(ids: Ids) -> bool:
    return any(ids in process_group.groups for process_group in _process_groups.values())


def _is_shared(group: Sequence[Any]) -> bool:
    return 0 < len(_own(group)) < len(group)


def _ids(group: Sequence[Any]) -> Ids:
    return tuple(device.id for device in group)


def _own(group: Sequence[Any]) -> list[tuple[int, Any]]:
    return [
        (r, device) for r, device in enumerate(group) if device.process_index == jax.process_index()
    ]
