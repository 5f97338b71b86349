"""Describes arrays without making them."""

import dataclasses
from typing import Any

import jax.numpy as jnp
from jax.sharding import PartitionSpec as P


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Its values are uniform between `low` and `high`. By default their deviation is 0.02."""

    shape: tuple[int, ...]
    spec: P
    low: float = -0.035
    high: float = 0.035
    dtype: Any = jnp.bfloat16

    def stacked(self, count: int) -> "Tensor":
        return dataclasses.replace(self, shape=(count, *self.shape), spec=P(None, *self.spec))


def scales(width: int) -> Tensor:
    """Those of a norm."""
    return Tensor((width,), P(), 0.9, 1.1)


def activations(shape: tuple[int, ...], spec: P) -> Tensor:
    return Tensor(shape, spec, -1.7, 1.7)


def integers(shape: tuple[int, ...], spec: P, low: int, high: int) -> Tensor:
    return Tensor(shape, spec, low, high, jnp.int32)
