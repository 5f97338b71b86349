"""A plan says what one call will run. Lowering emits it, and `explain` prints it."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import DeviceGroup
from jaxreduce._src.planning.implementations import Kernel

ON_HOST = "through host memory"  # as `explain` says it


class Trial(NamedTuple):
    """A call that is being measured has communicators of its own, in case it stalls."""

    kernel: Kernel
    name: str
    timeout: float
    form: str | None = None  # of a small sum with its neighbours


@dataclasses.dataclass(frozen=True)
class Native:
    """Where and how a native call runs."""

    platform: str
    groups: tuple[DeviceGroup, ...] = ()  # under a hierarchy, each group's part on each host
    kernel: Kernel | None = None  # None if no kernel involves another rank
    link: str | None = None
    hierarchy: Hierarchy | None = None
    unmet: str | None = None  # why the algorithm is not the one that was asked for
    transport_reason: str | None = None  # why the transport is "host"
    should_warn: bool = False  # about the transport
    trial: Trial | None = None

    @property
    def transport(self) -> str | None:
        """None where ranks need no communicator."""
        return self.kernel.transport if self.kernel else None

    @property
    def kernel_name(self) -> str:
        return self.kernel.name if self.kernel else ""

    @property
    def communicator(self) -> str:
        """The name of each group's."""
        return f"{self.transport} {self.trial.name}" if self.trial else str(self.transport)

    @property
    def remarks(self) -> list[str]:
        on_host = self.transport_reason and f"{ON_HOST}, because {self.transport_reason}"
        return [remark for remark in (on_host, self.unmet) if remark]


@dataclasses.dataclass(frozen=True)
class Fallback:
    """Why XLA runs a call."""

    reason: str
    should_warn: bool = False  # the kernels take such a call, but the machine has a problem
    is_noop: bool = False  # there is nothing for a kernel to do


Selection = Native | Fallback

XLA_REQUESTED = Fallback("implementation='xla' was given")
ONE_RANK = Fallback("a group of one rank sends nothing", is_noop=True)
EMPTY = Fallback("the input is empty", is_noop=True)


class Repack(NamedTuple):
    """A kernel that joins arrays into the one that travels, or parts that again.

    cpp/core/repacking.h describes the layout.
    """

    name: str  # "pack" or "unpack"
    result: Any  # a type, or None for the collective's own results
    length: int  # of a row of the array that travels, in values
    alignment: int  # of each array in such a row
    order: Sequence[int] = (0,)  # where each row of the arrays lies there
    codec: str | None = None
    terms: int = 1  # the rows that are added up
    divisor: int = 1  # if the collective is a mean


class WithinHosts(NamedTuple):
    spec: CollectiveSpec
    result: Any
    launch: "Launch"


class BetweenHosts(NamedTuple):
    """One of XLA's collectives, along the first dimension."""

    spec: CollectiveSpec
    result: Any


Step = Repack | WithinHosts | BetweenHosts  # each works on the result of the one before it


@dataclasses.dataclass(frozen=True)
class Launch:
    """Operands that travel together, and what runs for them."""

    selection: Selection
    options: Options
    operands: Sequence[int] = (0,)  # their positions among the collective's operands
    algorithm: str | None = None  # None where XLA decides
    codec: str | None = None
    bytes_sent: int | None = None  # by a rank; padding counts only under a hierarchy
    codec_reason: str | None = None
    bytes_between_hosts: int = 0  # the part of `bytes_sent` that XLA carries for a hierarchy
    microseconds: float | None = None  # measured for its kernel, or for the fastest if XLA runs it
    xla_microseconds: float | None = None
    why_unmeasured: str | None = None
    fused: tuple[str, ...] = ()  # what else a small sum's call does
    why_not_more: str | None = None
    steps: Sequence[Step] = ()  # under a hierarchy

    @property
    def native(self) -> Native:
        assert isinstance(self.selection, Native)
        return self.selection

    @property
    def reasons(self) -> list[str]:
        chosen = self.selection
        whys = [chosen.reason] if isinstance(chosen, Fallback) else chosen.remarks
        unmeasured = self.why_unmeasured and f"not measured: {self.why_unmeasured}"
        return [why for why in (*whys, self.codec_reason, self.why_not_more, unmeasured) if why]

    def to_json(self) -> str:
        """What a compiled program keeps for `explain`. The keys are fields of its `Row`."""
        names = "algorithm", "codec", "bytes_sent", "microseconds", "xla_microseconds", "fused"
        facts = {name: getattr(self, name) for name in names} | {"reason": "; ".join(self.reasons)}
        facts["bytes_between_hosts"] = self.bytes_between_hosts or None
        return json.dumps({k: v for k, v in facts.items() if v not in (None, "", ())})

    @property
    def is_refused(self) -> bool:
        """Whether it needs a fallback that the options forbid."""
        falls_back = isinstance(self.selection, Fallback) and not self.selection.is_noop
        return falls_back and self.options.requirements.must_be_native

    def accept(self) -> Native | None:
        """Call this to emit the launch. None means XLA. It raises or warns about a fallback."""
        if isinstance(self.selection, Native):
            if self.selection.unmet:
                warn_once(f"jaxreduce: {self.selection.unmet}.")
            if self.selection.should_warn:
                warn_once(f"jaxreduce goes through host memory: {self.selection.transport_reason}.")
            return self.selection
        if self.is_refused:
            raise ValueError(
                "jaxreduce: implementation='native' can't be used here, because "
                f"{self.selection.reason}. "
                "Change that, or pass implementation=None to fall back to XLA."
            )
        if self.selection.should_warn:
            warn_once(f"jaxreduce falls back to XLA: {self.selection.reason}.")
        return None


@dataclasses.dataclass(frozen=True)
class Plan:
    launches: Sequence[Launch]
    # For a fused operation without its kernel: the reason. The launches are then those of its
    # collective, and XLA does the arithmetic.
    unfused: str | None = None
    # The primitive's operands that `explain` shows for every launch. None shows each one's own.
    shown: Sequence[int] | None = None

    @property
    def fused_kernel(self) -> Native | None:
        """Where a fused operation's own kernel runs. None if it does not."""
        return None if self.unfused else self.launches[0].accept()

    def implementation(self, launch: Launch) -> str:
        """The word for it in `explain`."""
        if isinstance(launch.selection, Native):
            return "native + xla" if self.unfused or launch.selection.hierarchy else "native"
        return "none" if launch.selection.is_noop else "error" if launch.is_refused else "xla"

    def reason(self, launch: Launch) -> str | None:
        """Why the usual kernel does not run, and why a pass did or did not compress."""
        unfused = self.unfused if isinstance(launch.selection, Native) else None
        return "; ".join(filter(None, [unfused, *launch.reasons])) or None

    def __str__(self) -> str:
        return "; ".join(map(self._describe, self.launches)) or "nothing to send"

    def _describe(self, launch: Launch) -> str:
        native = launch.selection if isinstance(launch.selection, Native) else None
        facts = {
            "algorithm": launch.algorithm,
            "protocol": native and native.transport and native.kernel and native.kernel.protocol,
            "codec": launch.codec,
            "transport": native and native.transport,
            "groups": native and native.groups,
            "bytes_sent": launch.bytes_sent,
            "microseconds": launch.microseconds,
            "xla_microseconds": launch.xla_microseconds,
            "reason": self.reason(launch),
        }
        given = (f"{name}={value!r}" for name, value in facts.items() if value)
        return " ".join([self.implementation(launch), *given])
