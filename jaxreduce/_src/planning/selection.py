"""Selects the native kernels or XLA for a collective.

These functions are pure and take plain data, so they serve a lowering rule and a pass over a
compiled program alike. All ranks pass the same data, and so make the same selection.
"""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.constants import MAX_RANKS
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import (
    LOSSLESS_DTYPES,
    NATIVE_DTYPES,
    REDUCED_DTYPES,
    Options,
    Requirements,
)
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import DeviceGroup, Topology
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning import transports
from jaxreduce._src.runtime.tuning import Tuning, parse_choice

ON_HOST = "through host memory"  # as `explain` says it

# Published kernels that push over PCIe beat NCCL's ring up to about this size.
_SMALL_ON_PCIE = 256 << 10


@dataclasses.dataclass(frozen=True)
class Native:
    """Where and how a native call runs."""

    platform: str
    groups: tuple[DeviceGroup, ...] = ()  # under a hierarchy, each group's part on each host
    transport: str | None = None  # None where ranks need no communicator
    algorithm: str | None = None  # None leaves it to the kernels' planner
    hierarchy: Hierarchy | None = None
    unmet: str | None = None  # why the algorithm is not the one that was asked for
    transport_reason: str | None = None  # why the transport is "host"
    should_warn: bool = False  # about the transport_reason

    @property
    def remarks(self) -> list[str]:
        transport_reason = self.transport_reason and f"{ON_HOST}, because {self.transport_reason}"
        return [remark for remark in (transport_reason, self.unmet) if remark]


@dataclasses.dataclass(frozen=True)
class Fallback:
    """Why XLA runs a call."""

    reason: str
    should_warn: bool = False  # the kernels take such a call, but the machine has a problem
    is_noop: bool = False  # there is nothing for a kernel to do


Selection = Native | Fallback

XLA_REQUESTED = Fallback("implementation='xla' was given")


def select(
    spec: CollectiveSpec,
    groups: Sequence[DeviceGroup],
    dtype: np.dtype,
    nbytes: int,
    topology: Topology,
    options: Options,
    tuning: Tuning | None = None,
) -> Selection:
    """For one launch of a collective. `nbytes` is the size of a rank's operand."""
    if fallback := check_dtype(dtype, spec):
        return fallback
    if options.compression_of(spec) == codecs.LOSSLESS and dtype not in LOSSLESS_DTYPES:
        options = options.compressing(spec, None)  # plain bytes must not take a slow link
    requirements = options.requirements
    if not spec.is_sum:
        requirements = dataclasses.replace(requirements, ordered=False)

    tuned = ranking(spec, groups, nbytes, topology, tuning if is_tunable(spec, options) else None)
    # XLA was timed without the rank order, so an ordered sum takes the fastest kernel instead.
    runnable = _runnable(tuned, groups, topology)
    fastest = next((c for c in runnable if c != "xla" or requirements.allows(c)), None)
    transport, tuned_algorithm = parse_choice(fastest) if fastest else (None, None)
    whole = nbytes * spec.growth(len(groups[0]))
    if fastest or whole <= _SMALL_ON_PCIE:  # a measurement outranks our guess about the link
        requirements = dataclasses.replace(
            requirements, allow_slow_link=True, fastest_transport=transport
        )

    selected = select_groups(groups, topology, requirements, hierarchical=spec.is_hierarchical)
    if isinstance(selected, Fallback):
        return selected
    if fastest == "xla":
        return Fallback("JAXREDUCE_TUNING found XLA faster")
    algorithm = options.algorithm or tuned_algorithm
    applies = algorithm in spec.algorithms and not selected.hierarchy
    return with_algorithm(selected, algorithm, topology) if applies else selected


def _runnable(
    choices: Sequence[str], groups: Sequence[DeviceGroup], topology: Topology
) -> Sequence[str]:
    def can_run(choice: str) -> bool:
        transport, algorithm = parse_choice(choice)
        if algorithm == "direct" and topology.why_not_direct(groups):
            return False
        if transport and PLATFORMS[topology.platform].has_communicators:
            return transports.choose(groups, topology, transport).transport == transport
        return transport != "host"

    left = [choice for choice in choices if can_run(choice)]
    # To be second to a choice that cannot run here says nothing about XLA.
    return [] if left == ["xla"] and choices[0] != "xla" else left


