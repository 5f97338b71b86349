"""Chooses whether a small sum runs in one call with its norm, and with the matmuls around it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxreduce._src.core.constants import SKINNY_COLUMNS, SKINNY_DEPTH
from jaxreduce._src.core.options import Options
from jaxreduce._src.planning import fusions, kinds, selection
from jaxreduce._src.planning.implementations import XLA
from jaxreduce._src.planning.plans import Launch
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime.measurements import Measurement

_MOST_SPLITS = 16
# The norm that is timed has this many instructions, and each further one takes about this long.
_USUAL_INSTRUCTIONS, _MICROSECONDS_OF_AN_INSTRUCTION = 16, 0.4
# XLA captures each call anew in a run whose temporary buffer has moved, as it can in every run of a
# caller who keeps the results. The host then needs about this long for each call with matmuls.
_MICROSECONDS_OF_A_CAPTURE = 90


class Neighbours(NamedTuple):
    """What one call could do besides the sum. The first two are in the words of `explain`."""

    alone: Sequence[str]
    with_matmuls: Sequence[str]  # empty if the kernel can take neither
    depth: int  # of the matmul before the sum, or 0
    columns: Sequence[int]  # of each array of weights after it
    has_int8: bool
    instructions: int = 0  # of its arithmetic around the sum
    is_in_a_loop: bool = False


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
        beside, width = self.neighbours, self.request.operands[0].shape[1]
        return width * (beside.depth + sum(beside.columns)) * (1 if beside.has_int8 else 2)

    @property
    def whole_bytes(self) -> int:
        return max(self.weight_bytes, self.request.nbytes)


def why_no_kernel(fused: FusedSum, options: Options) -> str | None:
    if options.deterministic:
        return "deterministic=True keeps the bits of XLA's arithmetic"
    if fused.launch.codec:
        return "it is compressed"
    kernel = fused.launch.native.kernel
    if not kernel or kernel.protocol != "low_latency" or fused.launch.native.hierarchy:
        rows, width = fused.request.operands[0].shape
        return f"its {rows} rows of {width} values are no call for the low-latency protocol"
    return None


def kind_of(fused: FusedSum) -> kinds.Kind[FusedSum]:
    (x,), (_, _, depth, columns, has_int8, *_) = fused.request.operands, fused.neighbours
    sizes = [kinds.step_of(length + 1) for length in (*x.shape, depth, sum(columns))]
    does = [("norm" in does, "activation" in does) for does in fused.forms.values()]
    groups = kinds.unordered(fused.request.groups)
    key = *fused.forms, *does, x.dtype.name, groups, *sizes, len(columns), has_int8
    return kinds.Kind(key, fused, scale=1)


def against_separate_calls(
    fused: FusedSum, options: Options, found: Measurement, usable: Sequence[str]
) -> Launch:
    """The launch of the fastest of the `usable` forms, or else why the sum stays by itself."""
    launch, forms, times = fused.launch, fused.forms, found.microseconds
    if not times:
        if reason := _why_not_unmeasured(fused, options, found, usable):
            return fusions.apart(reason)
        return dataclasses.replace(launch, fused=forms[usable[-1]], why_unmeasured=found.why_none)
    if not (timed := {x: _at_worst(fused, x, times[x]) for x in usable if x in times}):
        return fusions.apart("its fused form could not be timed")
    best, most = min(timed, key=lambda name: timed[name][0]), [*timed][-1]
    separate = fusions.time_apart(launch, options, times)
    if timed[best][0] > separate * (1 - selection.LEAST_GAIN):
        fastest = min(timed, key=times.__getitem__)
        return fusions.apart(f"{timed[fastest][1]}, and apart {separate:.1f}")
    return dataclasses.replace(
        launch,
        fused=forms[best],
        why_not_more=launch.why_not_more
        if best == most
        else f"no matmul fused: {timed[most][1]} with them",
        microseconds=times[best],
        xla_microseconds=times.get(XLA),
    )


def _why_not_unmeasured(
    fused: FusedSum, options: Options, found: Measurement, usable: Sequence[str]
) -> str | None:
    """XLA is slow at the matmuls of a single token. For more, either side can win."""
    if usable and options.requirements.must_be_native:
        return None
    if found.why_none:
        return f"it was not measured: {found.why_none}"
    has_matmuls = any("matmul" in fused.forms[name] for name in usable)
    return None if has_matmuls and fused.request.operands[0].shape[0] == 1 else fusions.UNLIKELY


def _at_worst(fused: FusedSum, form: str, measured: float) -> tuple[float, str]:
    """The microseconds that count against the separate calls, and the same in words."""
    further = max(fused.neighbours.instructions - _USUAL_INSTRUCTIONS, 0)
    own = measured + further * _MICROSECONDS_OF_AN_INSTRUCTION
    can_be_captured = "matmul" in fused.forms[form] and not fused.neighbours.is_in_a_loop
    if can_be_captured and own < _MICROSECONDS_OF_A_CAPTURE:
        return (
            _MICROSECONDS_OF_A_CAPTURE,
            f"outside a loop, the host can take {_MICROSECONDS_OF_A_CAPTURE} us",
        )
    return own, f"it was measured to take {own:.1f} us"


def splits(depth: int, columns: Sequence[int], sms: int) -> int:
    """How many blocks share a column's sum. The bits depend on it, so the tokens have no say."""
    strips = sum(math.ceil(count / SKINNY_COLUMNS) for count in columns)
    stages = math.ceil(depth / SKINNY_DEPTH)

    def cost(count: int) -> float:
        """In a block's stages. Storing a part takes about half of one, and reading it less."""
        return math.ceil(strips * count / sms) * (math.ceil(stages / count) + 0.5) + count / 4

    return min(range(1, min(stages, _MOST_SPLITS) + 1), key=cost)
