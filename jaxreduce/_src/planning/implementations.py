"""The table of ways to run a collective, and what each of them can run."""

import math
from typing import NamedTuple

from jaxreduce._src.core.constants import (
    MAX_FUSED_VECTORS,
    MAX_ROW_THREADS,
    ROW_VALUES,
    VECTOR_BYTES,
)
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.planning.request import Request

_WARP = 32


class Kernel(NamedTuple):
    """A row of the table. All kernels add in rank order, so they give the same bits.

    The names are those in ffi/common/decode.h. CPUs have no transport, and ignore the protocol.
    """

    transport: str | None
    algorithm: str
    protocol: str

    @property
    def name(self) -> str:
        """For measurements and messages."""
        return " ".join(filter(None, self))

    @property
    def option(self) -> str:
        """The value of `algorithm=` that selects it."""
        return "direct" if self[1:] == ("two_shot", "direct") else self.algorithm

    def can_run(self, request: Request, topology: Topology) -> bool:
        is_one_shot = self.algorithm == "one_shot"
        if self.option not in request.spec.algorithms or (is_one_shot and request.form == "bulk"):
            return False
        if request.spec.is_exchange and not request.is_in_vectors:
            return self.protocol == "simple"
        if self.protocol == "low_latency":
            return self._fits_in_one_round(request, topology)
        if is_one_shot and self.transport and not request.is_one_array:
            return False
        if self.protocol == "direct":
            overwrites = is_one_shot and request.replaces_xla  # what its peers are still reading
            return not (overwrites or why_not_direct(self.transport, request, topology))
        return True

    def _fits_in_one_round(self, request: Request, topology: Topology) -> bool:
        if not self.transport or request.form == "bulk":
            return False
        reduces_words = "one_shot" in request.spec.algorithms and not request.adds_in_float32
        if reduces_words and self.algorithm != "one_shot":
            return False  # keeping every bit takes both of the protocol's stages for one shot
        blocks, threads = topology.low_latency_grids[request.ranks]
        if request.form == "rows":
            return self._fits_by_rows(request, blocks, min(threads, MAX_ROW_THREADS))
        return request.vectors_to_a_peer(self.algorithm) <= blocks * threads

    def _fits_by_rows(self, request: Request, blocks: int, threads: int) -> bool:
        """A block has whole rows. cpp/gpu/fused/fused_sum.cu derives the same grid."""
        (x,) = request.operands
        rows, vectors = math.ceil(x.shape[0] / blocks), x.shape[1] * x.dtype.itemsize / VECTOR_BYTES
        senders = rows * vectors / (1 if self.algorithm == "one_shot" else request.ranks)
        has_room = rows * math.ceil(vectors / _WARP) * _WARP <= MAX_FUSED_VECTORS
        return has_room and max(senders, x.shape[1] / ROW_VALUES) <= threads


XLA = "xla"  # the name of the table's last row, which can run anything
TWO_LEVEL = "two_level"  # the name of kernels within hosts around one of its calls

# Of the kernels that suit a call, the first is its default.
_METHODS = (
    ("one_shot", "low_latency"),
    ("two_shot", "low_latency"),
    ("one_shot", "direct"),
    ("two_shot", "direct"),
    ("one_shot", "simple"),
    ("two_shot", "simple"),
    ("pairwise", "simple"),
)


def kernels(transport: str | None) -> list[Kernel]:
    return [Kernel(transport, *method) for method in _METHODS]


def for_codecs(transport: str | None) -> Kernel:
    """Codes need a buffer, and can't spare the bit pattern that the low-latency protocol takes."""
    return Kernel(transport, "two_shot", "simple")


def why_not_direct(transport: str | None, request: Request, topology: Topology) -> str | None:
    if transport == "host":
        return "the call goes through host memory"
    return topology.why_not_direct(request.groups)
