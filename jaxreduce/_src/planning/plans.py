"""A plan says what one call will run. Lowering emits it, and `explain` prints it."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.options import Options
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning.selection import Fallback, Native, Selection


@dataclasses.dataclass(frozen=True)
class Launch:
    """Operands that travel together, and what runs for them."""

    selection: Selection
    options: Options
    operands: Sequence[int] = (0,)  # their positions among the collective's operands
    algorithm: str | None = None  # None where XLA decides
    codec: str | None = None
    bytes_sent: int | None = None  # by a rank, without padding
    codec_reason: str | None = None
    bytes_between_hosts: int = 0  # the part of `bytes_sent` that XLA carries for a hierarchy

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
        chosen = launch.selection
        whys = [chosen.reason] if isinstance(chosen, Fallback) else [self.unfused, *chosen.remarks]
        return "; ".join(filter(None, [*whys, launch.codec_reason])) or None

    def __str__(self) -> str:
        return "; ".join(map(self._describe, self.launches)) or "nothing to send"

    def _describe(self, launch: Launch) -> str:
        native = launch.selection if isinstance(launch.selection, Native) else None
        facts = {
            "algorithm": launch.algorithm,
            "codec": launch.codec,
            "transport": native and native.transport,
            "groups": native and native.groups,
            "bytes_sent": launch.bytes_sent,
            "reason": self.reason(launch),
        }
        given = (f"{name}={value!r}" for name, value in facts.items() if value)
        return " ".join([self.implementation(launch), *given])


def encoded_bytes(xs: Sequence[Any], compression: str | None) -> float:
    """The lossless codec counts as plain bytes, because its size depends on the values."""
    if not (codec := codecs.lossy(compression)):
        return packing.nbytes(xs)
    return sum(x.size for x in xs) * codec.wire_bytes / codec.block


def rows_routed(operation: str, table: Sequence[int]) -> float:
    """The rows that a rank's dispatch or combine sends to its peers, if the routing is uniform."""
    ranks, tokens, top_k = table
    to_one_peer = 1 - (1 - 1 / ranks) ** top_k if operation == "moe_dispatch" else top_k / ranks
    return tokens * to_one_peer * (ranks - 1)


def bytes_sent(
    spec: CollectiveSpec, xs: Sequence[Any], ranks: int, algorithm: str | None, codec: str | None
) -> float:
    """By one rank of a group on one host, without padding."""
    if algorithm == "one_shot" and spec.is_reduction:
        return encoded_bytes(xs, codec) * (ranks - 1)
    return spec.bytes_sent(encoded_bytes(xs, codec), ranks)
