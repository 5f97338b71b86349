"""How options, a tuning file, measurements and faults decide. No device is involved."""

import jax.numpy as jnp
import numpy as np
import pytest
from machines import KIB, MIB, choice, describe, plan

from jaxreduce._src.core.collectives import ALL_GATHER, ALL_MAX, COLLECTIVES
from jaxreduce._src.planning.plans import Fallback
from jaxreduce._src.runtime import backends

NVLINK, PCIE = describe(hosts="aaaa"), describe("pcie", "aaaa")
SMALL, STAGED, DIRECT = "peer one_shot low_latency", "peer two_shot simple", "peer two_shot direct"


@pytest.fixture(autouse=True)
def no_extension(monkeypatch):
    monkeypatch.delattr(backends, "load")


def tuned(*ranking):
    return {"ranking": ranking}


def measured(xla=None, **others):
    names = {"small": SMALL, "staged": STAGED, "direct": DIRECT}
    times = {names[name]: time for name, time in others.items()}
    return {"microseconds": times | ({"xla": xla} if xla else {})}


@pytest.mark.parametrize("spec", COLLECTIVES, ids=repr)
def test_nvlink_is_native(spec):
    native = plan(NVLINK, 4 * KIB, spec, [(2, 0), (1, 3)]).native
    assert (native.groups, native.transport, native.link) == (((2, 0), (1, 3)), "peer", "nvlink")


def test_only_a_reduction_limits_the_dtype():
    assert "not sum int4" in choice(NVLINK, KIB, dtype=jnp.int4)
    assert "not sum bool" in choice(NVLINK, KIB, dtype=bool)
    assert "not compare complex64" in choice(NVLINK, KIB, ALL_MAX, dtype=np.complex64)
    assert choice(NVLINK, KIB, ALL_GATHER, dtype=jnp.float8_e4m3fn).startswith("peer")


@pytest.mark.parametrize("dtype", [np.int8, np.float64, np.complex64, np.complex128])
def test_a_small_sum_takes_one_trip_and_only_float32_can_take_two(dtype):
    assert choice(NVLINK, KIB, dtype=dtype) == SMALL
    protocol = plan(NVLINK, KIB, dtype=dtype, algorithm="two_shot").native.kernel.protocol
    assert (protocol == "low_latency") == (dtype == np.complex64)


def test_one_pair_without_peer_access_sends_every_rank_through_host_memory():
    machine = describe(lambda *pair: "no peer access" if pair == (3, 2) else "pcie", "aaaa")
    assert plan(machine, KIB, groups=[(0, 2), (1, 3)]).native.transport == "peer"
    pairs = [(0, 1), (2, 3)]
    assert plan(machine, 1 << 30, groups=pairs).accept().remarks == [
        "through host memory, because device 3 has no peer access to device 2"
    ]
    with pytest.warns(RuntimeWarning, match="XLA: device 3 has no peer access to device 2"):
        assert plan(machine, KIB, groups=pairs, settings={"transport": "peer"}).accept() is None


def test_options_outrank_the_default_for_many_gpus_on_pcie():
    assert "only by PCIe" in choice(PCIE, MIB)
    for options in {"implementation": "native"}, {"compression": "q8"}, {"algorithm": "pairwise"}:
        assert choice(PCIE, MIB, **options).startswith("peer")
    assert choice(PCIE, MIB, compression="lossless") == STAGED
    assert "only by PCIe" in choice(PCIE, MIB, dtype=np.float16, compression="lossless")
    for name in "peer", "host":
        assert choice(PCIE, MIB, settings={"transport": name}) == f"{name} two_shot simple"


def test_the_tuning_file_chooses_among_peer_host_and_xla():
    def chosen(*ranking, **settings):
        return choice(PCIE, 1 << 30, evidence=tuned(*ranking), settings=settings)

    assert chosen("pairwise", "host") == "peer pairwise simple"
    assert chosen("host", "pairwise", transport="peer") == "peer pairwise simple"
    assert chosen("host", "pairwise") == "host two_shot simple"
    assert chosen("two_shot", "xla", transport="host") == "host two_shot simple"
    assert chosen("host one_shot", "xla") == "host one_shot simple"
    assert "XLA faster" in chosen("xla", "host")


def test_tuning_never_takes_the_rank_order_away():
    evidence = tuned("xla", "two_shot", "one_shot")
    assert "XLA faster" in choice(NVLINK, KIB, evidence=evidence)
    assert plan(NVLINK, KIB, evidence=evidence, deterministic=True).algorithm == "two_shot"
    assert plan(NVLINK, KIB, evidence=evidence, algorithm="one_shot").algorithm == "one_shot"


def test_under_enable_a_tuned_choice_that_cannot_run_in_place_gives_way_to_the_next():
    evidence = tuned("one_shot", "two_shot", "direct")
    assert choice(NVLINK, 8 * MIB, evidence=evidence) == "peer one_shot direct"
    assert choice(NVLINK, 8 * MIB, evidence=evidence, enabled=True) == STAGED


def test_between_processes_direct_becomes_two_shot_with_a_warning():
    apart = describe(hosts="aaaa", apart=True)
    assert plan(apart, KIB, evidence=tuned("direct", "one_shot")).algorithm == "one_shot"
    launch = plan(apart, KIB, algorithm="direct")
    with pytest.warns(RuntimeWarning, match="because a group spans several processes"):
        assert launch.accept().kernel.option == "two_shot"


