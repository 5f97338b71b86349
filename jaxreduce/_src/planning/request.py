"""One launch of a collective, as the planner sees it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Literal

import jax.numpy as jnp

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import PERMUTE, CollectiveSpec
from jaxreduce._src.core.constants import VECTOR_BYTES
from jaxreduce._src.core.options import ADDED_IN_FLOAT32
from jaxreduce._src.core.topology import DeviceGroup

Form = Literal["arrays", "packed", "norm", "rows", "bulk"]


@dataclasses.dataclass(frozen=True)
class Request:
    """What to compute, and where.

    Attributes:
      operands: the types of a rank's arrays.
      form: "arrays" are read where they lie, and "packed" ones are first joined and padded.
        "norm" is a sum of rows that the same kernel normalizes, and "rows" one on which it runs a
        program. A "bulk" kernel has only the protocols for large calls, as those beside a matmul
        and those with tables do.
      replaces_xla: whether the program has XLA's own collective here. That is in place if it is
        an all-reduce, promises no bits, and follows no option if it stays.
    """

    spec: CollectiveSpec
    groups: tuple[DeviceGroup, ...]
    operands: Sequence[Any]
    form: Form = "arrays"
    replaces_xla: bool = False

    @property
    def ranks(self) -> int:
        return max(map(len, self.groups))

    @property
    def nbytes(self) -> int:
        return packing.nbytes(self.operands)

    @property
    def whole_bytes(self) -> int:
        """The larger of a rank's operands and its results."""
        return self.nbytes * self.spec.growth(self.ranks)

    @property
    def is_fused(self) -> bool:
        return self.form in ("norm", "rows", "bulk")

    @property
    def has_rounding(self) -> bool:
        """Whether its bits depend on the order of the ranks."""
        return self.spec.is_sum and any(jnp.issubdtype(x.dtype, jnp.inexact) for x in self.operands)

    @property
    def adds_in_float32(self) -> bool:
        """All other reductions share one set of kernels, which work on 64-bit words."""
        return self.spec.is_sum and all(x.dtype in ADDED_IN_FLOAT32 for x in self.operands)

    @property
    def promises_bits(self) -> bool:
        return self.has_rounding and not self.replaces_xla

    @property
    def is_in_vectors(self) -> bool:
        """Whether each array, or each rank's part of it, is made of whole vectors."""
        step = VECTOR_BYTES * (self.ranks if self.spec.operand_has_ranks else 1)
        return self.form != "arrays" or all(size % step == 0 for size in self._sizes)

    @property
    def is_one_array(self) -> bool:
        return self.is_in_vectors and len(self._sizes) == 1

    def vectors_to_a_peer(self, algorithm: str) -> int:
        """In the longest trip of one kernel. A permute has a kernel for each array."""
        is_divided = self.spec.operand_has_ranks or (
            self.spec.is_reduction and algorithm != "one_shot"
        )
        step = VECTOR_BYTES * (self.ranks if is_divided else 1)
        vectors = [math.ceil(size / step) for size in self._sizes]
        return max(vectors) if self.spec is PERMUTE else sum(vectors)

    @property
    def _sizes(self) -> list[int]:
        if self.form == "packed":
            return [self.nbytes]
        return [packing.nbytes([x]) for x in self.operands]
