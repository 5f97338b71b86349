"""Sorts requests into kinds that take about the same time, so that few have to be measured."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import ALL_MAX, RAGGED_ALL_TO_ALL, REDUCE_SCATTER
from jaxreduce._src.core.constants import VECTOR_BYTES
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import DeviceGroup, Topology
from jaxreduce._src.planning import defaults, placing, transports
from jaxreduce._src.planning.implementations import Kernel
from jaxreduce._src.planning.plans import Fallback
from jaxreduce._src.planning.request import Request

_LEAST_BYTES = 4 << 10  # below this, a call's time is all latency
_MOST_BYTES = {"nvlink": 256 << 20, "pcie": 32 << 20}  # above this, it is all bandwidth
_SMALL_BYTES = 16 << 10  # no protocol with fences can win up to here
_STEPS_IN_A_DOUBLING = 2
_MOST_ARRAYS = 4
_LEAST_BYTES_IN_LEVELS, _MOST_HOSTS = 1 << 20, 8

Call = TypeVar("Call")


@dataclasses.dataclass(frozen=True)
class Kind(Generic[Call]):
    key: tuple[Any, ...]
    example: Call = dataclasses.field(compare=False)
    scale: float = dataclasses.field(compare=False)  # the request's size over the example's

    def estimate(self, microseconds: Mapping[str, float]) -> dict[str, float]:
        """The request's times, from those of the example."""
        return {name: round(time * self.scale, 2) for name, time in microseconds.items()}


def of(request: Request, topology: Topology, options: Options) -> Kind[Request] | None:
    """None if the request can't be timed, or no kernel can run it."""
    sizes = {len(group) for group in request.groups}
    covers = sum(map(len, request.groups)) == len(topology.devices)
    if request.is_fused or request.spec is RAGGED_ALL_TO_ALL or len(sizes) > 1 or not covers:
        return None
    placed = placing.place(request, topology, options)
    if isinstance(placed, Fallback) or not PLATFORMS[topology.platform].has_communicators:
        return None
    if (hierarchy := placed[1]) and not _may_gain_from_levels(request, hierarchy, options):
        return None
    link = "pcie" if hierarchy else transports.link("peer", request.groups, topology)
    most_bytes = _MOST_BYTES[link]
    example = _example(request, most_bytes)
    step = step_of(max(example.whole_bytes, _LEAST_BYTES))
    arrays = ("one" if len(example.operands) == 1 else "several") + " odd" * (
        not example.is_in_vectors
    )
    dtype = example.operands[0].dtype.name
    scale = max(request.whole_bytes / most_bytes, 1)
    return Kind(
        (example.spec.function, dtype, unordered(example.groups), step, arrays), example, scale
    )


def _may_gain_from_levels(request: Request, hierarchy: Hierarchy, options: Options) -> bool:
    """A ring of W ranks sends (W - 1) / W of the values between H hosts, and they (H - 1) / H."""
    is_open = request.replaces_xla and not (
        hierarchy.is_flat or options.requirements.must_be_native
    )
    is_large = request.whole_bytes >= _LEAST_BYTES_IN_LEVELS
    has_floats = request.has_rounding or request.spec.is_gather
    return is_open and is_large and has_floats and hierarchy.hosts <= _MOST_HOSTS


def step_of(size: int) -> int:
    return math.ceil(_STEPS_IN_A_DOUBLING * math.log2(size))


def unordered(groups: Sequence[DeviceGroup]) -> tuple[DeviceGroup, ...]:
    return tuple(sorted(tuple(sorted(group)) for group in groups))


def contenders(request: Request, topology: Topology) -> list[Kernel]:
    """The kernels that could be the fastest."""
    kernels = [*placing.runnable(request, topology, {})]
    # Host memory can't beat NVLink. And where NCCL avoids peer access, even a test of it can hang.
    usual = [route.transport for route in transports.routes(request.groups, topology, {})[:1]]
    if usual == ["host"] or topology.has_fast_links(request.groups):
        kernels = [kernel for kernel in kernels if kernel.transport in usual]
    if request.whole_bytes <= _SMALL_BYTES:
        kernels = [kernel for kernel in kernels if kernel.protocol == "low_latency"] or kernels

    def has_a_chance(kernel: Kernel) -> bool:
        link = transports.link(kernel.transport, request.groups, topology)
        if kernel.algorithm == "pairwise":
            return (kernel.transport, link) == ("peer", "pcie") and request.ranks > 2
        limit = 4 * defaults.one_shot_limit(request, link)
        return kernel.algorithm != "one_shot" or request.nbytes <= limit

    return [*filter(has_a_chance, kernels)] or kernels


def _example(request: Request, most_bytes: int) -> Request:
    """One that takes the same kernels, on floats. With other dtypes, a kernel that stalls traps."""
    spec, dtype = request.spec, request.operands[0].dtype
    if spec.is_reduction and not request.has_rounding:
        if spec.operand_has_ranks:
            spec, dtype = REDUCE_SCATTER, jnp.dtype(jnp.float64)
        else:
            spec = ALL_MAX
            dtype = dtype if jnp.issubdtype(dtype, jnp.floating) else jnp.dtype(jnp.float32)
    elif not spec.is_reduction and dtype != jnp.bfloat16:  # only that has a codec by default
        dtype = jnp.dtype(jnp.float16)
    sizes = [packing.nbytes([x]) for x in request.operands]
    if request.form == "packed" or len(sizes) > _MOST_ARRAYS or request.whole_bytes > most_bytes:
        count = 1 if request.form == "packed" else min(len(sizes), _MOST_ARRAYS)
        total = min(request.nbytes, most_bytes // spec.growth(request.ranks))
        step = VECTOR_BYTES * request.ranks
        sizes = [max(total // count // step, 1) * step] * count
    parts = request.ranks if spec.operand_has_ranks else 1
    lengths = [math.ceil(size / dtype.itemsize / parts) * parts for size in sizes]
    if not request.is_in_vectors and lengths[0] * dtype.itemsize % (VECTOR_BYTES * parts) == 0:
        lengths[0] -= parts  # some kernels take only whole vectors
    operands = [jax.ShapeDtypeStruct((length,), dtype) for length in lengths]
    return Request(spec, request.groups, operands, replaces_xla=True)
