"""Finds the arrays that Python objects and functions hold, and the places that hold them."""

import collections
import contextlib
import dataclasses
import functools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxreduce._src import compat

_OPAQUE_PACKAGES = (sys.stdlib_module_names - {"types", "argparse"}) | {"jax", "jaxlib", "numpy"}

Entries = dict[Any, Any]


@dataclasses.dataclass(frozen=True)
class Holder:
    """A mutable container, the attributes of an object, or a variable."""

    read: Callable[[], Entries]
    write: Callable[[Entries], object]
    name: Callable[[str, Any], str]  # an entry's path, from that of the holder and its key

    def set(self, entries: Entries) -> None:
        now = self.read()
        if [*now] != [*entries] or any(now[key] is not entries[key] for key in now):
            self.write(entries)


class Contents:
    """What can be reached from some values, each under its shortest path from the first of them."""

    def __init__(self, roots: dict[str, Any]) -> None:
        self.arrays: dict[str, Any] = {}  # and refs
        self.holders: list[tuple[Holder, Entries]] = []
        self.has_executable = False
        self._values: dict[int, Any] = {}  # keeps the ids apart
        self._owners = collections.defaultdict[int, list[int]](list)
        for path, root in roots.items():
            queue = collections.deque([(path, root, 0)])
            while queue:
                queue.extend(self._visit(*queue.popleft()))

    def holders_of_arrays(self, *, skip: int) -> list[tuple[Holder, Entries]]:
        """Those that lead to an array, among all but the first `skip`."""
        found, unvisited = set[int](), [*map(id, self.arrays.values())]
        while unvisited:
            if (value := unvisited.pop()) not in found:
                found.add(value)
                unvisited += self._owners[value]
        return [x for x in self.holders[skip:] if not found.isdisjoint(map(id, x[1].values()))]

    def _visit(self, path: str, value: Any, owner: int) -> Iterator[tuple[str, Any, int]]:
        if value is None or isinstance(value, int | float | str | bytes | jax.core.Tracer):
            return
        self._owners[id(value)].append(owner)
        if id(value) in self._values:
            return
        self._values[id(value)] = value
        if isinstance(value, jax.Array | jax.Ref | np.ndarray):
            while path in self.arrays:  # two functions can have variables of one name
                path += "'"
            self.arrays[path] = value
            return
        self.has_executable |= isinstance(value, jax.stages.Compiled)
        yield from ((path + step, part, id(value)) for step, part in _fixed_parts(value))
        for holder in _holders(value):
            self.holders.append((holder, entries := holder.read()))
            yield from ((holder.name(path, key), x, id(value)) for key, x in entries.items())


def _fixed_parts(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, tuple):
        steps = [f".{name}" for name in getattr(value, "_fields", ())]
        return [(steps[i] if steps else f"[{i}]", x) for i, x in enumerate(value)]
    if isinstance(value, types.MethodType):
        return [(".__self__", value.__self__), ("", value.__func__)]
    if isinstance(value, type | types.ModuleType) or not callable(value):
        return []
    if _is_opaque(value) or isinstance(value, types.FunctionType):
        return [("", getattr(value, "__wrapped__", None))]
    return [("", type(value).__call__)]


def _holders(value: Any) -> Iterator[Holder]:
    if isinstance(value, dict):
        yield Holder(lambda: dict(value), functools.partial(_refill, value), "{}[{!r}]".format)
    elif isinstance(value, list | collections.deque):
        yield Holder(
            lambda: dict(enumerate(value)), functools.partial(_refill, value), "{}[{}]".format
        )
    elif isinstance(value, functools.partial):
        yield _of_partial(value)
    elif isinstance(value, types.FunctionType):
        yield from _variables(value)
    elif not (isinstance(value, type | types.ModuleType) or _is_opaque(value)):
        if hasattr(value, "__dict__"):
            attributes = vars(value)
            yield Holder(attributes.copy, functools.partial(_refill, attributes), _attribute)
        yield _of_slots(value)


def _is_opaque(value: Any) -> bool:
    return type(value).__module__.split(".")[0] in _OPAQUE_PACKAGES


def _refill(container: Any, entries: Entries) -> None:
    container.clear()
    if isinstance(container, dict):
        container.update(entries)
    else:
        container.extend(entries.values())


def _attribute(path: str, name: str) -> str:
    is_plumbing = name in ("_raw_value", "_mapping")  # of NNX's variables and states
    return path if is_plumbing else f"{path}.{name}"


def _of_slots(value: Any) -> Holder:
    slots = {
        name: slot
        for cls in type(value).__mro__
        if "__slots__" in vars(cls)
        for name, slot in vars(cls).items()
        if isinstance(slot, types.MemberDescriptorType)
    }

    def read() -> Entries:
        entries = {}
        for name, slot in slots.items():
            with contextlib.suppress(AttributeError):
                entries[name] = slot.__get__(value)
        return entries

    def write(entries: Entries) -> None:
        for name in read():
            slots[name].__delete__(value)
        for name, x in entries.items():
            slots[name].__set__(value, x)

    return Holder(read, write, _attribute)


def _of_partial(value: Any) -> Holder:
    return Holder(
        lambda: {"func": value.func, "args": value.args, "keywords": value.keywords},
        lambda entries: value.__setstate__((*entries.values(), vars(value))),
        _attribute,
    )


def _variables(function: types.FunctionType) -> Iterator[Holder]:
    """Those that it closes over, its defaults, and the globals that it names."""
    code, namespace = function.__code__, function.__globals__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not assigned yet
            yield _of_attribute(name, cell, "cell_contents")
    if compat.is_user_file(code.co_filename):
        yield _of_attribute("defaults", function, "__defaults__")
        for name in sorted(_names(code) & namespace.keys()):
            yield _variable(
                name,
                functools.partial(namespace.get, name),
                functools.partial(namespace.__setitem__, name),
            )


def _of_attribute(name: str, owner: Any, attribute: str) -> Holder:
    getattr(owner, attribute)
    return _variable(
        name, lambda: getattr(owner, attribute), lambda x: setattr(owner, attribute, x)
    )


def _variable(name: str, get: Callable[[], Any], put: Callable[[Any], None]) -> Holder:
    return Holder(lambda: {name: get()}, lambda entries: put(entries[name]), lambda *_: name)


def _names(code: types.CodeType) -> set[str]:
    inner = (_names(x) for x in code.co_consts if isinstance(x, types.CodeType))
    return set(code.co_names).union(*inner)
