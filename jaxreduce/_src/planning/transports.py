"""Chooses how the GPUs of one host reach each other. The names are those in cpp/gpu/transport."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxreduce._src.core.topology import DeviceGroup, Distance, Interconnect, Topology

REQUESTED = "JAXREDUCE_TRANSPORT is host"
HIDDEN = (
    "a process can't see its peers' GPUs. Leave all of a host's GPUs in CUDA_VISIBLE_DEVICES, and "
    "choose one with local_device_ids"
)


class Route(NamedTuple):
    transport: str | None  # None if the settings allow none that works
    reason: str | None = None  # why it is not "peer"
    should_warn: bool = False  # a faster one might work, if the user changed something


def choose(groups: Sequence[DeviceGroup], topology: Topology, fastest: str | None = None) -> Route:
    """`fastest` is the transport that was measured to be so."""
    if topology.transport == "host":
        return Route("host", REQUESTED)
    obstacle = topology.why_no_peer_access(groups)
    if topology.transport == "peer":
        return Route(None, obstacle, should_warn=True) if obstacle else Route("peer")
    if obstacle:
        return Route("host", obstacle)
    if fastest == "peer":
        return Route("peer")
    if fastest == "host":
        return Route("host", "JAXREDUCE_TUNING found it faster")
    links = {pair: link for group in groups for pair, link in topology.interconnects(group).items()}
    if Interconnect.HIDDEN in links.values():
        return Route("host", HIDDEN, should_warn=True)
    # NCCL goes through host memory there too, unless NCCL_P2P_LEVEL allows the distance.
    if not topology.peer_limit and any(topology.distance(*pair) > Distance.PXB for pair in links):
        return Route(
            "host", "two GPUs are joined only by PCIe, and are not known to share a switch"
        )
    return Route("peer")


def is_crowded(groups: Sequence[DeviceGroup], topology: Topology) -> bool:
    """Whether several peers would write to one GPU at once over PCIe, which NCCL's ring avoids."""
    return any(
        len(group) > 2 and Interconnect.PCIE in topology.interconnects(group).values()
        for group in groups
    )
