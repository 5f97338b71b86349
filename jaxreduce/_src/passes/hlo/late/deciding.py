"""Decides what runs each of a program's collectives.

A decision depends on the settings and the machine, and on the program only through a `Request`.
That is plain data, so the persistent cache can store it and ask again.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import (
    ALL_REDUCE,
    RAGGED_ALL_TO_ALL,
    REPLACEABLE,
    CollectiveSpec,
)
from jaxreduce._src.core.constants import VECTOR_BYTES
from jaxreduce._src.core.log import warn_once
from jaxreduce._src.core.options import NO_CHOICE, Choice, Compression
from jaxreduce._src.core.topology import DeviceGroup, Interconnect, Topology
from jaxreduce._src.lowering import requests
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes import where
from jaxreduce._src.passes.hlo.late.padding import Padding
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.passes.where import Role, Transfer
from jaxreduce._src.planning import selection, transports, wire_formats
from jaxreduce._src.planning.plans import Launch
from jaxreduce._src.planning.selection import Fallback, Native, Selection
from jaxreduce._src.runtime import backends, discovery

_KIB, _MIB = 1 << 10, 1 << 20

# By the number of ranks: the largest uncompressed sum that peer writes finish sooner than NCCL
# does with an NVSwitch. These are the limits that vLLM found for its kernel on H100s.
_NVLINK_LIMITS = {2: 64 * _MIB, 4: 32 * _MIB, 6: 512 * _KIB, 8: 256 * _KIB}
_HIDDEN_LIMIT = 64 * _KIB  # host memory takes about as long for this as NCCL takes to start


class Operand(NamedTuple):
    shape: Sequence[int]
    dtype: str
    role: str  # the value of a Role
    source: str

    @property
    def type(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(tuple(self.shape), jnp.dtype(self.dtype))


class Request(NamedTuple):
    operation: str  # the function of a CollectiveSpec
    groups: Sequence[Sequence[int]]  # of positions among the program's devices
    operands: Sequence[Operand]
    obstacle: str | None = None  # why the kernels might compute something else than XLA would

    @property
    def spec(self) -> CollectiveSpec:
        return next(spec for spec in REPLACEABLE if spec.function == self.operation)


# Either XLA keeps the collective, or these launches replace it.
Decision = Fallback | Sequence[Launch]


@dataclasses.dataclass(frozen=True)
class Planner:
    settings: Settings
    devices: Sequence[Any]  # the program's, in the order of its partitions
    obstacle: str | None = None  # why the kernels can't be put into this program
    paddings: Sequence[Padding] = ()  # the program's, if the codec is lossy

    def decide(self, request: Request) -> Decision:
        """Also sets up the communicators that it needs, together with the other processes."""
        if not request.operands or len(request.groups) == len(self.devices):
            return requests.ONE_RANK
        if request.obstacle:
            options = self.settings.options
            codec = options.compression if request.spec.is_sum or self.settings.where else None
            launches = [Launch(Fallback(request.obstacle), options, codec=codec)]
        else:
            groups = [tuple(self.devices[i].id for i in group) for group in request.groups]
            launches = self._launches(request, groups)
        if isinstance(fallback := launches[0].selection, Fallback):
            self._report(request, fallback, compresses=any(launch.codec for launch in launches))
            return fallback
        for launch in launches:
            launch.accept()
        return launches

    @functools.cached_property
    def for_large_sums(self) -> Selection:
        """What would sum a whole model's gradients, over all the devices."""
        group = tuple(device.id for device in self.devices)
        x, codec = jax.ShapeDtypeStruct((1 << 30,), jnp.float32), self.settings.options.compression
        return self._select(ALL_REDUCE, [group], [x], codec)

    @functools.cached_property
    def _topology(self) -> Topology | Fallback:
        if self.settings.options.requirements.must_be_xla:
            return selection.XLA_REQUESTED
        if self.obstacle:
            return Fallback(self.obstacle, should_warn=True)
        loaded = requests.for_platform(backends.platform_of(self.devices[0].client))
        return loaded if isinstance(loaded, Fallback) else discovery.topology_of(self.devices)

    def _launches(self, request: Request, groups: Sequence[DeviceGroup]) -> list[Launch]:
        """One for each codec, and for each dtype that is summed or encoded."""
        spec, xs = request.spec, [operand.type for operand in request.operands]
        choices = self._choose_codecs(request, groups)
        batches: dict[Any, list[int]] = {}
        for i, (x, choice) in enumerate(zip(xs, choices, strict=True)):
            is_typed = spec.is_reduction or choice.compression
            batches.setdefault((is_typed and x.dtype, choice.compression), []).append(i)

        # XLA would keep the whole collective, so what is compressed decides for the rest too.
        order = sorted(range(len(xs)), key=lambda i: not choices[i].compression)
        whole = self._select(spec, groups, [xs[i] for i in order], choices[order[0]].compression)
        if isinstance(self._topology, Topology):
            whole = requests.set_up(self._topology, whole)
        launches = []
        for batch in batches.values():
            codec, some, selected = choices[batch[0]].compression, [xs[i] for i in batch], whole
            reasons = [choices[i].reason for i in batch]
            if isinstance(selected, Native):
                codec, remark = self._wire_format(spec, selected, some, codec)
                algorithm = "two_shot" if codec else self._algorithm(spec, selected, some)
                selected = dataclasses.replace(selected, algorithm=algorithm)
                reasons = [remark] if remark else reasons
            reason = "; ".join(dict.fromkeys(reasons)) or None
            launches.append(
                Launch(selected, self.settings.options, batch, codec=codec, codec_reason=reason)
            )
        return launches

    def _wire_format(
        self, spec: CollectiveSpec, selected: Native, xs: Sequence[Any], codec: Compression | None
    ) -> Choice:
        if len({x.dtype for x in xs}) > 1:
            return NO_CHOICE
        size = packing.nbytes(xs) * spec.growth(len(selected.groups[0]))
        options = self.settings.options.compressing(spec, codec)
        return wire_formats.choose(spec, selected, xs[0].dtype, options, size)

    def _select(
        self,
        spec: CollectiveSpec,
        groups: Sequence[DeviceGroup],
        xs: Sequence[Any],
        codec: Any,
    ) -> Selection:
        if isinstance(topology := self._topology, Fallback):
            return topology
        if refusal := next(filter(None, (selection.check_dtype(x.dtype, spec) for x in xs)), None):
            return refusal
        options = self.settings.options.compressing(spec, codec)
        size, ranks = packing.nbytes(xs), len(groups[0])
        tuned = requests.tuning_for(self.devices[0])
        selected = selection.select(spec, groups, xs[0].dtype, size, topology, options, tuned)
        if isinstance(selected, Fallback):
            return selected
        if selected.hierarchy:
            return Fallback("the group spans hosts")
        is_measured = selection.ranking(spec, groups, size, topology, tuned)
        if options.given() or is_measured or not selected.transport:
            return selected
        links = {link for group in groups for link in topology.interconnects(group).values()}
        if spec.is_reduction and selected.transport == "peer" and Interconnect.NVLINK in links:
            if size > (limit := _NVLINK_LIMITS[ranks + ranks % 2]):
                return Fallback(
                    f"on NVLink, NCCL is likely to be faster above {limit:,} bytes at {ranks} ranks"
                )
        elif selected.transport_reason == transports.HIDDEN and size > _HIDDEN_LIMIT:
            reason = f"NCCL may have NVLink, which jaxreduce can't tell because {selected.transport_reason}"
            return Fallback(f"{reason}, or set JAXREDUCE_TRANSPORT=host", should_warn=True)
        return selected

    def _algorithm(self, spec: CollectiveSpec, selected: Native, xs: Sequence[Any]) -> str:
        size, ranks = packing.nbytes(xs), len(selected.groups[0])
        is_in_vectors = size % (VECTOR_BYTES * (ranks if spec.operand_has_ranks else 1)) == 0
        if spec.is_exchange and spec is not RAGGED_ALL_TO_ALL:  # each array gets its own launch
            if not is_in_vectors:
                return selected.algorithm if selected.algorithm == "pairwise" else "two_shot"
            size = max(packing.nbytes([x]) for x in xs)
        elif len(xs) > 1 or not is_in_vectors or spec is RAGGED_ALL_TO_ALL:
            return requests.bulk_algorithm(self.devices, selected)
        in_place = spec.name == ALL_REDUCE.name  # as XLA's are on a GPU
        return requests.algorithm(self.devices, spec, selected, size, in_place=in_place)

    def _choose_codecs(self, request: Request, groups: Sequence[DeviceGroup]) -> list[Choice]:
        compression, spec = self.settings.options.compression, request.spec
        if not (compression and spec.compresses):
            return [NO_CHOICE] * len(request.operands)
        choices = []
        for operand in request.operands:
            x, role = operand.type, Role(operand.role)
            size = packing.nbytes([x])
            transfer = Transfer(
                spec.function, x.shape, x.dtype, size, operand.source, role is Role.GRADIENT
            )
            values = x.size // len(groups[0]) if spec.operand_has_ranks else x.size
            if spec is RAGGED_ALL_TO_ALL:
                values //= x.shape[0]
            choice = where.choose(self.settings.where, compression, transfer, role, values)
            if (
                choice.compression
                and spec.is_exchange
                and values % (block := codecs.block_size(compression))
            ):
                choice = Choice(
                    None, f"not compressed: its parts are not multiples of {block} values"
                )
            choices.append(choice)

        # A small sum waits for its two trips and not for its bytes, so encoding only adds time.
        least = 64 * _KIB if self._crosses_pcie(groups) else _MIB
        wanted = [x.type for x, c in zip(request.operands, choices, strict=True) if c.compression]
        if packing.nbytes(wanted) >= least:
            return [*map(self._unless_padded, request.operands, choices)]
        skipped = Choice(None, f"not compressed: that would slow a call of under {least:,} bytes")
        return [skipped if choice.compression else choice for choice in choices]

    def _unless_padded(self, operand: Operand, choice: Choice) -> Choice:
        padding = next((p for p in self.paddings if p.may_be_in(operand.type.size)), None)
        if not (choice.compression and padding):
            return choice
        warn_once(
            f"jaxreduce leaves some transfers without compression={choice.compression!r}, because "
            f"{padding.reason}. The padding could spoil real values. {padding.advice}."
        )
        return Choice(None, f"not compressed: {padding.reason}")

    def _crosses_pcie(self, groups: Sequence[DeviceGroup]) -> bool:
        topology = self._topology
        if isinstance(topology, Fallback) or not any(d.gpu for d in topology.devices.values()):
            return False
        return not all(map(topology.has_fast_link, groups))

    def _report(self, request: Request, fallback: Fallback, *, compresses: bool) -> None:
        """XLA's collective follows none of the options, so the user has to hear of that."""
        spec, options = request.spec, self.settings.options
        has_floats = any(jnp.issubdtype(x.type.dtype, jnp.inexact) for x in request.operands)
        if spec.is_reduction and not (spec.is_sum and has_floats):
            return  # it is exact in any order
        options = options.lenient() if spec.is_exchange else options
        Launch(fallback, options).accept()
        if (spec.compresses and compresses) or (spec.is_sum and options.requirements.ordered):
            kind = "a sum" if spec.is_sum else "a gather" if spec.is_gather else "an exchange"
            warn_once(
                f"jaxreduce leaves {kind} to XLA, without {options.given()}, "
                f"because {fallback.reason}."
            )
