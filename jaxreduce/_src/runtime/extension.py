"""The interface of the extension modules, which ffi/cpu/module.cc and ffi/gpu/module.cc define."""

from collections.abc import Mapping
from typing import Any, Protocol

from jaxreduce._src.core.topology import Colocation, DeviceGroup

CommunicatorKey = tuple[str, DeviceGroup]  # a name that begins with the transport's


class Extension(Protocol):
    """What every platform's module has."""

    targets: Mapping[str, Any]  # for jax.ffi.register_ffi_target, by name
    call_site_type: Any  # for jax.ffi.register_ffi_type
    constants: Mapping[str, int]  # those of core/constants.py that its kernels depend on
    codecs: Mapping[str, tuple[int, int]]  # each codec's block size and wire bytes
    has_sm90_gemm: bool

    def set_version(self, version: str, /) -> None:
        """A program whose calls name another is refused."""

    def set_devices(self, ordinals: Mapping[int, int], processes: Mapping[int, int], /) -> None:
        """Gives the ordinal of each local device id, and the process of every device id."""

    def timeout(self) -> float:
        """JAXREDUCE_TIMEOUT, in seconds."""

    def live_call_sites(self) -> int: ...

    def check(self) -> None:
        """Raises if a group has failed."""

    def forget_failures(self) -> None:
        """Lets the failed groups that hold no memory be used again."""


class GpuExtension(Extension, Protocol):
    """What the module of a platform with communicators has besides."""

    run_type: Any  # for jax.ffi.register_ffi_type

    def describe_gpu(
        self, device: int, /
    ) -> tuple[str, str, tuple[int, int, int], dict[str, bool], bool]:
        """Its model, bus and colocation, its peer access by bus, and whether it has multicast."""

    def load_kernels(self, device: int, /) -> None:
        """Raises the reason if this local device's GPU or its driver cannot run them."""

    def workspace_bytes(self) -> int:
        """The size of a new communicator's workspaces."""

    def host_barriers(self) -> int:
        """How often a rank of this process has come to a barrier on the host."""

    def keep_cold(self) -> None:
        """Makes the ranks meet around every launch, and not only in a program's first runs."""

    def begin_loading(self, devices: list[int], /) -> int:
        """Holds back other threads' runs. cpp/gpu/comm/load_lock.h has the details."""

    def end_loading(self, ticket: int, /) -> None: ...

    def low_latency_grid(self, ranks: int, colocation: Colocation, /) -> tuple[int, int]:
        """The most blocks and threads of such a kernel, in a new communicator."""

    def allows_direct(self) -> bool:
        """JAXREDUCE_DIRECT."""

    def direct_launches(self) -> tuple[int, int]:
        """How many launches of this process have lent their buffers, and how many could not."""

    def forbid_peer_access(self, source: int, target: int, reason: str, /) -> None:
        """Makes every later attempt to connect these local devices raise the reason."""

    def connect(self, communicator: str, source: int, target: int, /) -> None:
        """Lets one local device write to another's workspaces, or raises the reason why not."""

    def communicators(self) -> list[tuple[CommunicatorKey, bool, int]]:
        """Each one's key, whether a compiled program holds it, and its workspaces' bytes."""

    def open_communicator(self, key: CommunicatorKey, /) -> None:
        """Allocates one for devices of this process, before a compiled program needs it."""

    def add_shared_communicator(self, key: CommunicatorKey, colocation: Colocation, /) -> None: ...

    def export_workspace(self, key: CommunicatorKey, rank: int, /) -> list[int]: ...

    def import_workspace(self, key: CommunicatorKey, rank: int, handle: list[int], /) -> None: ...

    def verify_imports(self, key: CommunicatorKey, /) -> None: ...

    def close_communicator(self, key: CommunicatorKey, /) -> None:
        """Waits for its kernels, and unmaps the other processes' workspaces."""

    def drop_communicator(self, key: CommunicatorKey, /) -> None:
        """Frees it, unless a compiled program holds it."""
