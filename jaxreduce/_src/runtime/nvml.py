"""What NVIDIA's management library knows about a GPU. It comes with the driver.

CUDA can't tell NVLink from PCIe, and hides the GPUs outside CUDA_VISIBLE_DEVICES.
"""

import contextlib
import ctypes
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import pynvml


class Facts(NamedTuple):
    """A container may lack the library, and then nothing is known."""

    uuid: str = ""
    driver: str = ""
    nvlink_to: Mapping[str, bool] = {}  # by the PCI address of each other GPU that it sees
    has_nvlink: bool = False
    fabric: str | None = None


def describe(bus: str) -> Facts:
    try:
        pynvml.nvmlInit()
        own = pynvml.nvmlDeviceGetHandleByPciBusId(bus)
        uuid, driver = pynvml.nvmlDeviceGetUUID(own), pynvml.nvmlSystemGetDriverVersion()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError:
        return Facts()
    nvlink_to = {}
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):  # a cgroup may deny that GPU
            other = pynvml.nvmlDeviceGetHandleByIndex(index)
            status = _ask(
                pynvml.nvmlDeviceGetP2PStatus, own, other, pynvml.NVML_P2P_CAPS_INDEX_NVLINK
            )
            nvlink_to[_bus(other)] = status == pynvml.NVML_P2P_STATUS_OK
    nvlink_to.pop(bus, None)
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    has_nvlink = any(_ask(pynvml.nvmlDeviceGetNvLinkState, own, link) for link in links)
    return Facts(uuid, driver, nvlink_to, has_nvlink, _ask(_fabric, own))


def _ask(question: Callable[..., Any], *arguments: Any) -> Any:
    """None if the GPU or its driver does not support the question."""
    with contextlib.suppress(pynvml.NVMLError):
        return question(*arguments)


def _bus(gpu: Any) -> str:
    """As CUDA writes it."""
    info = pynvml.nvmlDeviceGetPciInfo(gpu)
    return f"{info.domain:04X}:{info.bus:02X}:{info.device:02X}.0"


def _fabric(gpu: Any) -> str | None:
    """The switches of a single host report a cluster of all zeros."""
    info = pynvml.c_nvmlGpuFabricInfoV_t()
    pynvml.nvmlDeviceGetGpuFabricInfoV(gpu, ctypes.byref(info))
    cluster = bytes(info.clusterUuid)
    is_ready = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and any(cluster)
    return f"{cluster.hex()}/{info.cliqueId}" if is_ready else None
