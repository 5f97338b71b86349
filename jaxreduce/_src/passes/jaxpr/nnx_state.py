"""Carries Flax NNX objects into a trace, and their updates back out.

As plain pytrees they would be copied: an optimizer's step would be lost, and tied weights untied.
Flax is optional, and a caller who has such objects has imported it.
"""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

Updates = dict[int, Any]  # by position in the objects' flat state


@dataclasses.dataclass(frozen=True)
class _Slot:
    """Stands for an object among the arguments."""

    index: int


def extract(args: Any, kwargs: Any) -> tuple[list[Any], tuple[Any, Any]]:
    """The objects among the arguments, and the pytrees that `call` takes."""
    objects: list[Any] = []
    if (nnx := _nnx()) is None:
        return objects, ((args, kwargs), None)

    def is_object(x: Any) -> bool:
        return isinstance(x, nnx.Pytree | nnx.Variable)

    def take(x: Any) -> Any:
        if not is_object(x):
            return x
        objects.append(x)
        return _Slot(len(objects) - 1)

    arguments = jax.tree.map(take, (args, kwargs), is_leaf=is_object)
    return objects, (arguments, nnx.split(objects) if objects else None)


def call(function: Callable[..., Any], arguments: Any, split: Any) -> tuple[Any, Updates]:
    """The function's result, and what it changed in the objects."""
    if split is None:
        args, kwargs = arguments
        return function(*args, **kwargs), {}
    nnx = _nnx()
    objects = nnx.merge(*split)
    args, kwargs = jax.tree.map(lambda x: objects[x.index] if type(x) is _Slot else x, arguments)
    structure, state = nnx.split(objects)
    before = [jax.tree.leaves(value) for _, value in nnx.to_flat_state(state)]
    result = function(*args, **kwargs)
    new_structure, state = nnx.split(objects)
    if new_structure != structure:
        raise ValueError(
            "jaxreduce.swap_psum: the function changed the attributes of an NNX argument. Only "
            "the values of its variables may change. Make that change before the call, or swap "
            "a function that takes the state from `nnx.split`."
        )
    return result, {
        i: value
        for i, (_, value) in enumerate(nnx.to_flat_state(state))
        if [*map(id, jax.tree.leaves(value))] != [*map(id, before[i])]
    }


def update(objects: list[Any], updates: Updates) -> None:
    if updates:
        nnx = _nnx()
        paths = nnx.to_flat_state(nnx.state(objects)).paths
        nnx.update(objects, nnx.from_flat_state({paths[i]: v for i, v in updates.items()}))


def _nnx() -> Any:
    return sys.modules.get("flax.nnx")
