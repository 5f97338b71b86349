"""Compiles a program as XLA would, and then takes its collectives out.

That happens after scheduling, so the other kernels and their order stay. Each rank goes on with
values of its own, because matmuls run faster on zeros or NaNs than on real data. A sum or an
exchange passes its operand on, a scatter takes a part of it, and a gather repeats it. The first
two then cost nothing, and the others only the writing of their result.
"""

import functools
from collections.abc import Callable
from typing import Any

from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.ir import schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.finding import Site
from jaxreduce._src.passes.hlo.schedule import work

_MARK = "jit_without_collectives"  # a module's name


def marked(function: Callable[..., Any], platform: str) -> Callable[..., Any]:
    """A function that loses its collectives if it is the one that is jitted."""
    _register(platform)

    def without_collectives(*args: Any) -> Any:
        return function(*args)

    return without_collectives


@functools.cache
def _register(platform: str) -> None:
    compiling.register("no_collectives", "POST_SCHEDULER", platform, _transform)


def _transform(serialized: bytes) -> bytes | None:
    """XLA calls it for every program, the autotuner's many candidates among them."""
    if _MARK.encode() not in serialized or (module := Module(serialized)).proto.name != _MARK:
        return None
    for site in finding.sites(module):
        _replace(site)
    return module.serialize()


def _replace(site: Site) -> None:
    computation, first = site.computation, site.instruction
    last: Message = work.dones_by_start(computation).get(first.id) or first
    pairs = zip(site.operands, site.results, strict=True)
    local = [_stand_in(site, operand, result) for operand, result in pairs]
    if last.shape.element_type == schema.TUPLE:
        local.append(computation.make("tuple", last.shape, operand_ids=[x.id for x in local]))
    local[-1].id = last.id  # which its users know
    computation.splice({last.id: [], first.id: local})


def _stand_in(site: Site, operand: Message, result: Message) -> Message:
    computation, module = site.computation, site.computation.module
    growth = shapes.size(result) // shapes.size(operand.shape)
    if growth == 1:
        is_spare = site.instruction.output_operand_aliasing or _is_spare(computation, operand)
        return computation.make("bitcast" if is_spare else "copy", result, operand_ids=[operand.id])

    body = module.new_computation([operand.shape], result, computation.proto.execution_thread)
    ids = [parameter.id for parameter in body.instructions]
    if growth:
        along = site.collective.dimensions
        root = body.make("concatenate", result, operand_ids=ids * growth, dimensions=along)
    else:
        slices = [{"limit": size, "stride": 1} for size in result.dimensions]
        root = body.make("slice", result, operand_ids=ids, slice_dimensions=slices)
    body.complete([root])
    body.store()
    body.is_edited = False  # a fusion's body must have no schedule
    del module.proto.schedule.sequences[body.proto.id]
    links = {"operand_ids": [operand.id], "called_computation_ids": [body.proto.id]}
    return computation.make("fusion", result, fusion_kind="kLoop", **links)


def _is_spare(computation: Computation, value: Message) -> bool:
    """Whether its buffer has only one reader, whose users may therefore overwrite it."""
    if sum(x.operand_ids[:].count(value.id) for x in computation.instructions) > 1:
        return False
    if value.opcode == "get-tuple-element":
        (source,) = computation.operands(value)
        return source.opcode in ("custom-call", "fusion")
    if value.opcode == "bitcast":
        return _is_spare(computation, *computation.operands(value))
    return value.opcode not in work.FREE
