"""Describes a GPU of this process, from CUDA, NVML and sysfs. Nothing is connected or run."""

import functools
import importlib.metadata

from jaxreduce._src.core.topology import Colocation, Gpu, Interconnect
from jaxreduce._src.runtime import measurements, nvml, peer_access
from jaxreduce._src.runtime.extension import GpuExtension
from jaxreduce._src.version import __version__


def describe(module: GpuExtension, device: int) -> Gpu:
    model, bus, colocation, has_peer_access, has_multicast = module.describe_gpu(device)
    facts = nvml.describe(bus)

    def interconnect(other: str) -> Interconnect:
        if other == bus:
            return Interconnect.SAME_GPU
        if not has_peer_access.get(other, True):
            return Interconnect.NO_PEER_ACCESS
        if facts.nvlink_to.get(other):
            return Interconnect.NVLINK
        return Interconnect.PCIE if other in has_peer_access else Interconnect.HIDDEN

    software = f"{model}, driver {facts.driver or 'unknown'}, {_versions()}"
    uuid = facts.uuid or bus
    return Gpu(
        bus,
        Colocation(*colocation),
        {
            other: interconnect(other).value
            for other in sorted({*has_peer_access, *facts.nvlink_to})
        },
        peer_access.locate(bus),
        facts.has_nvlink,
        has_multicast,
        facts.fabric,
        uuid,
        software,
        measurements.stored_faults(uuid, software),
    )


@functools.cache
def _versions() -> str:
    names = "jaxlib", "nvidia-nccl-cu12", "nvidia-nccl-cu13"
    firsts = (next(iter(importlib.metadata.distributions(name=name)), None) for name in names)
    return ", ".join([f"jaxreduce {__version__}", *(f"{x.name} {x.version}" for x in firsts if x)])
