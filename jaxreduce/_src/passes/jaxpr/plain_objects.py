"""Python objects that are not pytrees: a swapped function's arguments, results and variables.

The function may store a tracer in one, which has to be replaced with the value that it stood for.
"""

import collections
import contextlib
import dataclasses
import enum
import functools
import numbers
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxreduce._src import compat

_CONSTANTS = (
    *(types.NoneType, numbers.Number, str, bytes, enum.Enum),
    *(type, types.BuiltinFunctionType, types.ModuleType),
)


@dataclasses.dataclass(frozen=True)
class _Globals:
    """Those that a function names."""

    table: dict[str, Any]
    names: set[str]


def find_tracers(objects: Iterable[Any]) -> list[Any]:
    found: list[Any] = []

    def note(tracer: Any) -> Any:
        found.append(tracer)
        return tracer

    map_tracers(note, objects)
    return found


def map_tracers(function: Callable[[Any], Any], objects: Iterable[Any]) -> None:
    """Replaces, in place, every tracer that the objects hold, directly or not."""
    pending: list[Any] = [[*objects]]
    seen: dict[int, Any] = {}

    def visit(value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return function(value)
        if isinstance(value, tuple):
            items = [*map(visit, value)]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else getattr(value, "_make", tuple)(items)
        if not _is_constant(value) and id(value) not in seen:
            seen[id(value)] = value
            pending.append(_parts(value) or value)
        return value

    while pending:
        holder = pending.pop()
        entries, store = _entries(holder)
        for key, value in entries:
            if (new := visit(value)) is not value:
                store(holder, key, new)


def _is_constant(value: Any) -> bool:
    return isinstance(value, _CONSTANTS) or type(value).__module__.split(".")[0] in (
        "jax",
        "jaxlib",
    )


def _parts(value: Any) -> list[Any] | None:
    """What an immutable container or a function holds."""
    if isinstance(value, tuple | frozenset):
        return [*value]
    if isinstance(value, types.MethodType):
        return [value.__self__, value.__func__]
    if isinstance(value, types.FunctionType):
        if not compat.is_user_file(value.__code__.co_filename):
            return [getattr(value, "__wrapped__", None)]
        return [*(value.__closure__ or ()), _Globals(value.__globals__, _names(value.__code__))]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return None


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)


def _entries(holder: Any) -> tuple[list[tuple[Any, Any]], Callable[[Any, Any, Any], None]]:
    if isinstance(holder, _Globals):
        entries = [
            (name, holder.table[name]) for name in sorted(holder.names) if name in holder.table
        ]
        return entries, lambda holder, name, value: holder.table.update({name: value})
    if isinstance(holder, types.CellType):
        with contextlib.suppress(ValueError):  # its variable may have no value yet
            return [("cell_contents", holder.cell_contents)], setattr
    if isinstance(holder, dict):
        return [*holder.items()], type(holder).__setitem__
    if isinstance(holder, list | collections.deque):
        return [*enumerate(holder)], type(holder).__setitem__
    state: Any = object.__getstate__(holder)  # a pair if it has slots
    tables = state if isinstance(state, tuple) else [state]
    return [entry for table in tables if table for entry in table.items()], object.__setattr__
