"""A machine as plain data: where each device is, and how the GPUs are connected."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

DeviceGroup = tuple[int, ...]  # device ids, in rank order


class Interconnect(enum.StrEnum):
    SAME_GPU = "same GPU"
    NVLINK = "nvlink"
    PCIE = "pcie"
    NO_PEER_ACCESS = "no peer access"
    HIDDEN = "hidden"  # the process cannot see the other GPU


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


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A physical GPU, as one process sees it."""

    bus: str  # its PCI address, which is the same in every process of the host
    sms: int
    devices: int  # how many of the process's devices are this GPU
    interconnects: Mapping[str, str]  # to each GPU that the process can see, by PCI address
    location: PciLocation | None = None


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

    def processes(self, group: Sequence[int]) -> frozenset[int]:
        return frozenset(self.devices[device].process for device in group)

    def interconnects(self, group: DeviceGroup) -> dict[tuple[int, int], Interconnect]:
        """For each ordered pair of a group of GPUs on one host."""
        return {
            (source, target): Interconnect(
                self._gpu(source).interconnects.get(self._gpu(target).bus, Interconnect.HIDDEN)
            )
            for source, target in itertools.permutations(group, 2)
        }

    def distance(self, source: int, target: int) -> Distance:
        """Between two GPUs of one host. Where that is not known, it is the most that it can be."""
        first, second = self._gpu(source), self._gpu(target)
        if first.bus == second.bus:
            return Distance.LOC
        if first.interconnects.get(second.bus) == Interconnect.NVLINK:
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
        for group in groups:
            for (source, target), interconnect in self.interconnects(group).items():
                if reason := self.why_forbidden(source, target):
                    return reason
                if interconnect == Interconnect.NO_PEER_ACCESS:
                    return f"device {source} has no peer access to device {target}"
        return None

    def has_fast_link(self, group: DeviceGroup) -> bool:
        """Whether no traffic of a group of GPUs has to cross PCIe."""
        fast = {Interconnect.SAME_GPU, Interconnect.NVLINK}
        is_ruled_out = self.transport == "host" or self.why_no_peer_access([group])
        return not is_ruled_out and {*self.interconnects(group).values()} <= fast

    def why_not_direct(self, groups: Sequence[DeviceGroup]) -> str | None:
        """Why the ranks of these groups may not touch each other's buffers."""
        if any(len(self.processes(group)) > 1 for group in groups):
            return "a group spans several processes"
        return None if self.allows_direct else "JAXREDUCE_DIRECT is 0"

    def prefers_direct(self, group: DeviceGroup) -> bool:
        """For a group of GPUs. PCIe carries a read from a peer far more slowly than a write."""
        return not self.why_not_direct([group]) and self.has_fast_link(group)

    def gpu_share(self, group: DeviceGroup) -> tuple[int, int]:
        """The most ranks that can run on one of the group's GPUs, and the fewest SMs of any."""
        views = {(self.devices[d].process, self._gpu(d).bus): self._gpu(d) for d in group}
        ranks = collections.Counter[str]()
        for gpu in views.values():
            ranks[gpu.bus] += gpu.devices
        return max(ranks.values()), min(gpu.sms for gpu in views.values())

    def is_one_context(self, group: DeviceGroup) -> bool:
        """Whether all ranks of the group are one GPU in one process."""
        return len({(self.devices[d].process, self._gpu(d).bus) for d in group}) == 1

    def _gpu(self, device: int) -> Gpu:
        gpu = self.devices[device].gpu
        assert gpu is not None
        return gpu
