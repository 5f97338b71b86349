"""What jaxreduce learns from NVML. A machine without a GPU lacks the library."""

import types

import jax
import pynvml
import pytest
from harness import ON_GPU, needs_gpu

from jaxreduce._src.runtime import discovery, nvml


def unsupported(*_):
    raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)


@pytest.fixture
def bridged(monkeypatch):
    """GPUs 0 and 1 have a bridge, 2 has none, and a cgroup denies 3."""
    answers = {
        "nvmlInit": lambda: None,
        "nvmlSystemGetDriverVersion": lambda: "580",
        "nvmlDeviceGetCount": lambda: 4,
        "nvmlDeviceGetHandleByPciBusId": lambda bus: int(bus[5:7], 16) - 10,
        "nvmlDeviceGetHandleByIndex": lambda index: index if index < 3 else unsupported(),
        "nvmlDeviceGetUUID": "GPU-{}".format,
        "nvmlDeviceGetPciInfo": lambda gpu: types.SimpleNamespace(domain=0, bus=10 + gpu, device=0),
        "nvmlDeviceGetP2PStatus": lambda a, b, _: int({a, b} != {0, 1}),
        "nvmlDeviceGetNvLinkState": lambda gpu, link: link == 5 if gpu < 2 else unsupported(),
        "nvmlDeviceGetGpuFabricInfoV": unsupported,
    }
    for name, answer in answers.items():
        assert hasattr(pynvml, name)
        monkeypatch.setattr(pynvml, name, answer)


def test_a_bridge_joins_two_of_them(bridged):
    links = {"0000:0B:00.0": True, "0000:0C:00.0": False}
    assert nvml.describe("0000:0A:00.0") == nvml.Facts("GPU-0", "580", links, True, None)
    assert not nvml.describe("0000:0C:00.0").has_nvlink


@pytest.mark.parametrize(("cluster", "fabric"), [(0, None), (1, "01" + "00" * 15 + "/7")])
def test_only_a_rack_has_a_fabric(bridged, monkeypatch, cluster, fabric):
    def fill(_, pointer):
        info = pointer._obj
        info.clusterUuid[0], info.cliqueId = cluster, 7
        info.state = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED

    monkeypatch.setattr(pynvml, "nvmlDeviceGetGpuFabricInfoV", fill)
    assert nvml.describe("0000:0A:00.0").fabric == fabric


@pytest.mark.skipif(ON_GPU, reason="needs a machine without the driver")
def test_without_the_library_nothing_is_known():
    assert nvml.describe("0000:0A:00.0") == nvml.Facts()


@needs_gpu
def test_the_real_library_knows_our_gpu():
    (device,) = discovery.topology_of(jax.devices()[:1]).devices.values()
    assert device.gpu.uuid.startswith("GPU-") and "driver unknown" not in device.gpu.software
