"""Chooses what runs a ragged matmul: the sm_90 GEMM, tiles in plain JAX, or `lax.ragged_dot`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxreduce._src.core.constants import MAX_GROUPED_LENGTH
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.ragged_dots import RaggedDot
from jaxreduce._src.planning import kinds, selection
from jaxreduce._src.planning.implementations import XLA
from jaxreduce._src.planning.plans import XLA_REQUESTED, Fallback, Launch, Native, Selection
from jaxreduce._src.runtime import discovery
from jaxreduce._src.runtime.measurements import Measurement

GROUPED, TILED = "grouped", "tiled"  # the algorithms, and their names in measurements

NOT_LOCAL = "its operands may be sharded, because no shard_map around it covers the whole mesh"
HALVES = (jnp.bfloat16, jnp.float16)
_EXAMPLE_BYTES = 256 << 20  # of its weights, and of the copies of its rows that XLA makes


@dataclasses.dataclass(frozen=True)
class Example:
    """What is timed against `lax`."""

    call: RaggedDot
    ours: Launch

    @property
    def whole_bytes(self) -> int:
        """Its largest buffer's, where XLA's form copies the rows for each group."""
        call = self.call
        return 2 * call.groups * max(call.k * call.n, call.m * max(call.k, call.n))


@dataclasses.dataclass(frozen=True)
class _Costs:
    """A platform's, in the time of one multiply-add."""

    value: float  # to read or write a weight
    operation: float  # to start one


_GPU, _CPU = _Costs(value=200, operation=1e9), _Costs(value=16, operation=5e4)


def plan(call: RaggedDot, allowed: Selection, devices: Sequence[Any], options: Options) -> Launch:
    """Our best form. `allowed` says whether the program can have kernels at all."""
    if isinstance(allowed, Native):
        reason = discovery.why_no_gemm(devices) or _why_not_for_the_gemm(call)
        if not (reason := reason or discovery.topology_of(devices).faults.get(GROUPED)):
            return Launch(allowed, options, operands=(0, 1), algorithm=GROUPED)
        allowed = Fallback(reason)
    return Launch(allowed, options, operands=(0, 1), algorithm=TILED)


def against_lax(
    call: RaggedDot,
    ours: Launch,
    platform: str,
    options: Options,
    found: Measurement | None,
    faults: Mapping[str, str],
) -> Launch:
    """Only for a program that called `lax`, whose form lets a NaN in one group reach the others."""
    wanted = options.requirements
    if wanted.must_be_xla:
        return stays(XLA_REQUESTED.reason)
    if fault := faults.get(str(ours.algorithm)):
        return stays(fault)
    if not (found and (of_xla := found.microseconds.get(XLA))):
        if isinstance(ours.selection, Fallback) and not tile_rows(call, platform):
            ours = stays(f"{ours.selection.reason}, and tiles in plain JAX would save too little")
        elif isinstance(ours.selection, Native) and _is_tiny(call) and not wanted.must_be_native:
            ours = stays("it is so small that XLA's form is likely to be as fast")
        return dataclasses.replace(ours, why_unmeasured=found.why_none if found else None)
    of_ours = found.microseconds.get(str(ours.algorithm))
    if not of_ours or of_ours > of_xla * (1 - selection.LEAST_GAIN):
        ours = stays(selection.XLA_WINS.reason)
    timed = dataclasses.replace(ours, microseconds=of_ours, xla_microseconds=of_xla)
    return timed if _shrunk(call) == call else ours


def stays(reason: str) -> Launch:
    """A call that remains `lax`'s has no algorithm."""
    return Launch(Fallback(reason), Options(), operands=(0, 1))


def tile_rows(call: RaggedDot, platform: str) -> int | None:
    """For the form in plain JAX. None gives each group one tile, with room for all the rows.

    That has the arithmetic of `lax`'s form. The estimates are rough, so tiles need a margin.
    """
    if not isinstance(call.m, int):
        return None
    mean = math.ceil(call.m / call.groups)
    rows = mean if mean < 8 else math.ceil(mean / 8) * 8
    margin = 4 if call.contracts_rows else 2
    return rows if margin * _cost(call, rows, platform) < _cost(call, None, platform) else None


def most_tiles(call: RaggedDot, rows: int) -> int:
    """Each group can end in a tile that has one row."""
    return min(call.m, (call.m + call.groups * (rows - 1)) // rows)


def kind_of(call: RaggedDot, ours: Launch) -> kinds.Kind[Example]:
    small = _shrunk(call)
    sizes = math.ceil(math.log2(small.m)), small.k, small.n, small.groups
    types = [dtype.name for dtype in (*call.dtypes, call.dot.dtype)]
    key = ("ragged_dot", ours.algorithm, call.product, *sizes, *types, str(call.dot.precision))
    return kinds.Kind(key, Example(small, ours), scale=1)


def _shrunk(call: RaggedDot) -> RaggedDot:
    """One that is cheap to time. Fewer rows and groups can only favour a dense form."""
    values = _EXAMPLE_BYTES // max(dtype.itemsize for dtype in (*call.dtypes, call.dot.dtype))
    groups = min(call.groups, max(values // (call.k * call.n), 8))
    most_rows = max(values // (groups * max(call.k, call.n)), 8 * groups)
    rows = min(math.ceil(call.m * groups / call.groups), most_rows)
    return dataclasses.replace(call, m=rows, groups=groups)


def _is_tiny(call: RaggedDot) -> bool:
    return _cost(call, None, "cuda") < 2 * _GPU.operation


def _cost(call: RaggedDot, rows: int | None, platform: str) -> float:
    """A tile's weights are copied and then read. Those of a gradient are added in a loop."""
    costs, weights = _CPU if platform == "cpu" else _GPU, call.k * call.n
    if rows is None:
        return call.groups * weights * (call.m + costs.value)
    tiles = most_tiles(call, rows)
    operations = 8 + 4 * tiles * call.contracts_rows
    return tiles * weights * (rows + 3 * costs.value) + operations * costs.operation


def _why_not_for_the_gemm(call: RaggedDot) -> str | None:
    lengths, floats = (call.m, call.k, call.n, call.groups), (*HALVES, jnp.float32)
    (lhs, rhs), result, precision = call.dtypes, call.dot.dtype, call.dot.precision
    if not all(isinstance(length, int) and length <= MAX_GROUPED_LENGTH for length in lengths):
        return "a dimension is symbolic, or longer than 2^30"
    if isinstance(precision, lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "the precision names an algorithm"
    if call.dot.quantizes and result in floats:
        if call.k % 16:
            return f"k, {call.k}, is not a multiple of 16"
    elif lhs not in floats or rhs not in (*floats, jnp.int8) or result not in floats:
        return f"the kernel does not multiply {lhs} by {rhs} into {result}"
    elif lhs == rhs == jnp.float32:
        return "the kernel does not multiply float32 by float32"
    elif jnp.float32 in call.dtypes and lax.Precision.HIGHEST in (precision or ()):
        return "a float32 operand asks for the highest precision"
    if call.k % 8 or call.n % 8:
        return f"k and n, {call.k, call.n}, are not both multiples of 8"
    return None
