"""Machines that we don't have, as the plain data that the planner takes."""

import dataclasses

import jax
import numpy as np

from jaxreduce._src.core.collectives import ALL_REDUCE
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Colocation, Device, Gpu, PciLocation, Topology
from jaxreduce._src.planning import policy, selection
from jaxreduce._src.planning.request import Request

KIB, MIB = 1 << 10, 1 << 20
H100 = Colocation(ranks_per_gpu=1, sms=132, most_blocks=36)
# What the extension gives an H100. tests/runtime/test_extensions.py checks that.
WORKSPACE = {
    "workspace_bytes": 64 * MIB,
    "low_latency_grids": {ranks: (36, 1024 if ranks <= 4 else 640) for ranks in range(2, 9)},
}


def describe(link="nvlink", hosts="a" * 8, *, switches=None, apart=False, **gpu):
    """`link` is a name, or gives one for two GPUs. With None, neither knows of the other.

    `switches` has each GPU's PCIe switch. With `apart`, each GPU has a process of its own.
    """
    count, between = len(hosts), link if callable(link) else lambda *_: link

    def device(i):
        others = (j for j in range(count) if j != i and hosts[j] == hosts[i])
        links = {f"bus {j}": between(i, j) for j in others if between(i, j)}
        location = PciLocation(0, [switches[i] if switches else "the switch"])
        facts = {"has_nvlink": "nvlink" in links.values()} | gpu
        process = i if apart else sorted(set(hosts)).index(hosts[i])
        return Device(process, hosts[i], Gpu(f"bus {i}", H100, links, location, **facts))

    return Topology("cuda", {i: device(i) for i in range(count)}, **WORKSPACE)


def _in_pairs(i, j):
    return "nvlink" if i // 2 == j // 2 else "pcie"


MACHINES = {
    "8 x H100": describe(has_multicast=True),
    "8 x A100": describe(),
    "bridged pairs": describe(_in_pairs, switches="ppqqrrss"),
    "PCIe switch": describe("pcie"),
    "PCIe without peer access": describe("no peer access"),
    "one visible GPU a process": describe(None, apart=True, has_nvlink=True, has_multicast=True),
    "NVL72": describe(hosts="aaaabbbb", has_multicast=True, fabric="a rack"),
}


def plan(
    machine,
    size,
    spec=ALL_REDUCE,
    groups=None,
    *,
    dtype=np.float32,
    arrays=1,
    enabled=False,
    form="arrays",
    evidence=None,
    settings=None,
    **options,
):
    """For an operand of `size` bytes. `groups` may be the size of one, or else has all devices."""
    topology = dataclasses.replace(MACHINES.get(str(machine), machine), **settings or {})
    groups = groups or len(topology.devices)
    groups = (tuple(range(groups)),) if isinstance(groups, int) else tuple(groups)
    x = jax.ShapeDtypeStruct((size // arrays // np.dtype(dtype).itemsize,), dtype)
    request = Request(spec, groups, [x] * arrays, form, enabled)
    return policy.plan(request, topology, Options(**options), selection.Evidence(**evidence or {}))


def choice(*args, **kwargs):
    """The kernel's name, or else why XLA runs the call."""
    selected = plan(*args, **kwargs).selection
    return selected.kernel.name if hasattr(selected, "kernel") else f"xla: {selected.reason}"
