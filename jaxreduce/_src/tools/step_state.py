"""Finds the state that a step can change, and puts it back after each run.

The step gets the caller's own objects, because `jit` may know them by identity, and because it may
close over them. Only the arrays in them are exchanged for copies.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxreduce._src.tools.contents import Contents


class State:
    """All that is in a step's arguments, and the arrays of JAX that its function can reach."""

    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self._args = tuple(args)
        self._roots = {"args": self._args, "fn": fn}
        given, whole = Contents({"args": self._args}), Contents(self._roots)
        self.has_executable = whole.has_executable
        self._holders = [*given.holders, *whole.holders_of_arrays(skip=len(given.holders))]
        self._refs = {path: x for path, x in whole.arrays.items() if isinstance(x, jax.Ref)}
        self.arrays = {
            path: x[...] if isinstance(x, jax.Ref) else x
            for path, x in whole.arrays.items()
            if path in given.arrays or not isinstance(x, np.ndarray)  # which may be a data set
            if not (isinstance(x, jax.Array) and x.is_deleted())
        }

    @contextlib.contextmanager
    def lent(self, arrays: dict[str, Any]) -> Iterator[tuple[Any, ...]]:
        """Yields the arguments. Within the block, `arrays` stand in for those of the same paths."""
        stand_ins = {id(self.arrays[path]): x for path, x in arrays.items()}
        try:
            for holder, entries in self._holders:
                holder.set({key: _exchanged(x, stand_ins) for key, x in entries.items()})
            for path in self._refs.keys() & arrays.keys():
                self._refs[path][...] = arrays[path]
            yield _exchanged(self._args, stand_ins)
        finally:
            for holder, entries in self._holders:
                holder.set(entries)
            for path, ref in self._refs.items():
                ref[...] = self.arrays[path]

    def pending(self) -> list[Any]:
        """Once these are ready, so is all that a step has stored. It is quicker than `read`."""
        values = (
            x
            for holder, entries in self._holders
            for key, x in holder.read().items()
            if x is not entries.get(key)
        )
        return [*Contents({"": [*values]}).arrays.values(), *(x[...] for x in self._refs.values())]

    def read(self, args: tuple[Any, ...]) -> dict[str, Any]:
        """The arrays that now have the paths of `arrays`, and any new ones in the arguments."""
        found = Contents(self._roots | {"args": args}).arrays
        return {p: x for p, x in found.items() if p in self.arrays or p.startswith("args[")}


def _exchanged(value: Any, stand_ins: dict[int, Any]) -> Any:
    if not isinstance(value, tuple):
        return stand_ins.get(id(value), value)
    items = [_exchanged(x, stand_ins) for x in value]
    is_same = all(new is old for new, old in zip(items, value, strict=True))
    return value if is_same else tuple.__new__(type(value), items)
