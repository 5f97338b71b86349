"""A machine as plain data: where each device is, and how the GPUs are connected."""

import collections
import dataclasses
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxreduce._src.core.digests import digest

DeviceGroup = tuple[int, ...]  # device ids, in rank order


class Interconnect(enum.StrEnum):
    SAME_GPU = "same GPU"
    NVLINK = "nvlink"
    PCIE = "pcie"
    NO_PEER_ACCESS = "no peer access"
    HIDDEN = "hidden"  # the process cannot see the other GPU, and knows of no NVLink to it


class Distance(enum.IntEnum):
    """How far apart two GPUs are, by the names and in the order of NCCL_P2P_LEVEL."""

    LOC = enum.auto()  # they are one GPU
    NVL = enum.auto()  # NVLink joins them
    NVB = enum.auto()
    C2C = enum.auto()
    PIX = enum.auto()  # they are on one PCIe switch
    PXB = enum.auto()  # several switches join them
    P2C = enum.auto()
    PXN = enum.auto()
    PHB = enum.auto()  # their traffic passes through a CPU
    SYS = enum.auto()  # it passes between NUMA nodes, or the path is unknown


@dataclasses.dataclass(frozen=True)
class PeerLimit:
    """The farthest that peer access may reach."""

    distance: Distance
    setting: str  # for messages


class PciLocation(NamedTuple):
    numa_node: int
    switches: Sequence[str]  # from the CPU down to the GPU


