"""Whether a collective runs beside its matmul, on described machines."""

import jax
import jax.numpy as jnp
import machines
import pytest

from jaxreduce._src.core.collectives import ALL_REDUCE
from jaxreduce._src.core.options import Options
from jaxreduce._src.planning import fusions, policy
from jaxreduce._src.planning.fusions import Fusion, Matmul
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime.measurements import Measurement

NATIVE = Options(implementation="native")


def fusion(m=8192, k=2048, n=8192, link="nvlink", ranks=8, **changes):
    product = jax.ShapeDtypeStruct((m, n), jnp.bfloat16)
    request = Request(ALL_REDUCE, (tuple(range(ranks)),), [product], "bulk", replaces_xla=True)
    launch = policy.plan(request, machines.describe(link, "a" * ranks), NATIVE)
    return Fusion(request, Matmul(m, k, n, n // ranks, False, False)._replace(**changes), launch)


def is_fused(x, options=None, **times):
    names = {"fused": x.name, "apart": x.launch.native.kernel_name, "xla": "xla"}
    found = Measurement({names[name]: time for name, time in times.items()})
    return isinstance(
        fusions.against_separate_calls(x, options or Options(), found).selection, Native
    )


def test_unmeasured_it_needs_a_transfer_that_is_worth_its_sms():
    assert is_fused(fusion())
    assert not is_fused(fusion(k=65536)) and is_fused(fusion(k=65536, link="pcie"))
    assert not is_fused(fusion(m=256)) and is_fused(fusion(m=256), NATIVE)


def test_a_measurement_outranks_the_estimate():
    assert not is_fused(fusion(), fused=99, apart=100, xla=200)
    assert is_fused(fusion(m=256), fused=90, apart=100, xla=200)
    assert not is_fused(fusion(), apart=100, xla=200)


def test_what_should_have_been_measured_and_was_not_stays_apart():
    found = Measurement({}, "there was no time")
    assert "no time" in fusions.against_separate_calls(fusion(), Options(), found).selection.reason
    assert fusions.is_worth_timing(fusion()) and not fusions.is_worth_timing(fusion(k=65536))


def test_xla_is_a_rival_unless_an_option_rules_it_out():
    times = {"fused": 90, "apart": 100, "xla": 80}
    assert not is_fused(fusion(), **times) and is_fused(fusion(), NATIVE, **times)


def test_transposes_count_against_it():
    assert not is_fused(fusion(transposed_values=1 << 26), fused=900, apart=1000)


@pytest.mark.parametrize(
    ("changes", "options", "reason"),
    [
        ({}, {"deterministic": True}, "keeps the bits"),
        ({}, {"algorithm": "pairwise"}, "does not run beside"),
        ({"k": 12}, {}, "multiples of 8"),
        ({"n": 64}, {}, "8 columns are not a multiple of 32"),
        ({"run": 64 * 8192}, {}, "64 rows are not a multiple of 128"),
    ],
)
def test_what_no_kernel_takes(changes, options, reason):
    assert fusions.why_no_kernel(fusion(), Options()) is None
    assert reason in fusions.why_no_kernel(fusion(**changes), Options(**options))


def test_close_sizes_share_a_measurement():
    keys = [fusions.kind_of(fusion(m=m)).key for m in (7000, 8192, 9000)]
    assert keys[0] == keys[1] != keys[2]
