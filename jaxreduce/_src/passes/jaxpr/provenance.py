"""Follows each value of a jaxpr back to what computed it, to tell what a sum adds up."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.passes.jaxpr.lax_collectives import is_inexact
from jaxreduce._src.passes.origins import Origin, of_result, role_of
from jaxreduce._src.passes.where import Role

_MATMULS = {
    *("dot_general", "ragged_dot_general", "conv_general_dilated", "scaled_matmul_wrapper"),
    *("jaxreduce_all_gather_matmul", "jaxreduce_async_input_matmul", "jaxreduce_ragged_dot"),
}
_REDUCTIONS = {
    *("reduce", "reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "cumsum", "cumlogsumexp"),
    *("reduce_window", "reduce_window_sum", "reduce_window_max", "reduce_window_min"),
    *("scatter-add", "scatter-max", "scatter-min"),
}
_STACKING = {"concatenate", "stack", "pad", "dynamic_update_slice", "scatter"}
_IDENTITIES = {"name", "stop_gradient", "optimization_barrier"}


@dataclasses.dataclass(frozen=True)
class Scope:
    """What is known on entering a jaxpr."""

    inputs: tuple[Origin, ...] = ()  # those that it leaves out are unknown
    backward: bool = False


@dataclasses.dataclass(frozen=True)
class Origins:
    """Those of one jaxpr's variables."""

    of_variables: Mapping[Any, Origin]
    backward: bool

    def of(self, atoms: Sequence[Any]) -> tuple[Origin, ...]:
        return tuple(
            Origin.CONSTANT if isinstance(x, Literal) else self.of_variables.get(x, Origin.UNKNOWN)
            for x in atoms
        )

    def role(self, eqn: JaxprEqn) -> Role:
        """Of an equation that sums its operand over ranks."""
        (origin,) = self.of(eqn.outvars)
        return role_of(origin, backward=compat.is_backward(eqn, self.backward))

    def enter(self, eqn: JaxprEqn, inner: Any) -> Scope:
        """For a jaxpr among an equation's parameters."""
        inner, inputs = getattr(inner, "jaxpr", inner), self.of(eqn.invars)
        if len(inner.invars) > len(inputs) or eqn.primitive.name == "custom_linear_solve":
            inputs = ()
        scope = Scope(
            inputs[len(inputs) - len(inner.invars) :], compat.is_backward(eqn, self.backward)
        )
        is_loop = eqn.primitive.name in ("scan", "while") and len(inner.outvars) == len(eqn.outvars)
        return _with_carries(eqn, inner, scope) if is_loop else scope

    def enter_rule(self, eqn: JaxprEqn) -> Scope:
        """For a custom derivative's forward rule, whose first arguments are the function's."""
        inputs = self.of(eqn.invars[eqn.params.get("num_consts", 0) :])
        return Scope(inputs, compat.is_backward(eqn, self.backward))


UNTRACED = Origins({}, backward=False)


@jaxprs.once_per_jaxpr
def trace(jaxpr: Any, scope: Scope) -> Origins:
    known = dict(zip(jaxpr.invars, scope.inputs, strict=False))
    origins = Origins(known, scope.backward)
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _of_results(eqn, origins), strict=True))
    return origins


def _of_outputs(jaxpr: Any, scope: Scope) -> tuple[Origin, ...]:
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return trace(jaxpr, scope).of(jaxpr.outvars)


def _with_carries(loop: JaxprEqn, body: Any, scope: Scope) -> Scope:
    """Adds what later iterations pass in."""
    carries = jaxprs.carries(loop, body)
    while True:
        inputs = [*scope.inputs]
        inputs[carries] = map(max, inputs[carries], _of_outputs(body, scope))
        if tuple(inputs) == scope.inputs:
            return scope
        scope = dataclasses.replace(scope, inputs=tuple(inputs))


def _of_results(eqn: JaxprEqn, origins: Origins) -> Sequence[Origin]:
    count, name = len(eqn.outvars), eqn.primitive.name
    is_call = eqn.primitive.multiple_results and name not in _REDUCTIONS
    params = {key: value for key, value in eqn.params.items() if is_call and key != "cond_jaxpr"}
    bodies = [body for body in jaxprs.within(tuple(params.values())) if len(body.outvars) == count]
    if bodies:
        outputs = [_of_outputs(body, origins.enter(eqn, body)) for body in bodies]
        return [max(alternatives) for alternatives in zip(*outputs, strict=True)]
    if len(eqn.invars) == count and name not in _MATMULS:
        pairs = zip(eqn.invars, eqn.outvars, strict=True)
        return [_of_result(eqn, [operand], result, origins) for operand, result in pairs]
    return [_of_result(eqn, eqn.invars, result, origins) for result in eqn.outvars]


def _of_result(eqn: JaxprEqn, operands: Sequence[Any], result: Any, origins: Origins) -> Origin:
    name = eqn.primitive.name
    data = [x for x in operands if is_inexact(x.aval)] or operands  # and not indices or masks
    whole = [x for x in data if name in _STACKING or not _is_smaller(x, result)]
    return of_result(
        origins.of(data),
        origins.of(whole),
        makes=Origin.REDUCTION if _reduces(eqn) else Origin.MATMUL if name in _MATMULS else None,
        is_linear=compat.is_linear(eqn.primitive) or name in _IDENTITIES,
        backward=compat.is_backward(eqn, origins.backward),
    )


def _reduces(eqn: JaxprEqn) -> bool:
    if eqn.primitive.name == "dot_general":  # an inner product, as in a sum of squares
        _, (batch, _) = eqn.params["dimension_numbers"]
        return getattr(eqn.outvars[0].aval, "ndim", None) == len(batch)
    drops_ones = eqn.primitive.name == "reduce_sum" and all(
        getattr(eqn.invars[0].aval, "shape", ())[axis] == 1 for axis in eqn.params["axes"]
    )
    return eqn.primitive.name in _REDUCTIONS and not drops_ones


def _is_smaller(x: Any, y: Any) -> bool:
    sizes: list[Any] = [getattr(atom.aval, "size", None) for atom in (x, y)]
    return all(isinstance(size, int) for size in sizes) and sizes[0] < sizes[1]
