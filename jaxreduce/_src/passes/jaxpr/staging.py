"""Turns a call of any Python function into a jaxpr, and runs an edited jaxpr in its place."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.passes.jaxpr import layouts, nnx_state, plain_objects
from jaxreduce._src.passes.jaxpr.layouts import Layout

_differentiated_traces: weakref.WeakSet[Any] = weakref.WeakSet()


def is_differentiated() -> bool:
    """Whether the caller runs under `grad`, with nothing but `edited` functions in between."""
    return compat.is_differentiating() or compat.staging_trace() in _differentiated_traces


def edited(function: Callable[..., Any], edit: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function`, with `edit` applied to its jaxpr.

    It isn't jitted as a whole, so that a `jit` that it calls keeps its shardings and still takes
    the buffers that are donated to it.
    """
    traces = _Traces(function)

    def call(*args: Any, **kwargs: Any) -> Any:
        objects, arguments = nnx_state.extract(args, kwargs)
        inputs, arrays = layouts.split(arguments)
        jaxpr, (outputs, stored) = traces.get(inputs, arrays)
        program = edit(jaxpr.jaxpr)
        program = program if compat.staging_trace() else _jit_each_call(program)
        try:
            values = iter(jax.core.eval_jaxpr(program, jaxpr.consts, *arrays))
        except compat.nan_error() as error:
            if not stored:
                function(*args, **kwargs)  # as under jit, this raises at the operation at fault
            raise FloatingPointError(f"invalid value ({error.ty}) in {error.name}") from None

        result, updates = outputs.restore(values)
        if stored:
            by_tracer = dict(zip(map(id, stored), values, strict=True))
            holders = [function, *inputs.others, *outputs.others]
            plain_objects.map_tracers(lambda x: by_tracer.get(id(x), x), holders)
        nnx_state.update(objects, updates)
        return result

    return call


class _Outputs(NamedTuple):
    layout: Layout
    stored: list[Any]  # the tracers that plain objects were left with; the jaxpr's last results


@jax.tree_util.register_static
class _Index(int):
    """Stands for `_Outputs` in a pytree, whose structure JAX would keep alive."""


class _Traces:
    """A function's traces: one for each signature, or for each call if it has plain objects."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._reused = None if plain_objects.can_change(function) else _tracer(function)

    def get(self, inputs: Layout, arrays: list[Any]) -> tuple[Any, _Outputs]:
        if not (trace := self._reused) or any(map(plain_objects.can_change, inputs.others)):
            return _tracer(self._function, inputs)(None, arrays)
        jaxpr, outputs = trace(inputs, arrays)
        if outputs.stored or any(map(plain_objects.can_change, outputs.layout.others)):
            self._reused = None  # each call has to return an object of its own
        return jaxpr, outputs


def _tracer(
    function: Callable[..., Any], only: Layout | None = None
) -> Callable[[Layout | None, list[Any]], tuple[Any, _Outputs]]:
    """Traces for any inputs, with JAX's cache, or for `only` these, which then enter no cache."""
    found: list[_Outputs] = []

    def pure(differentiated: bool, inputs: Layout, _: object, arrays: list[Any]) -> Any:
        if differentiated:
            _differentiated_traces.add(compat.staging_trace())
        inputs = only or inputs
        outputs, results = layouts.split(nnx_state.call(function, *inputs.restore(arrays)))
        tracers = plain_objects.find_tracers([function, *inputs.others, *outputs.others])
        stored = [*filter(compat.is_being_staged, tracers)]
        found.append(_Outputs(outputs, stored))
        return results, stored, _Index(len(found) - 1)

    make_jaxpr = jax.make_jaxpr(pure, static_argnums=(0, 1, 2), return_shape=True)

    def trace(inputs: Layout | None, arrays: list[Any]) -> tuple[Any, _Outputs]:
        owner = inputs and getattr(function, "__self__", None)  # it may be hashed by its fields
        jaxpr, (*_, index) = make_jaxpr(is_differentiated(), inputs, owner, arrays)
        return jaxpr, found[index]

    return trace


@jaxprs.once_per_jaxpr
def _jit_each_call(jaxpr: Any) -> Any:
    """Outside `jit`, JAX compiles each operation of a `shard_map` anew whenever it runs."""

    def jitted(eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn.primitive.name == "jit" or not any(jaxprs.within(tuple(eqn.params.values()))):
            return [eqn]
        return jaxprs.in_place_of(eqn, jax.jit(functools.partial(jaxprs.bind, eqn)))

    return jaxpr.replace(eqns=[new for eqn in jaxpr.eqns for new in jitted(eqn)])
