"""Lists how the GPUs of one host can reach each other. The names are those in cpp/gpu/transport."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxreduce._src.core.topology import DeviceGroup, Distance, Topology

REQUESTED = "JAXREDUCE_TRANSPORT is host"


class Route(NamedTuple):
    transport: str | None  # None for CPUs
    reason: str | None = None  # why it is not "peer"
    should_warn: bool = False  # peer access was expected to work


def routes(
    groups: Sequence[DeviceGroup], topology: Topology, failures: Mapping[str, str]
) -> list[Route]:
    """The default comes first. `failures` has the reason for each transport that did not start."""
    obstacle = topology.why_no_peer_access(groups)
    if topology.transport == "host":
        found = [Route("host", REQUESTED)]
    elif topology.transport == "peer":
        found = [] if obstacle else [Route("peer")]
    elif obstacle or "peer" in failures:
        found = [Route("host", obstacle or failures["peer"], should_warn=not obstacle)]
    elif _are_far_apart(groups, topology):
        reason = "two GPUs are joined only by PCIe, and are not known to share a switch"
        found = [Route("host", reason), Route("peer")]
    else:
        found = [Route("peer"), Route("host", "peer access is slower or faulty here")]
    return [route for route in found if route.transport not in failures]


def link(transport: str | None, groups: Sequence[DeviceGroup], topology: Topology) -> str:
    """The slowest that the groups' traffic crosses: "nvlink" or "pcie"."""
    return "nvlink" if transport == "peer" and topology.has_fast_links(groups) else "pcie"


def _are_far_apart(groups: Sequence[DeviceGroup], topology: Topology) -> bool:
    """NCCL goes through host memory there too, unless NCCL_P2P_LEVEL allows the distance."""
    distances = (topology.distance(*pair) for pair in topology.unlike_pairs(groups))
    return not topology.peer_limit and any(distance > Distance.PXB for distance in distances)
