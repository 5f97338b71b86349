"""NCCL's limits on peer access, from the settings and a sysfs tree to the selection."""

import machines
import pytest

from jaxreduce._src.core.topology import Device, Distance, Gpu, Topology
from jaxreduce._src.runtime import peer_access, peer_info

# Each GPU's NUMA node and path. A switch has an upstream and a downstream port.
SWITCH = "pci0000:00/0000:00:01.0/0000:01:00.0"
GPUS = [
    (0, f"{SWITCH}/0000:02:00.0/0000:0a:00.0"),
    (0, f"{SWITCH}/0000:02:01.0/0000:0b:00.0"),
    (0, f"{SWITCH}/0000:02:02.0/0000:03:00.0/0000:04:00.0/0000:0c:00.0"),
    (0, "pci0000:00/0000:00:02.0/0000:0d:00.0"),
    (1, "pci0000:80/0000:80:01.0/0000:8e:00.0"),
]


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.delenv("NCCL_P2P_DISABLE", raising=False)
    monkeypatch.delenv("NCCL_P2P_LEVEL", raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(tmp_path / "own.conf"))
    monkeypatch.setattr(peer_access, "_SYSTEM_FILE", str(tmp_path / "system.conf"))
    monkeypatch.setattr(peer_access, "_PCI_DEVICES", tmp_path)
    for node, path in GPUS:
        (device := tmp_path / path).mkdir(parents=True)
        (device / "numa_node").write_text(f"{node}\n")
        (tmp_path / device.name).symlink_to(device)


def topology(link):
    """The last GPU is missing from sysfs. With the link None, no GPU can see another."""
    buses = [path[-12:].upper() for _, path in GPUS] + ["0000:FF:00.0"]
    links = dict.fromkeys(buses, link) if link else {}
    gpus = [Gpu(bus, machines.H100, links, peer_access.locate(bus)) for bus in buses]
    devices = {i: Device(gpu=gpu) for i, gpu in enumerate(gpus)}
    return Topology("cuda", devices, peer_limit=peer_access.limit(), **machines.WORKSPACE)


def select(pair, link, **options):
    return machines.plan(topology(link), 4096, groups=[pair], **options).native


def peers(link, **options):
    return [i for i in range(1, 6) if select((0, i), link, **options).transport == "peer"]


@pytest.mark.parametrize(
    ("disable", "level", "expected"),
    [
        *((text, "SYS", "LOC") for text in ("1", " +1", "01", "0x1", "1 # hangs")),
        *((text, "PXB", "PXB") for text in ("0", "2", "10", "-1", "true", "")),
        *(("0", name, name) for name in ("LOC", "NVL", "NVB", "PIX", "PHB", "SYS")),
        *zip("0" * 7, "0123459", ["LOC", "PIX", "PXB", "PHB", "SYS", "SYS", "SYS"], strict=True),
        *(("0", text, None) for text in ("", "nvl", "-1", " 1", "²")),
    ],
)
def test_the_variables_are_read_as_nccl_reads_them(disable, level, expected, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", disable)
    monkeypatch.setenv("NCCL_P2P_LEVEL", level)
    limit = peer_access.limit()
    assert (limit and limit.distance.name) == expected


def test_nccls_files_are_read_after_the_environment(tmp_path, monkeypatch):
    (tmp_path / "system.conf").write_text("NCCL_P2P_LEVEL=PIX\nNCCL_P2P_DISABLE=1\n")
    (tmp_path / "own.conf").write_text("#NCCL_P2P_LEVEL=SYS\nNCCL_P2P_LEVEL=NVL\n")
    assert peer_access.limit().setting == "NCCL_P2P_DISABLE=1"
    monkeypatch.setenv("NCCL_P2P_DISABLE", "0")
    assert peer_access.limit().setting == "NCCL_P2P_LEVEL=NVL"


def test_distances():
    found = [topology("pcie").distance(0, other).name for other in range(6)]
    assert found == ["LOC", "PIX", "PXB", "PHB", "SYS", "SYS"]
    assert topology("nvlink").distance(0, 5) == Distance.NVL


@pytest.mark.parametrize(
    ("level", "partners"),
    [("NVL", []), ("PIX", [1]), ("PXB", [1, 2]), ("PHB", [1, 2, 3]), ("SYS", [1, 2, 3, 4, 5])],
)
def test_the_level_binds_every_option(level, partners, monkeypatch):
    monkeypatch.setenv("NCCL_P2P_LEVEL", level)
    assert peers("pcie") == peers("pcie", implementation="native") == partners
    assert peers(None) == partners
    assert peers("nvlink") == [1, 2, 3, 4, 5]


def test_by_default_a_pair_on_pcie_must_share_a_switch():
    assert peers("pcie") == [1, 2]
    assert "share a switch" in select((0, 3), "pcie").transport_reason


def test_ranks_on_one_gpu_need_no_peer_access(monkeypatch):
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    device = Device(gpu=Gpu("bus", machines.H100, {"bus": "same GPU"}))
    limit = peer_access.limit()
    shared = Topology("cuda", {0: device, 1: device}, peer_limit=limit, **machines.WORKSPACE)
    assert machines.plan(shared, 4096).native.transport == "peer"
    assert peers("nvlink") == []


def test_processes_with_different_limits_disagree(monkeypatch):
    unlimited = peer_info.PeerInfo("host", None, peer_info._settings())
    monkeypatch.setenv("NCCL_P2P_DISABLE", "1")
    limited = peer_info.PeerInfo("host", None, peer_info._settings())
    reason = peer_info.disagreement({0: limited, 1: unlimited})
    assert "'NCCL_P2P_DISABLE=1' in process 0 and '' in process 1" in reason
