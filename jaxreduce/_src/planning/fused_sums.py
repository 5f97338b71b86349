"""Chooses whether a small sum runs in one call with its norm, and with the matmuls around it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxreduce._src.core.constants import (
    MAX_FUSED_VECTORS,
    ROW_VALUES,
    SKINNY_COLUMNS,
    SKINNY_DEPTH,
    VECTOR_BYTES,
)
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.planning import fusions, kinds, policy
from jaxreduce._src.planning.implementations import XLA
from jaxreduce._src.planning.plans import Launch
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime.measurements import Measurement

_WARP = 32
_MOST_SPLITS = 8


class Neighbours(NamedTuple):
    """What one call could do besides the sum. The first two are in the words of `explain`."""

    alone: Sequence[str]
    with_matmuls: Sequence[str]  # empty if the kernel can take neither
    depth: int  # of the matmul before the sum, or 0
    columns: Sequence[int]  # of each array of weights after it
    has_int8: bool


@dataclasses.dataclass(frozen=True)
class FusedSum:
    """A request for rows, and the launch that would sum them."""

    request: Request
    neighbours: Neighbours
    launch: Launch

    @property
    def forms(self) -> dict[str, tuple[str, ...]]:
        """What each does, by its name in measurements. The last does the most."""
        alone, with_matmuls, *_ = self.neighbours
        forms = {"norm": alone if "norm" in alone else (), "matmuls": with_matmuls}
        kernel = self.launch.native.kernel_name
        return {f"{name} with {kernel}": tuple(does) for name, does in forms.items() if does}

    @property
    def weight_bytes(self) -> int:
        *_, depth, columns, has_int8 = self.neighbours
        return self.request.operands[0].shape[1] * (depth + sum(columns)) * (1 if has_int8 else 2)

    @property
    def whole_bytes(self) -> int:
        return max(self.weight_bytes, self.request.nbytes)


def why_no_kernel(fused: FusedSum, options: Options, topology: Topology) -> str | None:
    """cpp/gpu/fused/fused_sum.cu derives the same grid."""
    if options.deterministic:
        return "deterministic=True keeps the bits of XLA's arithmetic"
    if fused.launch.codec:
        return "it is compressed"
    (x,), kernel, ranks = fused.request.operands, fused.launch.native.kernel, fused.request.ranks
    if not kernel or kernel.protocol != "low_latency" or fused.launch.native.hierarchy:
        return "it is no call for the low-latency protocol"
    (rows, width), (blocks, threads) = x.shape, topology.low_latency_grids[ranks]
    in_a_block, vectors = math.ceil(rows / blocks), width * x.dtype.itemsize // VECTOR_BYTES
    senders = in_a_block * vectors / (1 if kernel.algorithm == "one_shot" else ranks)
    fits = in_a_block * math.ceil(vectors / _WARP) * _WARP <= MAX_FUSED_VECTORS
    if not fits or max(senders, width / ROW_VALUES) > threads:
        return f"its {rows} rows of {width} values do not fit in the kernel's blocks"
    return None


def kind_of(fused: FusedSum) -> kinds.Kind[FusedSum]:
    (x,), (_, _, depth, columns, has_int8) = fused.request.operands, fused.neighbours
    sizes = [kinds.step_of(length + 1) for length in (*x.shape, depth, sum(columns))]
    does = [("norm" in does, "activation" in does) for does in fused.forms.values()]
    groups = kinds.unordered(fused.request.groups)
    key = *fused.forms, *does, x.dtype.name, groups, *sizes, len(columns), has_int8
    return kinds.Kind(key, fused, scale=1)


def against_separate_calls(
    fused: FusedSum, options: Options, found: Measurement, usable: Sequence[str], is_tried: bool
) -> Launch:
    """The launch of the fastest of the `usable` forms, or else why the sum stays by itself.

    `is_tried` says whether the skinny matmul is known to be fast on such a GPU.
    """
    launch, forms, times = fused.launch, fused.forms, found.microseconds
    is_forced = options.requirements.must_be_native
    if not times:
        likely = [x for x in usable if is_tried or is_forced or "matmul" not in forms[x]]
        if found.why_none and not is_forced:
            return fusions.apart(f"it was not measured: {found.why_none}")
        if not likely:
            return fusions.apart(fusions.UNLIKELY)
        return dataclasses.replace(launch, fused=forms[likely[-1]], why_unmeasured=found.why_none)
    if not (timed := {name: times[name] for name in usable if name in times}):
        return fusions.apart("its fused form could not be timed")
    best = min(timed, key=timed.__getitem__)
    separate = fusions.time_apart(launch, options, times)
    if timed[best] > separate * (1 - policy.LEAST_GAIN):
        return fusions.apart(f"it was measured to take {timed[best]:.1f} us, and apart {separate:.1f}")
    most, reason = [*timed][-1], None
    if best != most:
        reason = f"no matmul fused: it was measured to take {timed[most]:.1f} us with them"
    return dataclasses.replace(
        launch,
        fused=forms[best],
        why_not_more=reason,
        microseconds=timed[best],
        xla_microseconds=times.get(XLA),
    )


def splits(depth: int, columns: Sequence[int], sms: int) -> int:
    """How many blocks share a column's sum. The number of tokens has no say, so it changes no bit."""
    strips = sum(math.ceil(count / SKINNY_COLUMNS) for count in columns)

    def cost(count: int) -> float:
        """In loads that follow each other. A block has some to start, and a part some to be read."""
        loads = math.ceil(depth / SKINNY_DEPTH / count)
        return math.ceil(strips * count / sms) * (loads + 1.5) + count / 8

    return min(range(1, _MOST_SPLITS + 1), key=cost)