def test_a_large_one_shot_of_several_arrays_says_what_runs_instead():
    assert plan(NVLINK, KIB, arrays=2, algorithm="one_shot").native.unmet is None
    assert "runs as 'direct'" in plan(NVLINK, 8 * MIB, arrays=2, algorithm="one_shot").native.unmet


def test_direct_is_the_default_on_nvlink_but_not_on_pcie():
    machine = describe(lambda *pair: "pcie" if 3 in pair else "nvlink", "aaaa")
    assert choice(machine, 8 * MIB, groups=3) == DIRECT
    assert choice(machine, 8 * MIB, groups=[(2, 3)]) == STAGED
    assert choice(machine, 8 * MIB, groups=[(2, 3)], algorithm="direct") == DIRECT
    on_host = plan(machine, MIB, algorithm="direct", settings={"transport": "host"})
    assert "host memory" in on_host.native.unmet


def test_a_group_that_spans_hosts_is_native_within_each():
    machine = describe(hosts="abab")
    native = plan(machine, KIB).native
    assert (native.groups, native.hierarchy.ranks) == (((0, 2), (1, 3)),) * 2
    assert plan(machine, KIB, deterministic=True).native.hierarchy.is_flat
    assert isinstance(plan(machine, KIB, groups=3).selection, Fallback)
    assert "not known to be faster" in choice(machine, KIB, enabled=True)


@pytest.mark.parametrize(
    ("hosts", "link", "on_a_host", "share"),
    [
        ("aabb", "nvlink", 2, 1 / 2),
        ("a" * 8 + "b" * 8 + "c" * 8, "nvlink", 8, 2 * 2 / 3 / 8),
        ("a" * 12 + "b" * 12, "nvlink", 1, 2 * 23 / 24),
        ("aabb", "no peer access", 1, 2 * 3 / 4),
    ],
)
def test_what_crosses_between_hosts_is_encoded(hosts, link, on_a_host, share):
    options = {"enabled": True, "compression": "q8", "settings": {"transport": "peer"}}
    launch = plan(describe(link, hosts), 24 * MIB, **options)
    assert launch.native.hierarchy.on_a_host == on_a_host
    assert launch.bytes_between_hosts == round(24 * MIB / 4 * 34 / 32 * share)


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (measured(100, staged=50, direct=60), STAGED),
        (measured(100, staged=59, direct=60), DIRECT),  # so small a gain may be noise
        (measured(61, staged=70, direct=60), "xla: XLA was measured to be as fast or faster"),
        (measured(None, staged=50, direct=60), STAGED),
        (measured(100), "xla: no kernel has passed its test for such a call"),
    ],
)
def test_enable_takes_the_fastest(times, expected):
    launch = plan(NVLINK, 8 * MIB, enabled=True, evidence=times)
    assert choice(NVLINK, 8 * MIB, enabled=True, evidence=times) == expected
    assert launch.xla_microseconds == times["microseconds"].get("xla")


def test_a_measurement_outranks_the_defaults_and_the_tuning_file_outranks_it():
    times = measured(100, direct=60)
    assert "NVSwitch" in choice("8 x H100", 64 * MIB, enabled=True)
    assert choice("8 x H100", 64 * MIB, enabled=True, evidence=times) == DIRECT
    assert choice("8 x H100", 64 * MIB, enabled=True, evidence=times | tuned("two_shot")) == STAGED


@pytest.mark.parametrize("options", [{"deterministic": True}, {"implementation": "native"}])
def test_no_measurement_drops_an_option(options):
    times = measured(10, staged=50, direct=60)
    assert choice(NVLINK, 8 * MIB, enabled=True, evidence=times, **options) == STAGED


def test_no_measurement_changes_the_bits_of_an_api_call():
    slower, faster = measured(10, staged=50, direct=60), measured(100, staged=50, direct=60)
    assert choice(NVLINK, 8 * MIB, evidence=slower) == STAGED
    assert "only by PCIe" in choice(PCIE, 8 * MIB, evidence=faster)
    for exact in {"spec": ALL_MAX}, {"spec": ALL_GATHER}, {"dtype": np.int32}:
        assert "measured" in choice(NVLINK, 8 * MIB, evidence=slower, **exact)
        assert choice(PCIE, 8 * MIB, evidence=faster, **exact) == STAGED


def test_a_faulty_kernel_is_not_used_whatever_asks_for_it():
    faults = {"faults": {DIRECT: "it failed"}}
    for asked in {}, {"evidence": tuned("direct")}, {"evidence": measured(9, direct=1, staged=2)}:
        assert choice(NVLINK, 8 * MIB, enabled=True, settings=faults, **asked) == STAGED
    assert "it failed" in plan(NVLINK, MIB, algorithm="direct", settings=faults).native.unmet


def test_a_codec_needs_its_kernel():
    settings = {"faults": {STAGED: "it failed"}, "transport": "peer"}
    launch = plan(NVLINK, MIB, dtype=jnp.bfloat16, compression="q8", settings=settings)
    with pytest.warns(RuntimeWarning, match="falls back to XLA: it failed"):
        assert launch.accept() is None
