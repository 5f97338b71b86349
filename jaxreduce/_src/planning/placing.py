"""Which part of a request the kernels can run on a machine, and which of them can."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxreduce._src.core.constants import MAX_RANKS
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import DeviceGroup, Topology
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning import (
    defaults,
    dtypes,
    implementations,
    transports,
)
from jaxreduce._src.planning.implementations import Kernel
from jaxreduce._src.planning.plans import XLA_REQUESTED, Fallback
from jaxreduce._src.planning.request import Request
from jaxreduce._src.planning.transports import Route


def place(
    request: Request, topology: Topology, options: Options
) -> tuple[Request, Hierarchy | None] | Fallback:
    """The part of the request that kernels could run: all of it, or that within each host."""
    if options.requirements.must_be_xla:
        return XLA_REQUESTED
    if topology.obstacle:
        return Fallback(topology.obstacle, should_warn=True)
    for x in request.operands:
        if refusal := dtypes.check(x.dtype, request.spec):
            return refusal
    if topology.spans_hosts(request.groups):
        return _place_on_hosts(request, topology, options)
    return _why_not_for_kernels(request.groups, topology) or (request, None)


def _place_on_hosts(
    request: Request, topology: Topology, options: Options
) -> tuple[Request, Hierarchy] | Fallback:
    if request.is_fused or not request.spec.is_hierarchical:
        return Fallback("the group spans hosts")
    if len({*map(len, request.groups)}) > 1:
        return Fallback("the groups span hosts, and differ in size")
    flat = request, Hierarchy.flat(request.ranks)
    if request.has_rounding and options.requirements.ordered:
        return flat
    hierarchy = Hierarchy.of([[topology.devices[d].host for d in g] for g in request.groups])
    local = dataclasses.replace(request, groups=hierarchy.within_hosts(request.groups))
    obstacle = _why_not_for_kernels(local.groups, topology)
    if needs_steps(request, options):
        return flat if obstacle else (local, hierarchy)
    if hierarchy.is_flat:
        return Fallback("the groups span hosts, without the same 2 or more ranks on each")
    if not options.requirements.must_be_native and all(map(topology.is_one_fabric, request.groups)):
        return Fallback("the group spans hosts that NVLink joins, which NCCL crosses in one step")
    return obstacle or (local, hierarchy)


def needs_steps(request: Request, options: Options) -> bool:
    """Whether an option rules out one plain collective of XLA's."""
    is_ordered = request.has_rounding and options.requirements.ordered
    return bool(is_ordered or codecs.lossy(options.compression_of(request.spec)))


def _why_not_for_kernels(groups: Sequence[DeviceGroup], topology: Topology) -> Fallback | None:
    for group in groups:
        if not 2 <= len(group) <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {len(group)}")
        if len(topology.processes(group)) > 1 and not _has_gpus(topology):
            return Fallback("a group spans several processes, and the CPU kernels serve one")
    return None


def runnable(
    request: Request, topology: Topology, failures: Mapping[str, str]
) -> dict[Kernel, Route]:
    """The kernels that can run a request within hosts, beginning with the default."""
    routes = (
        transports.routes(request.groups, topology, failures)
        if _has_gpus(topology)
        else [Route(None)]
    )
    return {
        kernel: route
        for route in routes
        for kernel in sorted(
            (k for k in implementations.kernels(route.transport) if k.can_run(request, topology)),
            key=lambda kernel: defaults.preference(kernel, request, topology),
        )
        if kernel.name not in topology.faults
    }


def _has_gpus(topology: Topology) -> bool:
    return PLATFORMS[topology.platform].has_communicators
