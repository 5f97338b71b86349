"""Divides any pytree into its arrays, which are traced, and the rest, which is not."""

import dataclasses
import types
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np


@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that isn't traced."""

    value: Any


@dataclasses.dataclass(frozen=True)
class Layout:
    tree: Any
    statics: tuple[_Static | None, ...]  # None for each array

    @property
    def others(self) -> list[Any]:
        return [static.value for static in self.statics if static]

    def restore(self, arrays: Iterable[Any]) -> Any:
        """Takes from `arrays` as many as it needs."""
        arrays = iter(arrays)
        return self.tree.unflatten(next(arrays) if s is None else s.value for s in self.statics)


def split(value: Any, also: type | types.UnionType = jax.Array) -> tuple[Layout, list[Any]]:
    """`also` gives further types of leaves that count as arrays."""
    leaves, tree = jax.tree.flatten(value)
    statics = tuple(None if isinstance(x, also) or _is_array(x) else _Static(x) for x in leaves)
    return Layout(tree, statics), [x for x, s in zip(leaves, statics, strict=True) if s is None]


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref)
