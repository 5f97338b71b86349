"""Which codecs the pass chooses on machines of other kinds. The machines are plain data."""

import types

import machines
import pytest
from machines import KIB, MIB

from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.hlo.late import deciding
from jaxreduce._src.passes.hlo.late.deciding import Collective, Decider, Operand
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.planning.plans import Fallback, Native
from jaxreduce._src.runtime import backends, communicators, discovery
from jaxreduce._src.runtime.tuning import Entry, Tuning


@pytest.fixture
def decide(monkeypatch):
    monkeypatch.setattr(backends, "platform_of", lambda _: "cuda")
    monkeypatch.setattr(deciding, "for_platform", Native)
    monkeypatch.setattr(communicators, "ensure", lambda *_, **__: None)

    def decide(size, ranks, link="nvlink", beside=(), **options):
        topology = machines.describe(link, "a" * ranks, has_multicast=True)
        monkeypatch.setattr(discovery, "topology_of", lambda _: topology)
        devices = [
            types.SimpleNamespace(id=i, client=None, device_kind="H100") for i in topology.devices
        ]
        operands = [*beside, Operand([size // 4], "float32", "a gradient", "")]
        decider = Decider(Settings.of(Options(**options), None, fuse=False, tune=False), devices)
        return decider.decide([Collective("psum", [[*topology.devices]], operands)])[0]

    return decide


def test_a_tuning_entry_outranks_the_limit_for_sizes_near_its_own(decide, tmp_path, monkeypatch):
    path = tmp_path / "tuning.json"
    path.write_text(Tuning("H100", [Entry("psum", 8, 1, 8 * MIB, ["two_shot", "xla"])]).to_json())
    monkeypatch.setenv("JAXREDUCE_TUNING", str(path))
    assert decide(32 * MIB, 8)[0].algorithm == "two_shot"
    assert "NVSwitch" in decide(64 * MIB, 8)[0].selection.reason


def test_a_slow_link_gains_from_compression_sooner(decide):
    codecs = [decide(64 * KIB, 2, link, compression="q8")[0].codec for link in ("nvlink", "pcie")]
    assert codecs == [None, "q8"]


@pytest.mark.parametrize(("ranks", "link"), [(8, "nvlink"), (4, "pcie")])
def test_the_exact_part_of_a_combined_sum_follows_the_compressed_one(decide, ranks, link):
    statistic = Operand([4 * MIB], "float32", "a statistic", "")
    launches = decide(4 * MIB, ranks, link, beside=[statistic], compression="q8")
    assert [(x.operands, x.codec, x.native.transport) for x in launches] == [
        ([0], None, "peer"),
        ([1], "q8", "peer"),
    ]


def test_each_dtype_of_a_combined_sum_has_its_launch_and_only_narrow_floats_a_codec(decide):
    others = [Operand([MIB], dtype, "a gradient", "") for dtype in ("float64", "int16")]
    with pytest.warns(UserWarning, match="sends float64 values without compression='q8'"):
        launches = decide(4 * MIB, 2, beside=others, compression="q8")
    assert [(x.operands, x.codec) for x in launches] == [([0], None), ([1], None), ([2], "q8")]


def test_a_part_that_keeps_it_with_xla_is_reported(decide):
    counts = Operand([8], "float8_e5m2", "a statistic", "")
    with pytest.warns(
        RuntimeWarning, match="without compression='q8', because.*not sum float8_e5m2"
    ):
        (launch,) = decide(4 * MIB, 2, beside=[counts], compression="q8")
    assert isinstance(launch.selection, Fallback)
