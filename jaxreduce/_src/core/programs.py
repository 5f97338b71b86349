"""What happens once for each program that holds one of our primitives.

The program is lowered for its own devices, and each of its collectives gets a number. The number
is part of the call's fingerprint, so two calls of one shape that change places in one process's
schedule are an error. It also keeps XLA from merging a rematerialized call with its original.
"""

import contextvars
import functools
import itertools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from jax.extend.core import jaxprs_in_params
from jax.extend.mlir import ir

from jaxreduce._src import compiler_compat

PREFIX = "jaxreduce_"  # of every primitive and every FFI target
PROLOGUE = f"{PREFIX}prologue"  # see Prologue in ffi/gpu/module.cc
# A name scope. The collectives of `lax` within it already follow the options of one of our calls.
OWN_SCOPE = "jaxreduce#call"

_numbers: contextvars.ContextVar[Iterator[int]] = contextvars.ContextVar("numbers")
_holds_ours: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()

modules: weakref.WeakSet[ir.Module] = weakref.WeakSet()  # of such programs


def call_numbers() -> Iterator[int]:
    """The unused numbers of the program that is being lowered."""
    return _numbers.get(itertools.count())


def holds_our_primitives(jaxpr: Any) -> bool:
    if jaxpr not in _holds_ours:
        _holds_ours[jaxpr] = any(
            eqn.primitive.name.startswith(PREFIX)
            or any(map(holds_our_primitives, jaxprs_in_params(eqn.params)))
            for eqn in jaxpr.eqns
        )
    return _holds_ours[jaxpr]


def _lower_and_number(jaxpr: Any, lower: Callable[[Any], Any]) -> Any:
    if not holds_our_primitives(jaxpr):
        return lower(jaxpr)
    token = _numbers.set(itertools.count())
    try:
        lowered = lower(jaxpr)
        with lowered.module.context:
            _Numbering(lowered.module).visit("main")
        modules.add(lowered.module)
        return lowered
    finally:
        _numbers.reset(token)


class _Numbering:
    """JAX lowers a repeated function once, so each of its later callers gets a copy."""

    def __init__(self, module: ir.Module) -> None:
        self._module, self._numbers = module, call_numbers()
        self._functions = ir.SymbolTable(module.operation)
        self._visited: set[str] = set()
        self._has_collectives = functools.cache(self._search)

    def visit(self, function: str) -> None:
        self._visited.add(function)
        for call in _calls(self._functions[function]):
            if _is_collective(call):
                _add_to_fingerprint(call, next(self._numbers))
            elif (callee := _callee(call)) and self._has_collectives(callee):
                if callee in self._visited:
                    callee = self._copy(callee)
                    call.attributes["callee"] = ir.FlatSymbolRefAttr.get(callee)
                self.visit(callee)

    def _search(self, function: str) -> bool:
        return any(
            self._has_collectives(callee) if (callee := _callee(call)) else _is_collective(call)
            for call in _calls(self._functions[function])
        )

    def _copy(self, function: str) -> str:
        copy = self._functions[function].operation.clone(ir.InsertionPoint(self._module.body))
        return ir.StringAttr(self._functions.insert(copy)).value


def operations_in(parent: Any) -> list[Any]:
    """Of an operation in MLIR, at any depth."""
    found = []

    def note(operation: ir.Operation) -> ir.WalkResult:
        found.append(operation)
        return ir.WalkResult.ADVANCE

    parent.operation.walk(note)
    return found


def _calls(function: Any) -> list[Any]:
    return [x for x in operations_in(function) if x.name in ("func.call", "stablehlo.custom_call")]


def _callee(call: Any) -> str | None:
    return call.attributes["callee"].value if call.name == "func.call" else None


def _is_collective(call: Any) -> bool:
    target = "" if _callee(call) else call.attributes["call_target_name"].value
    is_ours = target.startswith(PREFIX) and target != PROLOGUE
    return is_ours and len(call.attributes["mhlo.backend_config"]["group_sizes"]) > 0


def _add_to_fingerprint(call: Any, number: int) -> None:
    config = {field.name: field.attr for field in call.attributes["mhlo.backend_config"]}
    old = config["fingerprint"]
    config["fingerprint"] = ir.IntegerAttr.get(old.type, (old.value + number) % 2**32)
    call.attributes["mhlo.backend_config"] = ir.DictAttr.get(config)


compiler_compat.lower_for_each_device_list(holds_our_primitives)
compiler_compat.around_lowering(_lower_and_number)
