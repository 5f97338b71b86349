"""Chooses whether a collective runs beside its matmul, in one call."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

from jaxreduce._src.core.constants import CHUNK_ROW_MULTIPLE, CODED_RUN_MULTIPLE, RUN_MULTIPLE
from jaxreduce._src.core.options import Options
from jaxreduce._src.planning import kinds, selection
from jaxreduce._src.planning.implementations import XLA
from jaxreduce._src.planning.plans import Fallback, Launch
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime.measurements import Measurement

# What is assumed where nothing has been measured, each in a microsecond.
FLOPS = 650e6
LINK_BYTES = {"nvlink": 350e3, "pcie": 20e3}
_MEMORY_BYTES = 2.5e6

UNLIKELY = "separate calls are likely to be as fast"


class Matmul(NamedTuple):
    """D[m, n] = A[m, k] B[k, n] on 16-bit floats, where A is gathered or D is summed.

    In the matrix that travels, the ranks' parts take turns, each with `run` values.
    """

    m: int
    k: int
    n: int
    run: int
    column_major_a: bool
    column_major_b: bool
    transposed_values: int = 0  # which XLA may have to copy, to bring them into that form

    @property
    def flops(self) -> int:
        return 2 * self.m * self.k * self.n


@dataclasses.dataclass(frozen=True)
class Fusion:
    """A request, and the launch that would run it beside its matmul."""

    request: Request
    matmul: Matmul
    launch: Launch

    @property
    def width(self) -> int:
        """Of the matrix that travels."""
        return self.matmul.k if self.request.spec.is_gather else self.matmul.n

    @property
    def name(self) -> str:
        """In measurements. The kernel's own name stands for the two calls in turn."""
        return f"matmul with {self.launch.native.kernel_name}"

    @property
    def whole_bytes(self) -> int:
        m, k, n, *_ = self.matmul
        return 2 * max(m * k, k * n, m * n)


def why_not_in_runs(run: int, width: int, ranks: int, codec: str | None) -> str | None:
    """Why no kernel takes a matrix in which the ranks' parts take turns, with `run` values each."""
    if width % (run * ranks):
        is_whole = run % (CHUNK_ROW_MULTIPLE * width) == 0
        rows = f"{run / width:g} rows"
        return None if is_whole else f"a rank's {rows} are not a multiple of {CHUNK_ROW_MULTIPLE}"
    if run % (step := CODED_RUN_MULTIPLE if codec else RUN_MULTIPLE):
        return f"a rank's {run} columns are not a multiple of {step}"
    return None


def why_no_kernel(fusion: Fusion, options: Options) -> str | None:
    m, k, n, run, column_major_a, *_ = fusion.matmul
    if options.deterministic:
        return "deterministic=True keeps the bits of XLA's matmul"
    if options.algorithm not in (None, "two_shot", "direct"):
        return f"algorithm={options.algorithm!r} does not run beside a matmul"
    if k % 8 or n % 8 or (column_major_a and m % 8) or max(m, k, n) >= 2**31:
        return f"the matmul's sizes, {m, k, n}, are not all multiples of 8 below 2^31"
    return why_not_in_runs(run, fusion.width, fusion.request.ranks, fusion.launch.codec)


def is_worth_timing(fusion: Fusion) -> bool:
    """A short transfer can't repay the tenth of the matmul's speed that its SMs cost."""
    matmul, transfer = _microseconds(fusion)
    return transfer > matmul / 10


def kind_of(fusion: Fusion) -> kinds.Kind[Fusion]:
    m, k, n, run, *layouts, _ = fusion.matmul
    sizes = [kinds.step_of(length) for length in (m, k, n)]
    call = fusion.request.spec.function, fusion.request.operands[0].dtype.name, fusion.launch.codec
    groups = kinds.unordered(fusion.request.groups)
    key = fusion.name, *call, groups, *sizes, run < fusion.width, *layouts
    return kinds.Kind(key, fusion, scale=1)


def against_separate_calls(fusion: Fusion, options: Options, found: Measurement) -> Launch:
    """The fusion's launch with what is known about it, or else why the calls stay apart."""
    launch, times = fusion.launch, found.microseconds
    is_forced = options.requirements.must_be_native
    copies = 4 * fusion.matmul.transposed_values / _MEMORY_BYTES
    if not (fused := times.get(fusion.name)):
        if times:
            return apart("its fused form could not be timed")
        if is_forced or (not found.why_none and _likely_gain(fusion) > copies):
            return dataclasses.replace(launch, why_unmeasured=found.why_none)
        return apart(f"it was not measured: {found.why_none}" if found.why_none else UNLIKELY)
    separate = time_apart(launch, options, times)
    if fused + copies > separate * (1 - selection.LEAST_GAIN):
        return apart(f"it was measured to take {fused + copies:.0f} us, and apart {separate:.0f}")
    return dataclasses.replace(launch, microseconds=fused, xla_microseconds=times.get(XLA))


def time_apart(launch: Launch, options: Options, times: Mapping[str, float]) -> float:
    """That of the fastest separate calls that the options allow."""
    allows_xla = not (options.requirements.must_be_native or options.algorithm or launch.codec)
    return min(
        times.get(name, math.inf) for name in (launch.native.kernel_name, *[XLA] * allows_xla)
    )


def apart(reason: str) -> Launch:
    return Launch(Fallback(reason), Options())


def _likely_gain(fusion: Fusion) -> float:
    """In microseconds. The matmul lacks the transfer's SMs, and the two need more launches."""
    matmul, transfer = _microseconds(fusion)
    return 0.7 * min(matmul, transfer) - 0.2 * matmul - 40


def _microseconds(fusion: Fusion) -> tuple[float, float]:
    """Of the matmul and of the transfer, each alone."""
    rate = LINK_BYTES[str(fusion.launch.native.link)]
    return fusion.matmul.flops / FLOPS, (fusion.launch.bytes_sent or 0) / rate
