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
from jaxreduce._src.passes.jaxpr.structures import Structure

_differentiated_traces: weakref.WeakSet[Any] = weakref.WeakSet()


def is_differentiated() -> bool:
    """Whether the caller runs under `grad`, with nothing but `edited` functions in between."""
    return compat.is_differentiating() or compat.staging_trace() in _differentiated_traces


def edited(function: Callable[..., Any], edit: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function`, with `edit` applied to its jaxpr.

    It isn't jitted as a whole, so that a `jit` that it calls keeps its shardings and still takes
    the buffers that are donated to it. It is traced at each call, because it may read any of
    Python's state. Only what has changed is compiled again.
    """
    jitted = functools.lru_cache(_jitted)

    def call(*args: Any, **kwargs: Any) -> Any:
        objects, arguments = nnx_state.extract(args, kwargs)
        inputs, arrays = layouts.split(arguments)
        jaxpr, (outputs, stored) = _trace(function, inputs, arrays)
        program = edit(jaxpr.jaxpr)
        program = program if compat.staging_trace() else _jit_each_call(program, jitted)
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


def _trace(function: Callable[..., Any], inputs: Layout, arrays: list[Any]) -> tuple[Any, _Outputs]:
    differentiated = is_differentiated()
    found: list[_Outputs] = []

    def pure(arrays: list[Any]) -> Any:  # it is new at each call, so JAX's cache doesn't know it
        if differentiated:
            _differentiated_traces.add(compat.staging_trace())
        outputs, results = layouts.split(nnx_state.call(function, *inputs.restore(arrays)))
        tracers = plain_objects.find_tracers([function, *inputs.others, *outputs.others])
        stored = [*filter(compat.is_being_staged, tracers)]
        found.append(_Outputs(outputs, stored))
        return results, stored

    return jax.make_jaxpr(pure)(arrays), found.pop()


def _jit_each_call(jaxpr: Any, jitted: Callable[[Structure], Callable[..., Any]]) -> Any:
    """Outside `jit`, JAX compiles each operation of a `shard_map` anew whenever it runs."""

    def jit(eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn.primitive.name == "jit" or not any(jaxprs.within(tuple(eqn.params.values()))):
            return [eqn]
        return jaxprs.in_place_of(eqn, jitted(Structure.of(eqn, with_rules=with_rules)))

    with_rules = compat.is_differentiating()
    return jaxprs.map_equations(jit, jaxpr)


def _jitted(structure: Structure) -> Callable[..., Any]:
    return jax.jit(functools.partial(jaxprs.bind, structure.eqn))
