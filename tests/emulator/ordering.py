"""Gives a program's native calls the one order that a GPU's stream would.

On CPUs, XLA runs independent calls at once, and in another order on each device. A prologue takes
any operands, so each one is made to depend on the results of the call before it. The calls that
`jr.enable` adds to a scheduled program take no prologue, and are chained in HLO.
"""

from copy import deepcopy
from itertools import pairwise

from jax.extend.mlir import ir

from jaxreduce._src.passes.hlo.late.finding import LOCAL_TARGETS


def one_call_at_a_time(module):
    if "jaxreduce_prologue" not in module.operation.get_asm(large_elements_limit=0):
        return module
    with module.context:
        copy = ir.Module.parse(module.operation.get_asm(enable_debug_info=True))
        functions = ir.SymbolTable(copy.operation)
        _inline(functions["main"], functions)
        _chain(functions["main"].operation, [])
    return copy


def chain_scheduled_calls(module):
    with_calls = set()
    for computation in module.reachable():
        chain = [
            x
            for x in computation.instructions
            if x.custom_call_target.startswith("jaxreduce_")
            or with_calls.intersection(x.called_computation_ids)
        ]
        if chain:
            with_calls.add(computation.proto.id)
        computation.splice({y.id: [_after(x, y, computation)] for x, y in pairwise(chain)})


def _after(earlier, instruction, home):
    """XLA ignores control edges there, but runs a function only once all that it reads is ready."""
    operands = [*home.operands(instruction), earlier]
    body = home.module.new_computation([x.shape for x in operands], instruction.shape, "main")
    *parameters, awaited = body.instructions
    inner = deepcopy(instruction)
    inner.operand_ids[:] = [x.id for x in parameters]
    inner.ClearField("control_predecessor_ids")
    body.complete([*_read(awaited, body), body.adopt(inner)])
    ids = {"operand_ids": [x.id for x in operands], "called_computation_ids": [body.proto.id]}
    call = home.make("call", instruction.shape, **ids)
    call.id = instruction.id
    return call


def _read(value, body):
    if not value.shape.tuple_shapes:
        yield body.make("copy", value.shape, operand_ids=[value.id])
    for i, shape in enumerate(value.shape.tuple_shapes):
        yield (part := body.make("get-tuple-element", shape, operand_ids=[value.id], tuple_index=i))
        yield from _read(part, body)


def _blocks(op):
    return [block for region in op.regions for block in region]


def _inline(parent, functions):
    """MLIR's own inliner leaves the body of a shard_map alone."""
    for op in [view.operation for block in _blocks(parent) for view in block]:
        if op.name != "func.call":
            _inline(op, functions)
            continue
        callee = functions[op.attributes["callee"].value].operation.clone(ir.InsertionPoint(op))
        _inline(callee, functions)
        (body,) = _blocks(callee)
        *steps, end = body
        for parameter, argument in zip(body.arguments, op.operands, strict=True):
            parameter.replace_all_uses_with(argument)
        for step in steps:
            step.move_before(op)
        for result, value in zip(op.results, end.operands, strict=True):
            result.replace_all_uses_with(value)
        callee.erase()
        op.erase()


def _chain(parent, earlier):
    """Puts the calls in `parent` after the values `earlier`. Returns whether there are any."""
    found = False
    for block in _blocks(parent):
        # The body of a shard_map can't refer to what is outside.
        latest = [] if parent.name == "sdy.manual_computation" else earlier
        for op in [view.operation for view in block]:
            if _target(op) == "jaxreduce_prologue":
                _add_operands(op, latest)
            elif _takes_a_prologue(op) or _chain(op, latest):
                latest, found = list(op.results), True
    return found


def _takes_a_prologue(op):
    return _target(op).startswith("jaxreduce_") and _target(op) not in LOCAL_TARGETS


def _target(op):
    return op.attributes["call_target_name"].value if op.name == "stablehlo.custom_call" else ""


def _add_operands(prologue, values):
    names = ["api_version", "backend_config", "call_target_name", "mhlo.backend_config"]
    replacement = ir.Operation.create(
        prologue.name,
        results=[prologue.result.type],
        operands=[*prologue.operands, *values],
        attributes={
            name: prologue.attributes[name] for name in names if name in prologue.attributes
        },
        loc=prologue.location,
        ip=ir.InsertionPoint(prologue),
    )
    prologue.result.replace_all_uses_with(replacement.result)
    prologue.erase()
