"""What is likely to be fastest where nothing has been measured.

The limits for NVLink are vLLM's, from H100s. Those for PCIe were measured through host memory.
"""

import math

from jaxreduce._src.core.collectives import PERMUTE
from jaxreduce._src.core.constants import VECTOR_BYTES
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.planning import transports
from jaxreduce._src.planning.implementations import Kernel
from jaxreduce._src.planning.request import Request

_KIB, _MIB = 1 << 10, 1 << 20

# The next two are for up to 2, 4 and 8 ranks. From here on, one-shot's extra bytes cost more than
# a second trip.
_ONE_SHOT_LIMITS = {
    "nvlink": (math.inf, 512 * _KIB, 256 * _KIB),
    "pcie": (_MIB, 64 * _KIB, 16 * _KIB),
}
# Above this, NCCL adds in the switch and beats any peer writes. Up to 4 MiB, XLA does not call it.
_MULTICAST_LIMITS = (64 * _MIB, 32 * _MIB, 4 * _MIB)
# The low-latency protocol empties its slots. If a rank sends more, that costs more than a fence.
_LOW_LATENCY_LIMITS = {"nvlink": 800 * _KIB, "pcie": 64 * _KIB}
# Published kernels that push over PCIe beat NCCL's ring up to about this size.
_SMALL_ON_PCIE = 256 * _KIB
_SMALL_BETWEEN_HOSTS = _MIB  # of all hosts' operands together


def preference(kernel: Kernel, request: Request, topology: Topology) -> tuple[bool, bool]:
    """A key for sorting. A kernel suits the call if both parts are false."""
    if not kernel.transport:  # in one address space, the second shot costs no round trip
        return kernel.protocol != "simple", kernel.algorithm != "two_shot"
    link = transports.link(kernel.transport, request.groups, topology)
    return not _protocol_suits(kernel, request, link), not _algorithm_suits(
        kernel, request, topology, link
    )


def _protocol_suits(kernel: Kernel, request: Request, link: str) -> bool:
    if kernel.protocol == "low_latency":
        peers = 1 if request.spec is PERMUTE else request.ranks - 1
        sent = request.vectors_to_a_peer(kernel.algorithm) * VECTOR_BYTES * peers
        return sent <= _LOW_LATENCY_LIMITS[link]
    return kernel.protocol == "simple" or link == "nvlink"  # PCIe reads far more slowly


def _algorithm_suits(kernel: Kernel, request: Request, topology: Topology, link: str) -> bool:
    if kernel.algorithm != "one_shot":
        return kernel.algorithm == "two_shot"
    if request.form == "norm" and kernel.protocol == "low_latency":  # a block takes whole rows
        blocks, threads = topology.low_latency_grids[request.ranks]
        rows = request.operands[0].shape[0]
        if math.ceil(rows / blocks) * request.vectors_to_a_peer("one_shot") > threads * rows:
            return False
    return request.nbytes < one_shot_limit(request, link)


def one_shot_limit(request: Request, link: str) -> float:
    return _by_ranks(_ONE_SHOT_LIMITS[link], request)


def algorithm_between_hosts(
    request: Request, hierarchy: Hierarchy, options: Options, codec: str | None
) -> str:
    """Between two hosts, one shot sends no more than two do."""
    if "one_shot" not in request.spec.algorithms:
        return "two_shot"
    if options.algorithm:
        return "one_shot" if options.algorithm == "one_shot" else "two_shot"
    is_small = not codec and request.nbytes * hierarchy.hosts <= _SMALL_BETWEEN_HOSTS
    return "one_shot" if hierarchy.hosts == 2 or is_small else "two_shot"


def why_xla(transport: str | None, request: Request, topology: Topology) -> str | None:
    """Why XLA is likely to be faster than the kernels on this transport."""
    if not transport:
        return None
    if transports.link(transport, request.groups, topology) == "nvlink":
        return _why_in_the_switch(request, topology)
    if topology.transport != "auto":
        return None
    is_large = request.is_fused or request.whole_bytes > _SMALL_ON_PCIE
    fast = [topology.is_fast(*pair) for pair in topology.unlike_pairs(request.groups)]
    if all(fast):
        return "NCCL may have NVLink here, and the kernels would go through host memory"
    if is_large and any(fast):
        return "NCCL uses the NVLink that joins some of these GPUs"
    if is_large and transport == "peer" and request.ranks > 2:
        return "more than two GPUs are joined only by PCIe"
    return None


def _why_in_the_switch(request: Request, topology: Topology) -> str | None:
    """The switch adds in an order of its own, which need not repeat."""
    is_all_reduce = request.spec.is_reduction and not request.spec.operand_has_ranks
    if not is_all_reduce or request.promises_bits or request.is_fused:
        return None
    limit = _by_ranks(_MULTICAST_LIMITS, request)
    if request.nbytes > limit and all(topology.gpu(d).has_multicast for d in request.groups[0]):
        return f"NCCL adds in the NVSwitch, which is likely to be faster above {limit:,} bytes"
    return None


def _by_ranks(limits: tuple[float, ...], request: Request) -> float:
    return limits[(request.ranks > 2) + (request.ranks > 4)]
