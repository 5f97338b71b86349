"""Python objects that are not pytrees, among a swapped function's arguments and results.

Such an object can change between calls, so a trace that has seen it is not reused. The function
may also store a tracer in it, which has to be replaced with the value that it stood for.
"""

import collections
import dataclasses
import enum
import functools
import numbers
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax

_CONSTANTS = (
    *(types.NoneType, numbers.Number, str, bytes, enum.Enum),
    *(type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)


def can_change(value: Any) -> bool:
    """Whether it can change and still be equal to its former self. JAX's own objects can't."""
    if (parts := _parts(value)) is not None:
        return any(map(can_change, parts))
    try:
        hash(value)
    except TypeError:
        return True
    if _is_constant(value):
        return False
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    by_identity = type(value).__hash__ is object.__hash__
    return by_identity or any(can_change(getattr(value, field.name, None)) for field in fields)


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
    """What an immutable container or a bound function holds."""
    if isinstance(value, tuple | frozenset):
        return [*value]
    if isinstance(value, types.MethodType):
        return [value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    return None


def _entries(holder: Any) -> tuple[list[tuple[Any, Any]], Callable[[Any, Any, Any], None]]:
    if isinstance(holder, dict):
        return [*holder.items()], type(holder).__setitem__
    if isinstance(holder, list | collections.deque):
        return [*enumerate(holder)], type(holder).__setitem__
    state: Any = object.__getstate__(holder)  # a pair if it has slots
    tables = state if isinstance(state, tuple) else [state]
    return [entry for table in tables if table for entry in table.items()], object.__setattr__
