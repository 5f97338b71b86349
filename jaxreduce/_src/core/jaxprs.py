"""Tools for editing jaxprs."""

import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import jax
from jax.extend.core import ClosedJaxpr, DropVar, Jaxpr, JaxprEqn, Var

from jaxreduce._src import compat

T = TypeVar("T")

JAXPRS = (Jaxpr, ClosedJaxpr)  # one class from jax 0.11


def once_per_jaxpr(function: Callable[..., T]) -> Callable[..., T]:
    """Remembers results while the jaxpr lives. JAX's caches know a jaxpr by its identity."""
    memory: weakref.WeakKeyDictionary[Any, dict[Hashable, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(function)
    def remembering(jaxpr: Any, *args: Hashable) -> Any:
        results = memory.setdefault(jaxpr, {})
        if args not in results:
            result = function(jaxpr, *args)
            results[args] = None if result is jaxpr else result  # or it would never be freed
        return jaxpr if results[args] is None else results[args]

    return remembering


def bind(eqn: JaxprEqn, *operands: Any) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def within(value: Any) -> Iterator[Any]:
    """The jaxprs in an equation's parameter."""
    if isinstance(value, JAXPRS):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from within(item)


def map_within(function: Callable[[Any], Any], value: Any) -> Any:
    """Applies `function` to those. It returns `value` itself if none of them changes."""
    if isinstance(value, JAXPRS):
        return function(value)
    if not isinstance(value, tuple):
        return value
    items = [map_within(function, item) for item in value]
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(value, "_make", tuple)(items)  # it may be a named tuple


def map_bodies(function: Callable[[Any], Any], eqn: JaxprEqn) -> JaxprEqn:
    """The same for all of an equation's parameters."""
    params = {key: map_within(function, value) for key, value in eqn.params.items()}
    is_same = all(params[key] is value for key, value in eqn.params.items())
    return eqn if is_same else eqn.replace(params=params)


def map_equations(function: Callable[[JaxprEqn], list[JaxprEqn]], jaxpr: Any) -> Any:
    """The same for a jaxpr's own equations, whose types and effects have to stay."""
    eqns = [new for eqn in jaxpr.eqns for new in function(eqn)]
    return jaxpr if eqns == jaxpr.eqns else with_equations(jaxpr, eqns)


def with_equations(jaxpr: Any, eqns: list[JaxprEqn]) -> Any:
    if isinstance(jaxpr, Jaxpr):
        return jaxpr.replace(eqns=eqns)
    return ClosedJaxpr(jaxpr.jaxpr.replace(eqns=eqns), jaxpr.consts)


def carries(loop: JaxprEqn, body: Any) -> slice:
    """Which inputs of a loop's body its first results become in the next iteration."""

    def count_stacked(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        """The values that a scan stacks have a dimension more."""
        pairs = zip(reversed(outer), reversed(inner), strict=False)
        return sum(getattr(x.aval, "ndim", 0) != getattr(y.aval, "ndim", 0) for x, y in pairs)

    end = len(body.invars) - count_stacked(loop.invars, body.invars)
    return slice(end - (len(body.outvars) - count_stacked(loop.outvars, body.outvars)), end)


def repeated(count: int | None, around: JaxprEqn) -> int | None:
    """A count within an equation's body, as one outside it. None if it depends on the data."""
    times = None if around.primitive.name in ("while", "cond") else around.params.get("length", 1)
    return count * times if isinstance(times, int) and count is not None else None


def mesh_of(eqn: JaxprEqn) -> jax.sharding.AbstractMesh:
    with compat.context_of(eqn):
        return jax.sharding.get_abstract_mesh()


def trace_at(eqn: JaxprEqn, function: Callable[..., Any], *static: Hashable) -> Any:
    """The jaxpr of `function(*static, *operands)`, had it been called instead of `eqn`."""
    mesh = mesh_of(eqn)
    bound = [(axis, mesh.shape[axis]) for axis in mesh.manual_axes]
    # An equation doesn't record check_vma, but that matters only if its types name an axis.
    checked = any(_names_an_axis(atom.aval) for atom in (*eqn.invars, *eqn.outvars))
    trace = jax.make_jaxpr(function, static_argnums=range(len(static)), axis_env=bound)
    with compat.context_of(eqn), compat.checking_vma(checked):
        return trace(*static, *(atom.aval for atom in eqn.invars))


def in_place_of(eqn: JaxprEqn, function: Callable[..., Any], *static: Hashable) -> list[JaxprEqn]:
    """The same, as equations that can replace `eqn`."""
    eqns = splice(trace_at(eqn, function, *static), eqn.invars, eqn.outvars)
    return [new.replace(source_info=eqn.source_info) for new in eqns]


def splice(jaxpr: Any, operands: Sequence[Any], results: Sequence[Any]) -> list[JaxprEqn]:
    """A copy of the equations of a jaxpr that `can_splice`, between the given variables."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    names = dict(zip(jaxpr.invars, operands, strict=True))
    for inner, outer in zip(jaxpr.outvars, results, strict=True):
        if not isinstance(outer, DropVar):  # another equation may read it
            names[inner] = outer

    def rename(atom: Any) -> Any:
        if isinstance(atom, Var) and atom not in names:
            names[atom] = type(atom)(atom.aval)
        return names[atom] if isinstance(atom, Var) else atom

    return [
        eqn.replace(invars=[*map(rename, eqn.invars)], outvars=[*map(rename, eqn.outvars)])
        for eqn in jaxpr.eqns
    ]


def can_splice(jaxpr: Any) -> bool:
    """Whether it is pure, has no constants, and computes each of its results."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    computed = {var for var in jaxpr.outvars if isinstance(var, Var)} - set(jaxpr.invars)
    pure = not compat.without_axis_effects(jaxpr.effects)
    return pure and not jaxpr.constvars and len(computed) == len(jaxpr.outvars)


def _names_an_axis(aval: Any) -> bool:
    return hasattr(aval, "mat") and aval.mat != jax.sharding.ManualAxisType()
