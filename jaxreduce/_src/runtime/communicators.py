"""Sets up and frees communicators, alone or together with the other processes of a host.

Within one process, the kernels allocate a communicator when its first program is compiled. Between
processes it must exist before that, because its workspaces are exchanged through the bootstrap. So
must one in host memory, because a call still has to fall back if the host refuses to pin that.
"""

import dataclasses
import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax

from jaxreduce._src.core.log import logger
from jaxreduce._src.core.topology import DeviceGroup, Topology
from jaxreduce._src.runtime import backends
from jaxreduce._src.runtime.bootstrap import Bootstrap, FatalSetupError, SetupError
from jaxreduce._src.runtime.extension import CommunicatorKey, GpuExtension


@dataclasses.dataclass
class _ProcessGroup:
    """What some processes have set up together. They also change it only together."""

    # For the communicators of each call so far: why their set-up failed, or None.
    errors: dict[tuple[CommunicatorKey, ...], str | None] = dataclasses.field(default_factory=dict)
    shared: set[CommunicatorKey] = dataclasses.field(default_factory=set)  # with a local rank


_lock = threading.Lock()
_process_groups: dict[frozenset[int], _ProcessGroup] = {}
_local_errors: dict[tuple[CommunicatorKey, ...], str] = {}  # until `release` has made room


def ensure(
    topology: Topology, name: str, groups: Sequence[DeviceGroup], *, dry_run: bool = False
) -> None:
    """Makes a call's groups ready for their kernels, or raises a `SetupError`.

    The first time, every process with a device in any group takes part, and all get the same
    outcome. A dry run does not involve other processes: it only repeats an earlier outcome.
    """
    processes = topology.processes([device for group in groups for device in group])
    if jax.process_index() not in processes:  # it may lower the program, but runs none of it
        return
    keys = tuple((name, group) for group in groups)
    setup = _Setup(backends.load_gpu(topology.platform), topology, keys)
    if len(processes) == 1:
        if keys not in _local_errors:
            try:
                return setup.connect() if dry_run else setup.prepare()
            except RuntimeError as error:
                _local_errors[keys] = str(error).removeprefix("jaxreduce: ")
        raise SetupError(_local_errors[keys])
    with _lock:
        known = _process_groups.get(processes, _ProcessGroup())
        if keys not in known.errors and not dry_run:
            advice = "Every process of the mesh must lower the same programs, in the same order"
            with Bootstrap(str(keys), processes, setup.module.timeout(), advice) as bootstrap:
                known.errors[keys] = setup.run(bootstrap)
                if not known.errors[keys]:
                    known.shared.update(filter(setup.is_shared, keys))
                _process_groups[processes] = known
            logger.debug("set-up of %s: %s", keys, known.errors[keys] or "done")
        if reason := known.errors.get(keys):
            raise SetupError(reason)


@dataclasses.dataclass(frozen=True)
class _Setup:
    """This process's part in setting up the communicators of one call."""

    module: GpuExtension
    topology: Topology
    keys: Sequence[CommunicatorKey]

    def run(self, bootstrap: Bootstrap) -> str | None:
        """Returns why the call must fall back, or None."""
        new = [key for key in self.keys if self.is_shared(key) and not _is_open(key)]
        try:
            bootstrap.step(self.prepare)
            handles = bootstrap.step(lambda: self._export(new))
            bootstrap.step(lambda: self._import(new, handles))
            bootstrap.step(lambda: self._verify(new))
        except (SetupError, FatalSetupError) as error:
            _free(self.module, bootstrap, new)
            if isinstance(error, FatalSetupError):
                raise RuntimeError(f"jaxreduce: {error}") from None
            return str(error)
        except BaseException:  # a process is missing and may never unmap, so keep the memory
            _close(self.module, new)
            raise
        return None

    def connect(self) -> None:
        for name, group in self.keys:
            for source, target in itertools.product(filter(self._is_local, group), repeat=2):
                self.module.connect(name, source, target)

    def prepare(self) -> None:
        """All that needs no other process."""
        self.connect()
        for key in self.keys:
            if key[0].startswith("host") and all(map(self._is_local, key[1])):
                self.module.open_communicator(key)

    def is_shared(self, key: CommunicatorKey) -> bool:
        return {self._is_local(device) for device in key[1]} == {False, True}

    def _is_local(self, device: int) -> bool:
        return self.topology.devices[device].process == jax.process_index()

    def _export(self, keys: Iterable[CommunicatorKey]) -> dict[str, Any]:
        handles = {}
        for key in keys:
            self.module.drop_communicator(key)  # left by an attempt that timed out
            try:
                self.module.add_shared_communicator(key, self.topology.colocation(key[1]))
            except RuntimeError as error:
                if key[0].startswith("host"):
                    raise
                raise FatalSetupError(str(error)) from error
            for rank, device in enumerate(key[1]):
                if self._is_local(device):
                    handles[str(device)] = self.module.export_workspace(key, rank)
        return handles

    def _import(self, keys: Iterable[CommunicatorKey], handles: Callable[[int], Any]) -> None:
        for key in keys:
            for rank, device in enumerate(key[1]):
                if not self._is_local(device):
                    handle = handles(self.topology.devices[device].process).get(str(device))
                    if handle is None:
                        raise RuntimeError(f"device {device} has its communicator open already")
                    self.module.import_workspace(key, rank, handle)

    def _verify(self, keys: Iterable[CommunicatorKey]) -> None:
        for key in keys:
            self.module.verify_imports(key)


def discard(module: GpuExtension, suffix: str, bootstrap: Bootstrap | None) -> None:
    """Frees the communicators whose names end so. No program may run on them any more."""
    keys = [key for key, _, _ in module.communicators() if key[0].endswith(suffix)]
    if not bootstrap:
        for key in keys:
            module.drop_communicator(key)
        return
    with _lock:
        for known in _process_groups.values():
            known.shared -= set(keys)
        _free(module, bootstrap, keys)


def release(module: GpuExtension) -> int:
    """Frees the communicators that no process uses, and returns the bytes freed in this one.

    All processes that have set one up together take part.
    """
    before = sum(size for _, _, size in module.communicators())
    _local_errors.clear()
    with _lock:
        for processes in sorted(_process_groups, key=sorted):
            _release_together(module, processes)
        for key, _, _ in module.communicators():  # local ones, and those of failed attempts
            if not _is_open(key):
                module.drop_communicator(key)
    return before - sum(size for _, _, size in module.communicators())


def _release_together(module: GpuExtension, processes: frozenset[int]) -> None:
    advice = "Every process must call jaxreduce.release()"
    shared = _process_groups[processes].shared
    held = shared & {key for key, in_use, _ in module.communicators() if in_use}
    with Bootstrap("release", processes, module.timeout(), advice) as bootstrap:
        used = bootstrap.union(lambda: [*map(str, held)])
        _process_groups[processes] = _ProcessGroup(shared={k for k in shared if str(k) in used})
        _free(module, bootstrap, [key for key in shared if not _is_open(key)])
        if not used:
            del _process_groups[processes]


def _free(module: GpuExtension, bootstrap: Bootstrap, keys: Sequence[CommunicatorKey]) -> None:
    """Memory may be freed only once no other process has it mapped."""
    _close(module, keys)
    bootstrap.step(lambda: None)
    for key in keys:
        module.drop_communicator(key)


def _close(module: GpuExtension, keys: Sequence[CommunicatorKey]) -> None:
    for key, _, _ in module.communicators():
        if key in keys:
            module.close_communicator(key)


def _is_open(key: CommunicatorKey) -> bool:
    return any(key in known.shared for known in _process_groups.values())
