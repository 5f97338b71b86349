"""The rows of `explain` for a compiled program. They are read from its optimized HLO."""

from collections.abc import Iterator, Sequence
from typing import Any

from jaxreduce._src import compiler_compat
from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    PERMUTE,
    RAGGED_ALL_TO_ALL,
    REDUCE_SCATTER,
    REPLACEABLE,
    CollectiveSpec,
)
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.lowering import requests
from jaxreduce._src.lowering.custom_calls import COMBINED
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.rewriting import REASON
from jaxreduce._src.planning import plans
from jaxreduce._src.planning.selection import ON_HOST, Native
from jaxreduce._src.runtime import backends
from jaxreduce._src.tools.explain_rows import Row, describe_types

# By target: the function's name, and the collective that it performs.
_NATIVE = {
    **{
        PREFIX + kind + spec.name: (spec.function, spec)
        for spec in reversed(REPLACEABLE)
        for kind in ("", COMBINED)
    },
    **{PREFIX + name: (name, RAGGED_ALL_TO_ALL) for name in ("moe_dispatch", "moe_combine")},
    PREFIX + "all_reduce_norm": ("psum_rms_norm", ALL_REDUCE),
    PREFIX + "all_gather_matmul": ("all_gather_matmul", ALL_GATHER),
    PREFIX + "matmul_reduce_scatter": ("matmul_psum_scatter", REDUCE_SCATTER),
}


def rows(executable: Any) -> Iterator[Row]:
    module = Module(compiler_compat.serialized_hlo(executable))
    for computation, instruction, count in _walk(module.entry, 1):
        if instruction.custom_call_target in _NATIVE:
            yield _native(computation, instruction, count, executable)
        elif (opcode := instruction.opcode.removesuffix("-start")) in finding.OPCODES:
            yield _of_xla(computation, instruction, count, opcode)


def had_xlas_collectives(executable: Any) -> bool:
    """Whether XLA still runs one, or the pass has replaced one."""
    serialized = compiler_compat.serialized_hlo(executable)
    return (PREFIX + COMBINED).encode() in serialized or bool(finding.sites(Module(serialized)))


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
    reason = collective.frontend_attributes.map.get(REASON)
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
        describe_types(xs),
        _describe_groups([len(group) for group in members]),
        "xla",
        bytes_sent=round(sent),
        reason=reason or "the program was not compiled under jaxreduce.enable",
        count=count,
    )


def _native(computation: Computation, call: Message, count: int | None, executable: Any) -> Row:
    module, (operation, spec) = computation.module, _NATIVE[call.custom_call_target]
    attributes = module.attributes(call)
    xs = [shapes.type_of(operand.shape) for operand in computation.operands(call)]
    tables = xs[1:]
    if COMBINED not in call.custom_call_target or spec is RAGGED_ALL_TO_ALL:
        xs = xs[:1]
    sizes, sent = attributes["group_sizes"], xs
    if operation == "matmul_psum_scatter":  # it sends the product, and returns a rank's part
        sent = [shapes.type_of(shapes.parts(call.shape)[0])] * sizes[0]
    algorithm = attributes.get("algorithm", "auto")
    codec = None if attributes.get("compression", "none") == "none" else attributes["compression"]
    if algorithm == "auto":
        algorithm = (
            "two_shot"
            if codec
            else _default_algorithm(spec, attributes, packing.nbytes(xs), executable)
        )
    size = plans.bytes_sent(spec, sent, max(sizes), algorithm, codec)
    if operation.startswith("moe_"):
        size = (
            plans.rows_routed(operation, tables[0].shape)
            * plans.encoded_bytes(xs, codec)
            / xs[0].shape[0]
        )
    if spec is PERMUTE:
        ranks = (rank for group in sizes for rank in range(group))
        size *= any(x not in (-1, r) for x, r in zip(attributes["sources"], ranks, strict=True))
    if extremum := attributes.get("extremum"):
        operation = f"p{extremum}"
    transport_reason = ON_HOST if attributes.get("transport") == "host" else None
    return Row(
        module.source(call.metadata),
        "pmean" if attributes.get("mean") else operation,
        describe_types(xs),
        _describe_groups(sizes),
        "native",
        algorithm,
        codec,
        round(size),
        call.frontend_attributes.map.get(REASON) or transport_reason,
        count,
    )


def _default_algorithm(
    spec: CollectiveSpec, attributes: dict[str, Any], size: int, executable: Any
) -> str:
    if not (client := getattr(executable, "client", None)):  # compiled for absent devices
        return "auto"
    group = tuple(attributes["devices"][: attributes["group_sizes"][0]])
    selected = Native(backends.platform_of(client), (group,), attributes.get("transport"))
    devices = [device for device in client.devices() if device.id in attributes["devices"]]
    if spec is RAGGED_ALL_TO_ALL:
        return requests.bulk_algorithm(devices, selected)
    return requests.algorithm(devices, spec, selected, size)


def _describe_groups(sizes: Sequence[int]) -> str | None:
    """A compiled program has no axis names."""
    return f"{len(sizes)} x {' or '.join(map(str, sorted(set(sizes))))}" if sizes else None
