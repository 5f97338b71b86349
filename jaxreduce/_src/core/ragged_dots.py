"""The three products of rows that fall into groups. The gradients of each are among them.

X is `[m, k]`, Y is `[m, n]` and W is `[groups, k, n]`. ffi/gpu/ragged_dot.cc has the same names.

    forward            Y = X W
    transposed         the same, with W stored as `[groups, n, k]`
    weights_gradient   W = X' Y
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal

import jax
import numpy as np
from jax import lax

from jaxreduce._src.core.dot_config import DotConfig

Product = Literal["forward", "transposed", "weights_gradient"]

_CONTRACTED = {"forward": (1, 1), "transposed": (1, 2), "weights_gradient": (0, 0)}


@dataclasses.dataclass(frozen=True)
class RaggedDot:
    """One call on one device, as the planner sees it."""

    product: Product
    m: int
    k: int
    n: int
    groups: int
    dtypes: tuple[np.dtype, np.dtype]  # of the operands
    dot: DotConfig

    @classmethod
    def of(cls, operands: Sequence[Any], product: Product, dot: DotConfig) -> "RaggedDot":
        lhs, rhs, sizes = operands
        (m, k), n = lhs.shape, rhs.shape[2 if product == "forward" else 1]
        return cls(product, m, k, n, sizes.shape[0], (lhs.dtype, rhs.dtype), dot)

    @property
    def contracts_rows(self) -> bool:
        return self.product == "weights_gradient"

    @property
    def operands(self) -> list[jax.ShapeDtypeStruct]:
        weights = (self.n, self.k) if self.product == "transposed" else (self.k, self.n)
        rhs = (self.m, self.n) if self.contracts_rows else (self.groups, *weights)
        return [*map(jax.ShapeDtypeStruct, [(self.m, self.k), rhs], self.dtypes)]

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        rows = (self.groups, self.k) if self.contracts_rows else (self.m,)
        return jax.ShapeDtypeStruct((*rows, self.n), self.dot.dtype)

    def with_lax(self, operands: Sequence[jax.Array]) -> jax.Array:
        lhs, rhs, sizes = operands
        of_lhs, of_rhs = _CONTRACTED[self.product]
        dimensions = lax.RaggedDotDimensionNumbers(
            (([of_lhs], [of_rhs]), ([], [])), [0], [] if self.contracts_rows else [0]
        )
        whole = jax.P() if jax.sharding.get_abstract_mesh().explicit_axes else None
        return lax.ragged_dot_general(
            lhs, rhs, sizes, dimensions, self.dot.precision, self.dot.dtype, out_sharding=whole
        )

    def into(self, dtype: Any) -> "RaggedDot":
        return dataclasses.replace(self, dot=dataclasses.replace(self.dot, dtype=np.dtype(dtype)))

    def of_a_group(self, lhs: jax.Array, rhs: jax.Array) -> jax.Array:
        """The plain product of some rows of one group."""
        if self.contracts_rows:
            return self.dot(lhs.T, rhs)
        return self.dot(lhs, rhs.T if self.product == "transposed" else rhs)
