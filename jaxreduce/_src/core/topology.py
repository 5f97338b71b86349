"""A machine as plain data: where each device is, and how the GPUs are connected."""

import collections
import dataclasses
import enum
import itertools
from collections.abc import Mapping, Sequence

DeviceGroup = tuple[int, ...]  # device ids, in rank order


class Interconnect(enum.StrEnum):
    SAME_GPU = "same GPU"
    NVLINK = "nvlink"
    PCIE = "pcie"
    NO_PEER_ACCESS = "no peer access"
    HIDDEN = "hidden"  # the process cannot see the other GPU


@dataclasses.dataclass(frozen=True)
class Gpu:
    """A physical GPU, as one process sees it."""

    bus: str  # its PCI address, which is the same in every process of the host
    sms: int
    devices: int  # how many of the process's devices are this GPU
    interconnects: Mapping[str, str]  # to each GPU that the process can see, by PCI address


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
