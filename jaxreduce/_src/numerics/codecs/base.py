"""What a codec provides to the XLA fallback, to `explain` and to `doctor`."""

from typing import Protocol

import jax
import numpy as np


class Codec(Protocol):
    """Encodes blocks of values as rows of bytes. A row of zero bytes must add nothing to a sum."""

    @property
    def block(self) -> int:
        """The number of values in a block."""

    @property
    def wire_bytes(self) -> int:
        """The size of an encoded block."""

    @property
    def tolerance(self) -> float:
        """The relative L2 error of an all-reduce above which `doctor` reports a failure."""

    def encode(self, blocks: jax.Array) -> jax.Array:
        """From floats `[..., block]` to bytes `[..., wire_bytes]`."""

    def decode(self, packed: jax.Array, dtype: np.dtype) -> jax.Array:
        """The values in float32, within the range of `dtype` unless they are NaN."""

    def sum_in_order(
        self, packed: jax.Array, dtype: np.dtype, divisor: int | jax.Array
    ) -> jax.Array:
        """The float32 sum of `packed[0]`, `packed[1]` and so on, divided by `divisor`."""
