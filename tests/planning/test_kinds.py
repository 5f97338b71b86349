"""Which calls share a measurement, and which kernels take part in it."""

import jax
import numpy as np
import pytest
from machines import KIB, MACHINES, MIB

from jaxreduce._src.core.collectives import ALL_REDUCE, PERMUTE
from jaxreduce._src.core.options import Options
from jaxreduce._src.planning import kinds, placing
from jaxreduce._src.planning.request import Request


def kind(machine, *sizes, dtype=np.float32):
    xs = [jax.ShapeDtypeStruct((size // np.dtype(dtype).itemsize,), dtype) for size in sizes]
    request = Request(ALL_REDUCE, (tuple(range(8)),), xs, replaces_xla=True)
    return kinds.of(request, MACHINES[machine], Options())


def test_only_close_sizes_of_one_dtype_and_form_are_one_kind():
    first, *same = (kind("8 x H100", size * KIB) for size in (96, 112, 128))
    assert same == [first] * 2 and kind("8 x H100", 16) == kind("8 x H100", 4 * KIB)
    assert first != kind("8 x H100", 132 * KIB)
    assert first != kind("8 x H100", 48 * KIB, 48 * KIB)
    for dtype in np.float16, np.float64, np.complex64:
        other = kind("8 x H100", 96 * KIB, dtype=dtype)
        assert first != other and other.example.operands[0].dtype == dtype


@pytest.mark.parametrize(("machine", "timed"), [("8 x H100", 256), ("PCIe switch", 32)])
def test_a_huge_call_is_timed_at_a_smaller_size(machine, timed):
    huge = kind(machine, 1024 * MIB)
    assert huge == kind(machine, 512 * MIB) and huge.example.nbytes == timed * MIB
    assert huge.estimate({"xla": timed}) == {"xla": 1024}


@pytest.mark.parametrize(
    ("machine", "transports"),
    [
        ("8 x H100", {"peer"}),
        ("bridged pairs", {"host"}),
        ("PCIe switch", {"peer", "host"}),
        ("PCIe without peer access", {"host"}),
    ],
)
def test_both_transports_compete_only_on_a_pcie_switch(machine, transports):
    for size in 4 * KIB, 64 * MIB:
        contenders = kinds.contenders(kind(machine, size).example, MACHINES[machine])
        assert {kernel.transport for kernel in contenders} == transports


def test_a_group_that_spans_hosts_is_not_timed():
    assert kind("NVL72", MIB) is None


@pytest.mark.parametrize("length", [15, 16])
def test_the_example_takes_the_kernels_that_the_call_takes(length):
    machine, x = MACHINES["8 x H100"], jax.ShapeDtypeStruct((length,), np.int8)
    request = Request(PERMUTE, (tuple(range(8)),), [x], replaces_xla=True)
    example = kinds.of(request, machine, Options()).example
    assert placing.runnable(example, machine, {}) == placing.runnable(request, machine, {})
