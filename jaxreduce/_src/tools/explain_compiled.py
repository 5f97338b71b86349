"""The rows of `explain` for a compiled program. They are read from its optimized HLO."""

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxreduce._src import compiler_compat
from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import (
    ALL_REDUCE,
    COLLECTIVES,
    PERMUTE,
    RAGGED_ALL_TO_ALL,
    REPLACEABLE,
)
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.early import fusing
from jaxreduce._src.passes.hlo.early.small import calls
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.levels import STEP
from jaxreduce._src.passes.hlo.late.rewriting import PLAN
from jaxreduce._src.passes.hlo.ragged_dots.replacing import SCOPE, WITHOUT_KERNELS
from jaxreduce._src.tools.explain_rows import Row

# By target, where the function has another name.
_FUNCTIONS = {
    **{spec.name: spec.function for spec in reversed(REPLACEABLE)},
    "all_reduce_norm": "psum_rms_norm",
    "matmul_reduce_scatter": "matmul_psum_scatter",
}
_FUSED = {name: spec for spec, name in finding.WITH_A_MATMUL.items()}


def rows(executable: Any) -> Iterator[Row]:
    module = Module(compiler_compat.serialized_hlo(executable))
    ragged_dots = json.loads(module.proto.frontend_attributes.map.get(WITHOUT_KERNELS, "{}"))
    for computation, instruction, count in _walk(module.entry, 1):
        for scope in (
            re.findall(rf"{SCOPE}\d+", instruction.metadata.op_name) if ragged_dots else ()
        ):
            if scope in ragged_dots and (source := module.source(instruction.metadata)) != "?":
                yield from _without_kernel(source, ragged_dots.pop(scope))
        target = instruction.custom_call_target.removeprefix(PREFIX)
        if step := instruction.frontend_attributes.map.get(STEP):
            if facts := json.loads(step):
                source = module.source(instruction.metadata)
                yield Row(source, implementation="native + xla", count=count, **facts)
        elif target == "ragged_dot" or (finding.communicates(instruction) and target != "barrier"):
            yield _with_near_miss(of_a_call(computation, instruction, count), instruction)
        elif (opcode := instruction.opcode.removesuffix("-start")) in finding.OPCODES:
            yield _with_near_miss(_of_xla(computation, instruction, count, opcode), instruction)
    for rest in ragged_dots.values():  # XLA has not kept their names
        yield from _without_kernel("?", rest)


def had_calls_to_replace(executable: Any) -> bool:
    """Whether XLA still runs a collective, or the pass has replaced one or met a ragged matmul."""
    serialized = compiler_compat.serialized_hlo(executable)
    is_marked = any(mark.encode() in serialized for mark in (finding.REPLACES, WITHOUT_KERNELS))
    return is_marked or bool(finding.sites(Module(serialized)))


def _with_near_miss(row: Row, instruction: Message) -> Row:
    misses = fusing.near_misses(instruction)
    return dataclasses.replace(row, reason="; ".join(filter(None, [row.reason, *misses])) or None)


def _without_kernel(source: str, notes: Sequence[Any]) -> Iterator[Row]:
    return (Row(source, "ragged_dot", group=None, implementation="xla", **note) for note in notes)


def _walk(
    computation: Computation, count: int | None
) -> Iterator[tuple[Computation, Message, int | None]]:
    """Each instruction in the order of a run, and how often the run executes it."""
    for instruction in computation.instructions:
        yield computation, instruction, count
        if instruction.opcode not in ("async-done", "async-update"):
            for position, callee in enumerate(computation.module.callees(instruction)):
                times = _times(computation.module, instruction, position)
                yield from _walk(callee, None if None in (count, times) else count * times)


def _times(module: Module, caller: Message, position: int) -> Any:
    if caller.opcode != "while":
        return None if caller.opcode == "conditional" else 1
    known = module.trip_count(caller)
    # The condition comes second, and runs once more than the body.
    return None if known is None else known + position


def _of_xla(computation: Computation, collective: Message, count: int | None, opcode: str) -> Row:
    module = computation.module
    xs = [shapes.type_of(operand.shape) for operand in computation.operands(collective)]
    pairs = collective.source_target_pairs
    members = finding.groups_of(
        collective, 1 + max((max(p.source, p.target) for p in pairs), default=-1)
    )
    ranks = max(map(len, members), default=0)
    plan = json.loads(collective.frontend_attributes.map.get(PLAN, "{}"))
    reason = plan.get("reason")
    if spec := finding.spec_of(module, collective):
        xs = xs[:1] if spec is RAGGED_ALL_TO_ALL else xs
        operation, sent = spec.function, spec.bytes_sent(packing.nbytes(xs), ranks or 1)
        if spec is PERMUTE and all(pair.source == pair.target for pair in pairs):
            sent, reason = 0, "no device sends to another"
        if compiling.was_enabled(module):
            reason = reason or "jaxreduce's pass has not changed it"
    else:
        operation, sent = (
            finding.OTHERS[opcode],
            packing.nbytes(xs) * (1 - 1 / ranks if ranks else 1),
        )
        reason = "there is no kernel for it"
    return Row(
        module.source(collective.metadata),
        operation,
        packing.describe(xs),
        _describe_groups([len(group) for group in members]),
        "xla",
        bytes_sent=round(sent),
        reason=reason or "the program was not compiled under jaxreduce.enable",
        count=count,
        microseconds=plan.get("microseconds"),
        xla_microseconds=plan.get("xla_microseconds"),
    )


def of_a_call(computation: Computation, call: Message, count: int | None) -> Row:
    module, name = computation.module, call.custom_call_target.removeprefix(PREFIX)
    attributes = module.attributes(call)
    plan, sizes = json.loads(attributes["plan"]), attributes["group_sizes"]
    has_many = any(name == spec.name for spec in COLLECTIVES)
    shown = len(shapes.parts(call.shape)) if has_many else 2 if name == "ragged_dot" else 1
    types = [operand.shape for operand in computation.operands(call)[:shown]]
    if spec := _FUSED.get(name):
        plan["fused"] = ("matmul",)
        if finding.REPLACES in call.frontend_attributes.map:  # the row is that of the collective
            name, types = spec.name, types if spec.is_gather else [shapes.parts(call.shape)[1]]
    if call.custom_call_target == finding.FUSED_SUM:
        name, types = ALL_REDUCE.name, [calls.summed(attributes)]
        plan["fused"] = tuple(plan["fused"])
    if "slices" in attributes:
        casts = types[0].element_type != call.shape.element_type
        plan["fused"] = ("slice",) * (attributes["slices"] > 1) + ("cast",) * casts
    if "sources" in attributes:
        ranks = (rank for group in sizes for rank in range(group))
        if all(x in (-1, rank) for x, rank in zip(attributes["sources"], ranks, strict=True)):
            plan["bytes_sent"] = 0
    reduction = "mean" if attributes.get("mean") else attributes.get("extremum")
    function = _FUNCTIONS.get(name, name)
    return Row(
        module.source(call.metadata),
        function.replace("sum", reduction) if reduction else function,
        packing.describe([*map(shapes.type_of, types)]),
        _describe_groups(sizes),
        "native",
        count=count,
        **plan,
    )


def _describe_groups(sizes: Sequence[int]) -> str | None:
    """A compiled program has no axis names."""
    return f"{len(sizes)} x {' or '.join(map(str, sorted(set(sizes))))}" if sizes else None
