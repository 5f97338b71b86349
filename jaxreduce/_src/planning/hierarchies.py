"""The steps of a collective whose groups span hosts. API calls and the pass both follow them.

Kernels move the values within each host, and XLA's collectives between hosts. With L ranks on a
host, each rank deals with 1 / L of the values, and only those are encoded.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    REDUCE_SCATTER,
    CollectiveSpec,
)
from jaxreduce._src.core.constants import PACK_ALIGNMENT, VECTOR_BYTES
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning.plans import BetweenHosts, Launch, Repack, Step, WithinHosts
from jaxreduce._src.planning.request import Request

Type = jax.ShapeDtypeStruct


@dataclasses.dataclass(frozen=True)
class Form:
    """For a request whose operands have one dtype."""

    request: Request
    hierarchy: Hierarchy
    codec: str | None
    is_one_shot: bool  # an all-reduce has one trip between hosts, and every host adds everything
    plan_within: Callable[[CollectiveSpec, Type], Launch]

    def steps(self) -> tuple[Step, ...]:
        forms = {ALL_REDUCE: self._all_reduce, REDUCE_SCATTER: self._scatter}
        return tuple(forms.get(self.request.spec, self._gather)())

    def _gather(self) -> Iterator[Step]:
        length = self._joined_length()
        own = self._pack((1,), length)
        yield own
        yield from self._gather_everywhere(own.result)
        yield self._unpack(length, order=self.hierarchy.by_columns)

    def _scatter(self) -> Iterator[Step]:
        hosts, length = self.hierarchy.hosts, self._joined_length(self.request.ranks)
        yield from self._sum_within((hosts, length), self.hierarchy.by_columns)
        if self._xla_adds:
            yield BetweenHosts(REDUCE_SCATTER, Type((1, length), self._partial_dtype))
            yield self._unpack(length)
            return
        parts = self._pack((hosts,), length, order=range(hosts))
        yield from (parts, BetweenHosts(ALL_TO_ALL, parts.result))
        yield self._unpack(length, terms=hosts, divisor=hosts)

    def _all_reduce(self) -> Iterator[Step]:
        hosts = self.hierarchy.hosts
        parts = 1 if self._xla_adds or self.is_one_shot else hosts
        shares = parts * self.hierarchy.on_a_host
        length = packing.round_up(math.ceil(self._joined_length() / shares), self._alignment)
        yield from self._sum_within((parts, length))
        if self._xla_adds:
            total = Type((1, length), self._partial_dtype)
            yield from (BetweenHosts(ALL_REDUCE, total), *self._gather_within(total))
            yield self._unpack(length, divisor=hosts)
            return

        sent, terms = self._pack((parts,), length), self._wire((hosts,), length)
        yield from (sent, BetweenHosts(ALL_GATHER if self.is_one_shot else ALL_TO_ALL, terms))
        add = self._unpack(length, terms=hosts, divisor=hosts)
        if self.is_one_shot and not self.codec:
            yield add
            return
        yield add._replace(result=Type((1, length), jnp.float32 if self.codec else self._dtype))
        if self.codec:  # also in one shot, which then has the bits of two
            yield self._pack((1,), length)
        gather = self._gather_within if self.is_one_shot else self._gather_everywhere
        yield from gather(self._wire((1,), length))
        yield self._unpack(length)

    def _sum_within(self, shape: tuple[int, int], order: Sequence[int] = (0,)) -> Iterator[Step]:
        """It leaves each rank its share of its host's sum."""
        if not self.hierarchy.is_flat:
            shares = Type((self.hierarchy.on_a_host, *shape), self._partial_dtype)
            yield Repack("pack", shares, shape[-1], self._alignment, order)
            yield self._within(REDUCE_SCATTER, shares)

    def _gather_everywhere(self, row: Any) -> Iterator[Step]:
        rows = row.update(shape=(self.hierarchy.hosts, *row.shape[1:]))
        yield from (BetweenHosts(ALL_GATHER, rows), *self._gather_within(rows))

    def _gather_within(self, x: Type) -> Iterator[Step]:
        if not self.hierarchy.is_flat:
            yield self._within(ALL_GATHER, x)

    def _within(self, spec: CollectiveSpec, x: Type) -> WithinHosts:
        result = x.update(shape=spec.result_shape(x.shape, self.hierarchy.on_a_host))
        return WithinHosts(spec, result, self.plan_within(spec, x))

    def _pack(self, rows: tuple[int, ...], length: int, order: Sequence[int] = (0,)) -> Repack:
        return Repack("pack", self._wire(rows, length), length, self._alignment, order, self.codec)

    def _unpack(self, length: int, **fields: Any) -> Repack:
        return Repack("unpack", None, length, self._alignment, codec=self.codec, **fields)

    def _wire(self, rows: tuple[int, ...], length: int) -> Type:
        if not (codec := codecs.lossy(self.codec)):
            return Type((*rows, length), self._dtype)
        size = packing.round_up(length // codec.block * codec.wire_bytes, VECTOR_BYTES)
        return Type((*rows, size), jnp.uint8)

    def _joined_length(self, rows: int = 1) -> int:
        return sum(packing.round_up(x.size // rows, self._alignment) for x in self.request.operands)

    @property
    def _alignment(self) -> int:
        return max(codecs.block_size(self.codec), PACK_ALIGNMENT)

    @property
    def _xla_adds(self) -> bool:
        """Without a codec, a flat form is only there to keep the rank order."""
        return not (self.codec or self.hierarchy.is_flat)

    @property
    def _dtype(self) -> Any:
        return packing.whole_byte_dtype(self.request.operands[0].dtype)

    @property
    def _partial_dtype(self) -> Any:
        """In float16, the sum of some ranks could overflow although that of all would not."""
        return jnp.float32 if self._dtype == jnp.float16 else self._dtype


def bytes_sent(steps: Sequence[Step], hosts: int) -> tuple[int, int]:
    """By one rank: in all, and through XLA's collectives."""
    within = sum(step.launch.bytes_sent or 0 for step in steps if isinstance(step, WithinHosts))
    between = sum(
        step.spec.bytes_sent(packing.nbytes([before.result]), hosts)
        for before, step in itertools.pairwise(steps)
        if isinstance(step, BetweenHosts)
    )
    return round(within + between), round(between)
