"""Tells whether two traces have given the same equation. JAX compares jaxprs only by identity."""

import dataclasses
import types
from collections.abc import Hashable
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Var

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs

# Each trace makes these parameters anew, and only differentiation reads them.
_RULES = {*compat.RULE_THUNKS.values(), *compat.RULE_FUNCTIONS.values(), "out_trees"}


@dataclasses.dataclass(frozen=True)
class Structure:
    """Equal for equations that are the same function of their operands."""

    eqn: JaxprEqn = dataclasses.field(compare=False)  # it keeps alive what `key` knows by its id
    key: Hashable

    @classmethod
    def of(cls, eqn: JaxprEqn, *, with_rules: bool) -> "Structure":
        return cls(eqn, _of_operation(eqn, with_rules))


def _of_operation(eqn: JaxprEqn, with_rules: bool) -> Hashable:
    params = tuple(
        (name, _of_value(value, with_rules))
        for name, value in eqn.params.items()
        if with_rules or name not in _RULES
    )
    return eqn.primitive, params, eqn.ctx


def _of_value(value: Any, with_rules: bool) -> Hashable:
    if isinstance(value, jaxprs.JAXPRS):
        return _of_jaxpr(value, with_rules)
    if isinstance(value, tuple | list):
        return tuple(_of_value(item, with_rules) for item in value)
    if isinstance(value, float | complex | np.generic | np.ndarray):  # 0.0 == -0.0, but nan != nan
        array = np.asarray(value)
        return array.dtype, array.shape, array.tobytes()
    if isinstance(value, types.FunctionType):
        return _of_function(value)
    kind: Any = type(value)
    try:
        hash(value)
    except TypeError:
        return kind, id(value)
    return kind, value


def _of_function(function: types.FunctionType, outer: tuple[Any, ...] = ()) -> Hashable:
    """A trace makes some anew: a lambda, a checkpoint's policy, and JAX's wrapper of a callback.

    A user's closure may be changed or written to later, so it is known only by its identity.
    """
    if not (function.__closure__ or function.__defaults__ or function.__kwdefaults__):
        return function.__code__, id(function.__globals__)
    if function in outer or not function.__globals__.get("__name__", "").startswith("jax."):
        return function

    def of_content(x: Any) -> Hashable:
        if isinstance(x, types.FunctionType):
            return _of_function(x, (*outer, function))
        if isinstance(x, dict | set | list | tuple):
            return tuple(map(of_content, x.items() if isinstance(x, dict) else x))
        return _of_value(x, with_rules=True)

    cells = [x.cell_contents for x in function.__closure__ or () if x != types.CellType()]
    return function.__code__, of_content([cells, function.__defaults__, function.__kwdefaults__])


@jaxprs.once_per_jaxpr
def _of_jaxpr(jaxpr: Any, with_rules: bool) -> Hashable:
    numbers: dict[Var, int] = {}

    def of_atom(atom: Any) -> Hashable:
        if isinstance(atom, Var):
            return atom.aval, numbers.setdefault(atom, len(numbers))
        return atom.aval, _of_value(atom.val, with_rules)

    def of_equation(eqn: JaxprEqn) -> Hashable:
        return _of_operation(eqn, with_rules), *map(of_atom, (*eqn.invars, *eqn.outvars))

    return (
        _of_value(getattr(jaxpr, "consts", ()), with_rules),
        tuple(map(of_atom, jaxpr.invars)),
        tuple(map(of_equation, jaxpr.eqns)),
        tuple(map(of_atom, jaxpr.outvars)),
    )
