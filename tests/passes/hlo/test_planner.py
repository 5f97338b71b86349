"""What the pass leaves to XLA on machines of other kinds. The machines are plain data."""

import types

import pytest

from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Device, Gpu, PciLocation, Topology
from jaxreduce._src.lowering import requests
from jaxreduce._src.passes.hlo.late.deciding import Operand, Planner, Request
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.planning.selection import Fallback, Native
from jaxreduce._src.runtime import backends, communicators, discovery
from jaxreduce._src.runtime.tuning import Entry, Tuning

KIB, MIB = 1 << 10, 1 << 20


@pytest.fixture
def decide(monkeypatch):
    monkeypatch.setattr(backends, "platform_of", lambda _: "cuda")
    monkeypatch.setattr(requests, "for_platform", Native)
    monkeypatch.setattr(requests, "algorithm", lambda *_, **__: "two_shot")
    monkeypatch.setattr(requests, "bulk_algorithm", lambda *_: "two_shot")
    monkeypatch.setattr(communicators, "ensure", lambda *_, **__: None)

    def decide(size, hosts, link="nvlink", operation="psum", beside=(), **options):
        links = {str(i): link for i in range(len(hosts))}
        gpus = [Gpu(bus, 132, 1, links, PciLocation(0, ["switch"])) for bus in links]
        topology = Topology("cuda", {i: Device(0, hosts[i], gpu) for i, gpu in enumerate(gpus)})
        monkeypatch.setattr(discovery, "topology_of", lambda _: topology)
        devices = [
            types.SimpleNamespace(id=i, client=None, device_kind="H100") for i in topology.devices
        ]
        operands = [*beside, Operand([size // 4], "float32", "a gradient", "")]
        request = Request(operation, [[*topology.devices]], operands)
        return Planner(Settings.of(Options(**options), None), devices).decide(request)

    return decide


@pytest.mark.parametrize(("ranks", "limit"), [(2, 64 * MIB), (3, 32 * MIB), (8, 256 * KIB)])
@pytest.mark.parametrize("operation", ["psum", "psum_scatter"])
def test_large_sums_on_nvlink_stay_with_nccl(decide, ranks, limit, operation):
    assert not isinstance(decide(limit, "a" * ranks, operation=operation), Fallback)
    assert (
        "NCCL is likely to be faster" in decide(2 * limit, "a" * ranks, operation=operation).reason
    )


@pytest.mark.parametrize(
    "given",
    [
        {"deterministic": True},
        {"implementation": "native"},
        {"algorithm": "two_shot"},
        {"compression": "q8"},
        {"operation": "all_gather"},
        {"link": "same GPU"},
    ],
    ids=str,
)
def test_unless_something_says_otherwise(decide, given):
    (launch,) = decide(64 * MIB, "a" * 8, **given)
    assert isinstance(launch.selection, Native) and launch.codec == given.get("compression")


def test_gpus_that_are_hidden_might_have_nvlink(decide):
    with pytest.warns(RuntimeWarning, match="NCCL may have NVLink.*JAXREDUCE_TRANSPORT=host"):
        assert isinstance(decide(MIB, "aa", "hidden", "all_gather"), Fallback)
    (launch,) = decide(64 * MIB, "aa", "no peer access")
    assert launch.selection.transport == "host"


def test_a_measurement_outranks_the_limit(decide, tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_text(Tuning("H100", [Entry("psum", 8, 1, MIB, ["two_shot", "xla"])]).to_json())
    monkeypatch.setenv("JAXREDUCE_TUNING", str(path))
    assert not isinstance(decide(MIB, "a" * 8), Fallback)


def test_a_sum_too_small_to_compress_is_still_under_the_limit(decide):
    assert "NCCL is likely" in decide(512 * KIB, "a" * 8, compression="q8").reason


def test_a_slow_link_gains_from_compression_sooner(decide):
    assert [
        decide(64 * KIB, "aa", link, compression="q8")[0].codec for link in ("nvlink", "pcie")
    ] == [None, "q8"]


def test_groups_that_span_hosts_stay_with_xla(decide):
    assert decide(KIB, "aabb").reason == "the group spans hosts"


@pytest.mark.parametrize(("ranks", "link"), [(8, "nvlink"), (4, "pcie")])
def test_the_exact_part_of_a_combined_sum_follows_the_compressed_one(decide, ranks, link):
    statistic = Operand([MIB], "float32", "a statistic", "")
    launches = decide(4 * MIB, "a" * ranks, link, beside=[statistic], compression="q8")
    assert [(x.operands, x.codec) for x in launches] == [([0], None), ([1], "q8")]


def test_a_part_that_keeps_it_with_xla_is_reported(decide):
    counts = Operand([8], "int8", "a statistic", "")
    with pytest.warns(RuntimeWarning, match="without compression='q8', because.*not int8"):
        assert isinstance(decide(4 * MIB, "aa", beside=[counts], compression="q8"), Fallback)
