"""The selection, from plain data and without any device."""

import dataclasses

import numpy as np
import pytest

from jaxreduce._src.core.collectives import ALL_GATHER, ALL_REDUCE, COLLECTIVES
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Device, Gpu, PciLocation, Topology
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.planning import selection
from jaxreduce._src.planning.plans import Launch
from jaxreduce._src.planning.selection import Fallback, Native
from jaxreduce._src.runtime import backends
from jaxreduce._src.runtime.tuning import Entry, Tuning

FLOAT32 = np.dtype(np.float32)


@pytest.fixture(autouse=True)
def no_extension(monkeypatch):
    monkeypatch.delattr(backends, "load")


def machine(interconnect=lambda source, target: "nvlink", hosts="aaaa"):
    def device(i):
        interconnects = {f"bus {j}": interconnect(i, j) for j in range(len(hosts))}
        gpu = Gpu(f"bus {i}", 132, 1, interconnects, PciLocation(0, ["the switch"]))
        return Device(process=i, host=hosts[i], gpu=gpu)

    return Topology("cuda", {i: device(i) for i in range(len(hosts))})


def select(groups, topology, spec=ALL_REDUCE, dtype=FLOAT32, tuning=None, size=4096, **options):
    return selection.select(spec, groups, dtype, size, topology, Options(**options), tuning)


def tuned(*ranking):
    return Tuning("H100", [Entry("psum", 4, 4, 4096, ranking)])


@pytest.mark.parametrize("spec", COLLECTIVES, ids=repr)
def test_nvlink_is_native(spec):
    assert select([(2, 0), (1, 3)], machine(), spec) == Native("cuda", ((2, 0), (1, 3)), "peer")


def test_only_a_reduction_limits_the_dtype():
    assert "not int16" in select([(0, 1)], machine(), dtype=np.dtype(np.int16)).reason
    assert isinstance(select([(0, 1)], machine(), dtype=np.dtype(np.int32)), Native)
    assert isinstance(select([(0, 1)], machine(), ALL_GATHER, np.dtype(np.int16)), Native)


def test_one_pair_without_peer_access_sends_every_rank_through_host_memory():
    topology = machine(lambda *pair: "no peer access" if pair == (3, 2) else "nvlink")
    assert select([(0, 2), (1, 3)], topology).transport == "peer"
    selected = Launch(select([(0, 1), (2, 3)], topology, size=1 << 30), Options()).accept()
    assert selected.remarks == [
        "through host memory, because device 3 has no peer access to device 2"
    ]

    only_peer = dataclasses.replace(topology, transport="peer")
    with pytest.warns(RuntimeWarning, match="XLA: device 3 has no peer access to device 2"):
        assert Launch(select([(0, 1), (2, 3)], only_peer), Options()).accept() is None


def test_hidden_gpus_go_through_host_memory_with_advice():
    launch = Launch(select([(0, 1)], machine(lambda *_: "hidden")), Options())
    with pytest.warns(RuntimeWarning, match="through host memory.*CUDA_VISIBLE_DEVICES"):
        assert launch.accept().transport == "host"


def test_more_than_two_gpus_on_a_switch_leave_large_uncompressed_calls_to_xla():
    pcie, ranks, large = machine(lambda *_: "pcie"), [(0, 1, 2, 3)], (256 << 10) + 4
    assert select([(0, 1)], pcie, size=large).transport == "peer"
    assert select(ranks, pcie, size=256 << 10).transport == "peer"
    assert "only by PCIe" in select(ranks, pcie, size=large).reason
    assert "only by PCIe" in select(ranks, pcie, ALL_GATHER, size=large // 4).reason
    for options in {"implementation": "native"}, {"compression": "q8"}, {"algorithm": "pairwise"}:
        assert select(ranks, pcie, size=large, **options).transport == "peer"
    lossless = {"size": large, "compression": "lossless"}
    assert select(ranks, pcie, **lossless).transport == "peer"
    assert "only by PCIe" in select(ranks, pcie, dtype=np.dtype(np.float16), **lossless).reason
    fused = selection.select_groups(ranks, pcie, Options(compression="q8").requirements)
    assert fused.transport == "peer"
    for name in "peer", "host":
        assert (
            select(ranks, dataclasses.replace(pcie, transport=name), size=large).transport == name
        )


def test_the_tuning_file_chooses_among_peer_host_and_xla():
    def chosen(*ranking, **settings):
        pcie = dataclasses.replace(machine(lambda *_: "pcie"), **settings)
        selected = select([(0, 1, 2, 3)], pcie, tuning=tuned(*ranking), size=1 << 30)
        return isinstance(selected, Native) and (selected.transport, selected.algorithm)

    assert (
        chosen("pairwise", "host")
        == chosen("host", "pairwise", transport="peer")
        == ("peer", "pairwise")
    )
    assert chosen("host", "pairwise") == ("host", None)
    assert chosen("two_shot", "xla", transport="host") == ("host", None)
    assert chosen("host two_shot", "xla") == ("host", "two_shot")
    assert not chosen("xla", "host")


def test_tuning_never_takes_the_rank_order_away():
    ranks, tuning = [(0, 1, 2, 3)], tuned("xla", "two_shot", "one_shot")
    assert "XLA faster" in select(ranks, machine(), tuning=tuning).reason
    assert select(ranks, machine(), tuning=tuning, deterministic=True).algorithm == "two_shot"
    assert select(ranks, machine(), tuning=tuning, algorithm="one_shot").algorithm == "one_shot"


def test_between_processes_direct_becomes_two_shot_with_a_warning():
    ranks = [(0, 1, 2, 3)]
    assert select(ranks, machine(), tuning=tuned("direct", "one_shot")).algorithm == "one_shot"
    launch = Launch(select(ranks, machine(), algorithm="direct"), Options())
    with pytest.warns(RuntimeWarning, match="because a group spans several processes"):
        assert launch.accept().algorithm == "two_shot"


def test_direct_is_the_default_on_nvlink_but_not_on_pcie():
    topology = machine(lambda *pair: "pcie" if 3 in pair else "nvlink")
    devices = {i: Device(gpu=device.gpu) for i, device in topology.devices.items()}
    assert Topology("cuda", devices).prefers_direct((0, 1, 2))
    assert not Topology("cuda", devices).prefers_direct((2, 3))
    only_peer, on_host = (Topology("cuda", devices, transport=name) for name in ("peer", "host"))
    assert select([(2, 3)], only_peer, algorithm="direct").algorithm == "direct"
    assert "host memory" in select([(0, 1)], on_host, algorithm="direct").unmet


def test_a_group_that_spans_hosts_is_native_within_each():
    topology = machine(hosts="abab")
    selected = select([(0, 1, 2, 3)], topology)
    assert (selected.groups, selected.hierarchy.ranks) == (((0, 2), (1, 3)),) * 2
    assert isinstance(select([(0, 1, 2, 3)], topology, deterministic=True), Fallback)
    assert isinstance(select([(0, 1, 2)], topology), Fallback)


def test_a_custom_call_is_described_without_tracing():
    selected = select([(2, 0), (1, 3)], machine())
    call = custom_calls.describe_collective(ALL_GATHER, selected, FLOAT32, 10)
    assert call.target == "jaxreduce_all_gather"
    assert (call.operands[0].shape, call.results[0].shape) == ((12,), (2, 12))  # whole vectors
    assert call.attributes["devices"].tolist() == call.prologue["devices"].tolist() == [2, 0, 1, 3]
    assert call.attributes["transport"] == "peer"
