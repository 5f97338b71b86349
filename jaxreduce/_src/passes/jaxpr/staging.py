"""Turns a call of any Python function into a jaxpr, and runs an edited jaxpr in its place."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.passes.jaxpr import nnx_state

_differentiated_traces: weakref.WeakSet[Any] = weakref.WeakSet()


def is_differentiated() -> bool:
    """Whether the caller runs under `grad`, with nothing but `edited` functions in between."""
    return compat.is_differentiating() or compat.staging_trace() in _differentiated_traces


def edited(function: Callable[..., Any], edit: Callable[[Any], Any]) -> Callable[..., Any]:
    """`function`, with `edit` applied to its jaxpr. It is traced once for each signature.

    It isn't jitted as a whole, so that a `jit` that it calls keeps its shardings and still takes
    the buffers that are donated to it.
    """

    def pure(differentiated: bool, inputs: _Arrays) -> _Arrays:
        if differentiated:
            _differentiated_traces.add(compat.staging_trace())
        return _Arrays.of(nnx_state.call(function, *inputs.restore()))

    trace = jax.make_jaxpr(pure, static_argnums=0, return_shape=True)

    def call(*args: Any, **kwargs: Any) -> Any:
        objects, arguments = nnx_state.extract(args, kwargs)
        inputs = _Arrays.of(arguments)
        jaxpr, outputs = trace(is_differentiated(), inputs)
        program = edit(jaxpr.jaxpr)
        program = program if compat.staging_trace() else _jit_each_call(program)
        arrays = jax.core.eval_jaxpr(program, jaxpr.consts, *inputs.arrays)
        result, updates = dataclasses.replace(outputs, arrays=arrays).restore()
        nnx_state.update(objects, updates)
        return result

    return call


@jaxprs.once_per_jaxpr
def _jit_each_call(jaxpr: Any) -> Any:
    """Outside `jit`, JAX compiles each operation of a `shard_map` anew whenever it runs."""

    def jitted(eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn.primitive.name == "jit" or not any(jaxprs.within(tuple(eqn.params.values()))):
            return [eqn]
        return jaxprs.in_place_of(eqn, jax.jit(functools.partial(jaxprs.bind, eqn)))

    return jaxpr.replace(eqns=[new for eqn in jaxpr.eqns for new in jitted(eqn)])


@dataclasses.dataclass(frozen=True)
class _Static:
    """A leaf that isn't traced. Leaves with equal keys share a trace."""

    value: Any = dataclasses.field(compare=False)
    key: object

    @classmethod
    def of(cls, value: Any) -> "_Static":
        try:
            hash(value)
        except TypeError:
            return cls(value, object())  # it may change before the next call
        # Python holds 1, 1.0 and True to be equal, and 0.0 and -0.0 too.
        return cls(value, (type(value), repr(value) if isinstance(value, float) else value))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class _Arrays:
    """Any pytree, as one whose leaves are all arrays."""

    arrays: list[Any]
    tree: Any = dataclasses.field(metadata={"static": True})
    statics: tuple[_Static | None, ...] = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, value: Any) -> "_Arrays":
        leaves, tree = jax.tree.flatten(value)
        statics = tuple(None if _is_array(leaf) else _Static.of(leaf) for leaf in leaves)
        return cls([x for x, s in zip(leaves, statics, strict=True) if s is None], tree, statics)

    def restore(self) -> Any:
        arrays = iter(self.arrays)
        return self.tree.unflatten(next(arrays) if s is None else s.value for s in self.statics)


def _is_array(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return leaf.dtype.kind not in "OSU"
    return isinstance(leaf, jax.Array | jax.core.Tracer | jax.Ref)
