"""Q8, Q6 and Q4 in JAX, with the bits of cpp/core/codecs/block_int.h.

A packed block is a row of bytes: the codes from the lowest bit up, then the bfloat16 scale.
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.numerics import rounding

_LARGEST_PEAK = float(jnp.finfo(jnp.bfloat16).max)
_SMALLEST_SCALE = 2.0**-122
_SHRINK = 1 / 16  # sums are kept this much smaller, which is exact and leaves room for the error


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockInt:
    bits: int  # of a code
    tolerance: float
    block = 32

    @property
    def wire_bytes(self) -> int:
        return self.block * self.bits // 8 + 2

    def encode(self, blocks: jax.Array) -> jax.Array:
        offset = 2 ** (self.bits - 1)
        finite = jnp.isfinite(blocks).all(-1, keepdims=True)
        values = jnp.where(finite, blocks.astype(jnp.float32), 0)
        low, high = values.min(-1, keepdims=True), values.max(-1, keepdims=True)
        peak = jnp.clip(jnp.maximum(-low, high), _SMALLEST_SCALE * offset, _LARGEST_PEAK)
        magnitude = _round_to_bfloat16(peak * (1 / offset))
        scale = jnp.where((-low >= high) & (low < 0), magnitude, -magnitude)
        steps = jnp.clip(values, -_LARGEST_PEAK, _LARGEST_PEAK) * rounding.reciprocal(scale)
        codes = jnp.minimum(jnp.round(steps), offset - 1) + offset
        scale_bits = jnp.where(finite, lax.bitcast_convert_type(scale, jnp.uint32) >> 16, 0x7FC0)
        # Four codes make a whole number of bytes.
        fours = _join(codes.astype(jnp.uint32), 4, self.bits)
        fields = [_split(fours, self.bits // 2, 8), _split(scale_bits, 2, 8)]
        return jnp.concatenate(fields, -1).astype(jnp.uint8)

    def decode(self, packed: jax.Array, dtype: np.dtype) -> jax.Array:
        codes, scale = self._unpack(packed)
        largest = float(jnp.finfo(dtype).max)
        return _without_negative_zeros(jnp.clip(codes * scale, -largest, largest))

    def sum_in_order(
        self, packed: jax.Array, dtype: np.dtype, divisor: int | jax.Array
    ) -> jax.Array:
        """A sum beyond the range of `dtype` is infinite, unless quantization can explain it."""
        codes, scale = self._unpack(packed)
        steps = scale * _SHRINK
        total = rounding.divide(
            _without_negative_zeros(rounding.sum_in_order(codes * steps)), divisor
        )
        slack = rounding.sum_in_order(abs(steps)) * (1 + 2 ** (self.bits - 8))
        limit = float(jnp.finfo(dtype).max) * _SHRINK
        overflows = abs(total) - limit > slack
        return jnp.where(overflows, total * jnp.inf, jnp.clip(total, -limit, limit)) * (1 / _SHRINK)

    def _unpack(self, packed: jax.Array) -> tuple[jax.Array, jax.Array]:
        data = packed.astype(jnp.uint32)
        codes = _split(_join(data[..., :-2], self.bits // 2, 8), 4, self.bits)
        scale = lax.bitcast_convert_type(_join(data[..., -2:], 2, 8) << 16, jnp.float32)
        return codes.astype(jnp.float32) - 2 ** (self.bits - 1), scale


def _join(fields: jax.Array, count: int, width: int) -> jax.Array:
    """Makes one integer of each `count` consecutive fields of `width` bits."""
    runs = fields.reshape(*fields.shape[:-1], -1, count)
    return (runs << _shifts(count, width, runs.ndim)).sum(-1, dtype=jnp.uint32)


def _split(integers: jax.Array, count: int, width: int) -> jax.Array:
    fields = integers[..., None] >> _shifts(count, width, integers.ndim + 1) & (2**width - 1)
    return fields.reshape(*integers.shape[:-1], -1)


def _shifts(count: int, width: int, ndim: int) -> np.ndarray:
    return np.array(range(0, count * width, width), np.uint32, ndmin=ndim)


def _round_to_bfloat16(x: jax.Array) -> jax.Array:
    return lax.reduce_precision(x, exponent_bits=8, mantissa_bits=7)


def _without_negative_zeros(x: jax.Array) -> jax.Array:
    return jnp.where(x == 0, 0, x)
