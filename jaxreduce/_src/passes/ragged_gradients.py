"""Keeps the passes from running a wrong gradient of `lax.ragged_all_to_all`.

Before jax 0.12.1 that has three faults. The first is corrected, and the others raise.

- Its mask of the rows that were overwritten loses a slice that begins where an empty one does.
- It exchanges the offsets without regard to `axis_index_groups`.
- Under check_vma=True, its result has the type of `output` even if that does not vary. Autodiff
  then sums over the ranks what belongs to each.
"""

import functools
import os
import traceback
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.extend.mlir import ir

from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.collectives import ALL_TO_ALL, RAGGED_ALL_TO_ALL
from jaxreduce._src.passes.jaxpr import lax_collectives

_IN_LAX = os.path.join("jax", "_src", "lax", "parallel.py")

# A module can be lowered without `enable` and compiled with it, so the correction has to wait.
_corrections = weakref.WeakKeyDictionary[ir.Module, Callable[[], Any]]()


def corrected(module: ir.Module) -> ir.Module:
    """What `enable` compiles in the place of `module`."""
    correct = _corrections.get(module)
    return correct().module if correct else module


def _lower(program: Any, lower: Callable[[Any], Any]) -> Any:
    if not (calls := _calls(program)):
        return lower(program)
    is_differentiated = _is_transposing() or _has_backward_pass(program)
    fault = next(_faults(program, False, False), None) if is_differentiated else None
    edited = _with_right_masks(program)

    def correct() -> Any:
        if fault:
            raise ValueError(
                f"jaxreduce: jax {jax.__version__} gives a wrong gradient to {fault}, call "
                "jaxreduce.ragged_all_to_all, or upgrade to jax 0.12.1."
            )
        return lower(edited)

    if any(map(lax_collectives.is_swapped, calls)):
        return correct()
    lowered = lower(program)
    if fault or edited is not program:
        _corrections[lowered.module] = correct
    return lowered


@jaxprs.once_per_jaxpr
def _calls(jaxpr: Any) -> list[JaxprEqn]:
    """Its ragged exchanges and the faulty steps of their gradients, at any depth."""
    own = [x for x in jaxpr.eqns if _is_ragged(x) or _exchanges_offsets(x) or _marks_starts(x)]
    return own + [call for eqn in jaxpr.eqns for body in _bodies(eqn) for call in _calls(body)]


@jaxprs.once_per_jaxpr
def _has_backward_pass(jaxpr: Any) -> bool:
    """The names do not show one that is compiled on its own."""
    return any(
        compat.is_backward(eqn, False)
        or _exchanges_offsets(eqn)
        or any(map(_has_backward_pass, _bodies(eqn)))
        for eqn in jaxpr.eqns
    )


def _faults(jaxpr: Any, is_checked: bool, is_differentiated: bool) -> Iterator[str]:
    """Each names a call, and ends with advice."""
    offsets = {compat.source_line(eqn): eqn for eqn in jaxpr.eqns if _exchanges_offsets(eqn)}
    for eqn in jaxpr.eqns:
        here = is_differentiated or "jvp(" in str(eqn.source_info.name_stack)
        for body in filter(_calls, _bodies(eqn)):
            is_map = eqn.primitive.name == "shard_map"
            checked = eqn.params["check_vma"] if is_map else is_checked
            yield from _faults(body, checked, here or (is_map and _has_backward_pass(body)))
        if not (_is_ragged(eqn) and _is_from_lax(eqn)):
            continue
        call = f"the ragged_all_to_all at {compat.source_line(eqn)}"
        exchange = offsets.get(compat.source_line(eqn))
        is_transposed = bool(exchange) or _is_transposing()
        of_offsets = exchange and lax_collectives.groups(exchange)[1]
        if is_transposed and of_offsets != lax_collectives.groups(eqn)[1]:
            yield f"{call}, because it has axis_index_groups. Give each group an axis of the mesh"
        has_gradient = here or is_transposed
        if is_checked and has_gradient and (axes := _mistyped_axes(eqn, jaxpr, is_transposed)):
            yield (
                f"{call}, because its output or its operand does not vary along {axes}. Pass that "
                f"through jax.lax.pcast(..., {axes}, to='varying')"
            )


def _mistyped_axes(call: JaxprEqn, jaxpr: Any, is_transposed: bool) -> tuple[Any, ...]:
    """The result differs along these, but a float that depends on it has a type that denies it."""
    mesh = jaxprs.mesh_of(call)
    varying = set(lax_collectives.groups(call)[0]).union(*map(_varying, call.invars))
    axes = {axis for axis in mesh.manual_axes if axis in varying and mesh.shape[axis] > 1}
    suspects: set[Any] = {*call.outvars}
    for eqn in jaxpr.eqns:
        if any(isinstance(x, Var) and x in suspects for x in eqn.invars):
            suspects.update(y for y in eqn.outvars if axes - _varying(y))
    floats = [x for x in suspects if lax_collectives.is_inexact(x.aval)]
    if is_transposed and lax_collectives.is_inexact(call.invars[0].aval):
        floats.append(call.invars[0])  # it has the type of the forward call's result
    return tuple(a for a in mesh.manual_axes if any(a in axes - _varying(x) for x in floats))


@jaxprs.once_per_jaxpr
def _with_right_masks(jaxpr: Any) -> Any:
    def edit(eqn: JaxprEqn) -> list[JaxprEqn]:
        if _marks_starts(eqn):
            given = {name: eqn.params[name] for name in ("dimension_numbers", "mode")}
            return jaxprs.in_place_of(eqn, functools.partial(lax.scatter_add, **given))
        return [jaxprs.map_bodies(_with_right_masks, eqn)]

    return jaxprs.map_equations(edit, jaxpr) if _calls(jaxpr) else jaxpr


def _is_ragged(eqn: JaxprEqn) -> bool:
    return lax_collectives.spec_of(eqn) is RAGGED_ALL_TO_ALL


def _exchanges_offsets(eqn: JaxprEqn) -> bool:
    return lax_collectives.spec_of(eqn) is ALL_TO_ALL and _is_from_lax(eqn)


def _marks_starts(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "scatter" and _is_from_lax(eqn)


def _is_transposing() -> bool:
    """Outside `jit`, each step of JAX's rule is a program of its own, and only the stack tells."""
    stack = traceback.walk_stack(None)
    return any(frame.f_code.co_name == "_ragged_all_to_all_transpose" for frame, _ in stack)


def _is_from_lax(eqn: JaxprEqn) -> bool:
    """Whether `lax.ragged_all_to_all` made it. A gradient has the traceback of its forward call."""
    return any(
        frame.function_name == "ragged_all_to_all" and frame.file_name.endswith(_IN_LAX)
        for frame in getattr(eqn.source_info.traceback, "frames", ())
    )


def _varying(atom: Any) -> frozenset[Any]:
    return atom.aval.mat.varying if hasattr(atom.aval, "mat") else frozenset()


def _bodies(eqn: JaxprEqn) -> Iterator[Any]:
    return jaxprs.within(tuple(eqn.params.values()))


if jax.__version_info__ < (0, 12, 1):
    compiler_compat.around_lowering(_lower)
    compiler_compat.install_hooks()  # a lowering can precede `enable`, and these versions are final