def with_algorithm(selected: Native, algorithm: str | None, topology: Topology) -> Native:
    """Where "direct" can't run, "two_shot" moves the same chunks and gives the same bits."""
    if algorithm == "direct":
        on_host = selected.transport == "host" and "the call goes through host memory"
        if reason := on_host or topology.why_not_direct(selected.groups):
            unmet = f"algorithm='direct' runs as 'two_shot', because {reason}"
            return dataclasses.replace(selected, algorithm="two_shot", unmet=unmet)
    return dataclasses.replace(selected, algorithm=algorithm)


def without_peer_access(selected: Native, reason: str, topology: Topology) -> Native:
    """The same call, after the set-up of its peer access has failed."""
    on_host = dataclasses.replace(
        selected, transport="host", transport_reason=reason, should_warn=True
    )
    return with_algorithm(on_host, selected.algorithm, topology)


def select_groups(
    groups: Sequence[DeviceGroup],
    topology: Topology,
    requirements: Requirements,
    *,
    hierarchical: bool = False,
) -> Selection:
    """The part of a selection that does not depend on the operands.

    `hierarchical` says whether the call has a form for groups that span hosts.
    """
    if requirements.must_be_xla:
        return XLA_REQUESTED
    if topology.obstacle:
        return Fallback(topology.obstacle, should_warn=True)
    hosts = [[topology.devices[device].host for device in group] for group in groups]
    if all(len(set(group)) == 1 for group in hosts):
        return _within_hosts(groups, topology, requirements)
    if not hierarchical:
        return Fallback("the group spans hosts")
    if not requirements.allows("two_level"):
        return Fallback("the group spans hosts, and only XLA keeps the rank order between them")
    if not (hierarchy := Hierarchy.of(hosts)):
        return Fallback(
            "the groups span hosts, and do not all have the same 2 or more ranks on each host"
        )
    parts = [tuple(group[rank] for rank in row) for group in groups for row in hierarchy.ranks]
    selected = _within_hosts(parts, topology, requirements)
    if isinstance(selected, Fallback):
        return selected
    return dataclasses.replace(selected, hierarchy=hierarchy)


def check_dtype(dtype: np.dtype, spec: CollectiveSpec | None = None) -> Fallback | None:
    """Why no kernel of a collective, or else none that computes with floats, takes this dtype."""
    if dtype in NATIVE_DTYPES or (spec and (dtype in REDUCED_DTYPES or not spec.is_reduction)):
        return None
    taken = "int32, uint32, " * bool(spec) + "float32, float16 and bfloat16"
    return Fallback(f"the kernels take {taken}, not {dtype}")


def is_tunable(spec: CollectiveSpec, options: Options) -> bool:
    """Whether the options leave the selection to the tuning file."""
    return not (options.implementation or options.algorithm or options.compression_of(spec))


def ranking(
    spec: CollectiveSpec,
    groups: Sequence[DeviceGroup],
    nbytes: int,
    topology: Topology,
    tuning: Tuning | None,
) -> Sequence[str]:
    """The choices that the tuning file measured for such a call, fastest first."""
    if not tuning or topology.obstacle:
        return ()
    (ranks, processes), *others = {(len(g), len(topology.processes(g))) for g in groups}
    return () if others else tuning.ranking(spec, ranks, processes, nbytes)


def _within_hosts(
    groups: Sequence[DeviceGroup], topology: Topology, requirements: Requirements
) -> Selection:
    for group in groups:
        if not 2 <= len(group) <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {len(group)}")
    if PLATFORMS[topology.platform].has_communicators:
        return _on_gpus(groups, topology, requirements)
    if any(len(topology.processes(group)) > 1 for group in groups):
        return Fallback("a group spans several processes, and the CPU kernels serve one")
    return Native(topology.platform, tuple(groups))


def _on_gpus(
    groups: Sequence[DeviceGroup], topology: Topology, requirements: Requirements
) -> Selection:
    transport, reason, warns = transports.choose(groups, topology, requirements.fastest_transport)
    if not transport:
        return Fallback(str(reason), should_warn=warns)
    is_default = topology.transport == "auto" and not requirements.allow_slow_link
    if transport == "peer" and is_default and transports.is_crowded(groups, topology):
        return Fallback("more than two GPUs are joined only by PCIe")
    return Native(
        topology.platform, tuple(groups), transport, transport_reason=reason, should_warn=warns
    )