class Colocation(NamedTuple):
    """How ranks share their GPUs. cpp/gpu/comm/shape.h describes the fields."""

    ranks_per_gpu: int
    sms: int
    most_blocks: int


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A physical GPU, as one process sees it."""

    bus: str  # its PCI address, which is the same in every process of the host
    colocation: Colocation  # of this process's devices
    interconnects: Mapping[str, str]  # to each GPU that the process knows of, by PCI address
    location: PciLocation | None = None
    has_nvlink: bool = False
    has_multicast: bool = False  # its NVSwitch can add
    fabric: str | None = None  # the same on all hosts that NVLink joins
    uuid: str = ""
    software: str = ""  # its model, and the versions of all that drives it
    faults: Mapping[str, str] = dataclasses.field(default_factory=dict)  # by a kernel's name


@dataclasses.dataclass(frozen=True)
class Device:
    process: int = 0
    host: str = ""
    gpu: Gpu | None = None


@dataclasses.dataclass(frozen=True)
class Topology:
    """All processes of a mesh hold the same one, so all ranks make the same selection."""

    platform: str
    devices: Mapping[int, Device]  # by JAX's device id
    obstacle: str | None = None  # why these devices cannot use the kernels together
    peer_limit: PeerLimit | None = None
    allows_direct: bool = True  # JAXREDUCE_DIRECT
    transport: str = "auto"  # JAXREDUCE_TRANSPORT
    workspace_bytes: int = 0
    # The most blocks and threads of a low-latency kernel, by the number of ranks.
    low_latency_grids: Mapping[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    faults: Mapping[str, str] = dataclasses.field(default_factory=dict)  # why kernels are not used

    def processes(self, group: Sequence[int]) -> frozenset[int]:
        return frozenset(self.devices[device].process for device in group)

    def spans_hosts(self, groups: Sequence[DeviceGroup]) -> bool:
        return any(len({self.devices[device].host for device in group}) > 1 for group in groups)

    @staticmethod
    def pairs(group: DeviceGroup) -> Iterator[tuple[int, int]]:
        return itertools.permutations(group, 2)

    def unlike_pairs(self, groups: Sequence[DeviceGroup]) -> Sequence[tuple[int, int]]:
        """The first pair of GPUs with each kind of link. A cluster has thousands of pairs."""
        if (key := tuple(groups)) not in self._unlike_pairs:
            firsts: dict[object, tuple[int, int]] = {}
            for pair in itertools.chain.from_iterable(map(self.pairs, groups)):
                firsts.setdefault((self.interconnect(*pair), self.distance(*pair)), pair)
            self._unlike_pairs[key] = [*firsts.values()]
        return self._unlike_pairs[key]

    @functools.cached_property
    def _unlike_pairs(self) -> dict[object, Sequence[tuple[int, int]]]:
        return {}

    def interconnect(self, source: int, target: int) -> Interconnect:
        """Between two GPUs of one host. A container may be told nothing of the other GPU."""
        first, second = self.gpu(source), self.gpu(target)
        guess = (
            Interconnect.NVLINK if first.has_nvlink and second.has_nvlink else Interconnect.HIDDEN
        )
        return Interconnect(first.interconnects.get(second.bus, guess))

    def distance(self, source: int, target: int) -> Distance:
        """Between two GPUs of one host. Where that is not known, it is the most that it can be."""
        first, second = self.gpu(source), self.gpu(target)
        if first.bus == second.bus:
            return Distance.LOC
        if self.interconnect(source, target) == Interconnect.NVLINK:
            return Distance.NVL
        if not (first.location and second.location):
            return Distance.SYS
        (node, switches), (other_node, other_switches) = first.location, second.location
        if set(switches) & set(other_switches):
            return Distance.PIX if switches[-1] == other_switches[-1] else Distance.PXB
        return Distance.PHB if node == other_node else Distance.SYS

    def why_forbidden(self, source: int, target: int) -> str | None:
        """Why the settings rule out peer access between two GPUs of one host."""
        if not self.peer_limit or self.distance(source, target) <= self.peer_limit.distance:
            return None
        return f"{self.peer_limit.setting} forbids peer access from device {source} to {target}"

    def why_no_peer_access(self, groups: Sequence[DeviceGroup]) -> str | None:
        """Why a GPU of these groups cannot, or may not, write to another's memory."""
        for source, target in self.unlike_pairs(groups):
            if reason := self.why_forbidden(source, target):
                return reason
            if self.interconnect(source, target) == Interconnect.NO_PEER_ACCESS:
                return f"device {source} has no peer access to device {target}"
        return None

    def is_fast(self, source: int, target: int) -> bool:
        """Whether the traffic between two GPUs of one host need not cross PCIe."""
        return self.distance(source, target) <= Distance.NVL and not self.why_forbidden(
            source, target
        )

    def has_fast_links(self, groups: Sequence[DeviceGroup]) -> bool:
        pairs = self.unlike_pairs(groups)
        return self.transport != "host" and all(itertools.starmap(self.is_fast, pairs))

    @functools.cached_property
    def build(self) -> str:
        """The same for all machines with such processes, GPUs and links."""
        by_host: dict[str, list[int]] = {}
        for id, device in sorted(self.devices.items()):
            by_host.setdefault(device.host, []).append(id)
        return digest(
            [
                (
                    [(self.devices[d].process, self.gpu(d).software) for d in ids],
                    [(self.interconnect(*p), self.distance(*p)) for p in self.pairs((*ids,))],
                )
                for ids in by_host.values()
            ]
        )

    def is_one_fabric(self, group: DeviceGroup) -> bool:
        """Whether NVLink joins all of a group's hosts."""
        fabrics = {gpu.fabric if (gpu := self.devices[d].gpu) else None for d in group}
        return len(fabrics) == 1 and None not in fabrics

    def why_not_direct(self, groups: Sequence[DeviceGroup]) -> str | None:
        """Why the ranks of these groups may not touch each other's buffers."""
        if any(len(self.processes(group)) > 1 for group in groups):
            return "a group spans several processes"
        return None if self.allows_direct else "JAXREDUCE_DIRECT is 0"

    def colocation(self, devices: Iterable[int]) -> Colocation:
        """The tightest case among these GPUs. Several processes may use one of them."""
        views = {
            (self.devices[d].host, self.gpu(d).bus, self.devices[d].process): self.gpu(d).colocation
            for d in devices
        }
        ranks = collections.Counter[tuple[str, str]]()
        for (host, bus, _), view in views.items():
            ranks[host, bus] += view.ranks_per_gpu
        _, sms, blocks = zip(*views.values(), strict=True)
        return Colocation(max(ranks.values()), min(sms), min(blocks))

    def gpu(self, device: int) -> Gpu:
        gpu = self.devices[device].gpu
        assert gpu is not None
        return gpu
