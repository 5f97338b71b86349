"""What runs on machines of each kind while nothing has been measured."""

import itertools

import numpy as np
import pytest
from machines import KIB, MACHINES, MIB, choice, describe, plan

from jaxreduce._src.core.collectives import ALL_GATHER, ALL_REDUCE, COLLECTIVES, REDUCE_SCATTER
from jaxreduce._src.core.topology import Interconnect

ONE_TRIP, TWO_TRIPS = "one_shot low_latency", "two_shot low_latency"
SIZES = 4 * KIB, 128 * KIB, 4 * MIB, 64 * MIB
SUMS_UNDER_ENABLE = {
    "8 x H100": [f"peer {ONE_TRIP}", f"peer {TWO_TRIPS}", "peer two_shot direct", "NVSwitch"],
    "8 x A100": [f"peer {ONE_TRIP}", f"peer {TWO_TRIPS}", *["peer two_shot direct"] * 2],
    "bridged pairs": [f"host {ONE_TRIP}", "host two_shot simple", *["NCCL uses the NVLink"] * 2],
    "PCIe switch": [f"peer {ONE_TRIP}", "peer two_shot simple", *["joined only by PCIe"] * 2],
    "PCIe without peer access": [f"host {ONE_TRIP}", *["host two_shot simple"] * 3],
    "one visible GPU a process": [
        *(f"peer {ONE_TRIP}", f"peer {TWO_TRIPS}", "peer two_shot simple", "NVSwitch")
    ],
    "NVL72": ["the group spans hosts"] * 4,
}


@pytest.mark.parametrize("machine", MACHINES)
def test_sums_under_enable(machine):
    for size, expected in zip(SIZES, SUMS_UNDER_ENABLE[machine], strict=True):
        assert expected in choice(machine, size, enabled=True)


@pytest.mark.parametrize("machine", MACHINES)
def test_every_plan_can_run_and_all_ranks_keep_their_order_if_asked(machine):
    sizes = [12, 4 * KIB + 4, 300 * KIB, 8 * MIB, 1 << 30]
    for spec, size, ranks, arrays in itertools.product(COLLECTIVES, sizes, (2, 3, 4), (1, 3)):
        launch = plan(
            machine, size * ranks, spec, ranks, arrays=arrays, enabled=True, implementation="native"
        )
        assert launch.native.kernel.option in spec.algorithms


@pytest.mark.parametrize(("ranks", "largest"), [(4, 1024 * KIB), (8, 896 * KIB)])
def test_small_sums_on_nvlink_have_no_gap_in_the_low_latency_protocol(ranks, largest):
    for size, enabled in itertools.product(range(KIB, largest + 1, KIB), (False, True)):
        assert choice("8 x H100", size, groups=ranks, enabled=enabled).endswith("low_latency"), size


@pytest.mark.parametrize(("ranks", "limit"), [(2, 64 * MIB), (4, 32 * MIB), (8, 4 * MIB)])
def test_only_all_reduces_that_a_switch_can_add_have_a_limit(ranks, limit):
    def is_ours(machine, size, spec=ALL_REDUCE, enabled=True, **options):
        return choice(machine, size, spec, ranks, enabled=enabled, **options).startswith("peer")

    assert is_ours("8 x H100", limit) and not is_ours("8 x H100", 2 * limit)
    assert is_ours("8 x A100", 1 << 30)
    assert is_ours("8 x H100", 1 << 30, REDUCE_SCATTER) and is_ours("8 x H100", MIB, ALL_GATHER)
    assert is_ours("8 x H100", 1 << 30, enabled=False)  # its bits are promised
    for given in {"deterministic": True}, {"algorithm": "two_shot"}, {"compression": "q8"}:
        assert is_ours("8 x H100", 1 << 30, **given)


def test_a_bridged_pair_is_on_nvlink():
    pairs = [(0, 1), (2, 3), (4, 5), (6, 7)]
    assert choice("bridged pairs", 64 * MIB, groups=pairs) == "peer one_shot direct"
    assert "NCCL uses the NVLink" in choice("bridged pairs", MIB, ALL_GATHER, groups=4)


def test_peers_on_pcie_send_few_bytes():
    launch = plan("PCIe switch", 256 * KIB)
    assert (launch.native.link, launch.bytes_sent) == ("pcie", 448 * KIB)


def test_hidden_gpus_with_nvlink_go_to_xla_if_they_cannot_map_each_other():
    machine, failures = MACHINES["one visible GPU a process"], {"peer": "IPC is not allowed"}
    assert machine.interconnect(0, 1) == Interconnect.NVLINK
    launch = plan(machine, 4 * KIB, evidence={"failures": failures})
    with pytest.warns(RuntimeWarning, match="IPC is not allowed; NCCL may have NVLink"):
        assert launch.accept() is None


def test_hidden_gpus_without_nvlink_go_through_host_memory():
    machine = describe(None, "aa", apart=True)
    assert choice(machine, MIB, evidence={"failures": {"peer": "no IPC"}}).startswith("host")


def test_nvl72_is_not_split_into_hosts_unless_an_option_needs_that():
    assert "NCCL crosses in one step" in choice("NVL72", MIB)
    assert plan("NVL72", MIB, compression="q8").algorithm == "two_level"
    assert plan(describe(hosts="aaaabbbb"), MIB).algorithm == "two_level"
    assert choice("NVL72", KIB, groups=4, dtype=np.float16) == f"peer {ONE_TRIP}"
