"""Replaces a scheduled program's collectives with calls of the kernels."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.extend.mlir import ir
from jax.interpreters import mlir

from jaxreduce._src.core.collectives import ALL_TO_ALL, PERMUTE, RAGGED_ALL_TO_ALL, REPLACEABLE
from jaxreduce._src.core.programs import OWN_SCOPE
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.lowering.custom_calls import CustomCall
from jaxreduce._src.passes.hlo.ir import groups, schema, shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding, levels, slices
from jaxreduce._src.passes.hlo.late.deciding import Collective, Decision, Operand
from jaxreduce._src.passes.hlo.late.finding import Site
from jaxreduce._src.passes.hlo.late.provenance import Provenance
from jaxreduce._src.passes.hlo.schedule import graphs, streams, work
from jaxreduce._src.passes.where import Role
from jaxreduce._src.planning.plans import Fallback, Launch, Native

PLAN = "jaxreduce_plan"  # a frontend attribute of a collective that stays, for `explain`
NEEDS_PROLOGUE = (
    "jaxreduce_prologue"  # one of a call from the early stage: the prologue's attributes
)


class Rewriter:
    """`needs_roles` says whether the decisions depend on what each sum adds up.

    An `obstacle` is a reason to replace none of the collectives.
    """

    def __init__(
        self,
        module: Module,
        partitions: int,
        obstacle: str | None,
        *,
        needs_roles: bool,
        fuses: bool,
        is_for_gpus: bool,
    ) -> None:
        self._module, self._partitions, self._obstacle = module, partitions, obstacle
        self._sites = finding.sites(module)
        self._provenance = Provenance(module) if needs_roles and self._sites else None
        self._edits: dict[Computation, dict[int, list[Message]]] = collections.defaultdict(dict)
        self._prologues: dict[bytes, None] = {}  # their attributes, in order
        self._slicers = functools.cache(slices.Slicer) if fuses else None
        self._channels, self._is_for_gpus = levels.new_channels(module), is_for_gpus
        self._readers = functools.cache(_readers_of_elements)
        self._dones = functools.cache(work.dones_by_start)

    def run(self, decide: Callable[[Sequence[Collective]], Sequence[Decision]]) -> None:
        decisions = decide([*map(self._describe, self._sites)])
        sliced = [*map(self._find_slices, self._sites, decisions)]  # before any edit
        for number, (site, launches) in enumerate(zip(self._sites, decisions, strict=True)):
            if isinstance(launches[0].selection, Fallback):
                self._leave(site, launches[0])
            elif site.instruction.opcode == "async-start":
                self._replace_within(site, launches, sliced[number], number)
            else:
                self._replace(site, launches, number)
        for computation, replacements in self._edits.items():
            computation.splice(replacements)
        self._add_prologues()

    def _find_slices(self, site: Site, launches: Decision) -> Sequence[slices.Part]:
        is_one_kernel = isinstance(launches[0].selection, Native) and not launches[0].steps
        if not (self._slicers and is_one_kernel and site.instruction.opcode == "async-start"):
            return ()
        return self._slicers(site.computation).find(site, launches)

    def _describe(self, site: Site) -> Collective:
        spec = site.spec
        if spec.is_reduction and finding.reducer_of(self._module, site.collective) != spec.reducer:
            return Collective(spec.function, [], [], "there is no kernel for its reduction")
        operands = []
        for i, operand in enumerate(site.operands[:1] if site.is_indivisible else site.operands):
            x = shapes.type_of(operand.shape)
            if site.spec is ALL_TO_ALL and len(site.operands) > 1:
                x = x.update(shape=(len(site.operands), *x.shape))
            provenance = self._provenance if spec.compresses else None
            operands.append(describe_operand(x, operand, self._metadata(site, i), provenance))
        obstacle = finding.why_not_understood(site, self._partitions) or self._obstacle
        return Collective(spec.function, self._groups(site), operands, obstacle)

    def _groups(self, site: Site) -> list[list[int]]:
        return finding.groups_of(site.collective, self._partitions)

    def _metadata(self, site: Site, position: int) -> Message:
        """A combined collective has that of its first part. The reader of each has its own."""
        reader = self._readers(site.computation).get((site.instruction.id, position))
        return (reader if reader and reader.metadata.op_name else site.collective).metadata

    def _leave(self, site: Site, launch: Launch) -> None:
        """If XLA makes a collective synchronous later, that has the async-done's attributes."""
        done = self._dones(site.computation).get(site.instruction.id)
        for instruction in filter(None, (site.collective, done)):
            instruction.frontend_attributes.map[PLAN] = launch.to_json()

    def _replace(self, site: Site, launches: Sequence[Launch], number: int) -> None:
        instructions = self._calls(site, site.computation, site.operands, launches, number)
        for instruction in instructions:
            instruction.control_predecessor_ids.extend(site.instruction.control_predecessor_ids)
        instructions[-1].id = site.instruction.id  # which its users know
        self._edits[site.computation][site.instruction.id] = instructions

    def _replace_within(
        self, site: Site, launches: Sequence[Launch], parts: Sequence[slices.Part], number: int
    ) -> None:
        """Keeps the start and the done, and so XLA's schedule."""
        if parts and self._slicers:
            self._edits[site.computation] |= self._slicers(site.computation).absorb(site, parts)
        body = streams.new_body(site.computation, site.instruction)
        if parts:
            body.complete(self._sliced_calls(site, body, launches[0], parts, number))
        else:
            parameters = [body.instructions[position] for position in site.positions]
            body.complete(self._calls(site, body, parameters, launches, number))

    def _sliced_calls(
        self,
        site: Site,
        body: Computation,
        launch: Launch,
        parts: Sequence[slices.Part],
        number: int,
    ) -> list[Message]:
        parameters = dict(zip(site.instruction.operand_ids, body.instructions, strict=True))
        sizes, calls = [*map(shapes.size, site.results)], []
        for i, (part, size) in enumerate(zip(parts, sizes, strict=True)):
            own = dataclasses.replace(
                launch, bytes_sent=(launch.bytes_sent or 0) * size // sum(sizes)
            )
            operand, result = map(shapes.type_of, (part.operands[0].shape, part.result))
            origin = self._module.proto.name, number, i
            described = custom_calls.describe_collective(
                site.spec, own, [operand], [result], origin, **part.attributes
            )
            given = [parameters[x.id] for x in part.operands]
            calls.append(self._custom_call(site, body, described, given, part.result))
            if not site.spec.is_gather:
                calls[-1].output_operand_aliasing.add(operand_index=2)
        shape = body.proto.program_shape.result
        whole = [body.make("tuple", shape, operand_ids=[x.id for x in calls])]
        return calls + whole * (shape.element_type == schema.TUPLE)

    def _calls(
        self,
        site: Site,
        home: Computation,
        operands: Sequence[Message],
        launches: Sequence[Launch],
        number: int,
    ) -> list[Message]:
        """Instructions for `home`, of which the last has the collective's result."""
        builder, origin = Builder(home, site.collective.metadata), (self._module.proto.name, number)
        make_call = functools.partial(self._custom_call, site, home)
        writer = levels.Writer(site, builder, make_call, self._channels, origin, self._is_for_gpus)
        elements: dict[int, Message] = {}  # by operand
        for launch in launches:
            given, results = operands, site.results
            if not site.is_indivisible:
                given, results = ([side[i] for i in launch.operands] for side in (given, results))
            shape = shapes.as_tuple(results) if results[1:] else results[0]
            shape = site.collective.shape if len(launches) == 1 else shape
            if isinstance(launch.selection, Fallback):
                writer.leave(given, shape).frontend_attributes.map[PLAN] = launch.to_json()
            elif launch.steps:
                writer.write(launch, given, shape)
            else:
                builder.made.append(self._call(site, home, launch, given, shape, origin))
            if len(launches) > 1:
                last = builder.made[-1]
                parts = builder.elements(last) if results[1:] else [last]
                elements.update(zip(launch.operands, parts, strict=True))
        if elements:
            builder.make("tuple", site.collective.shape, *map(elements.get, sorted(elements)))
        return builder.made

    def _call(
        self,
        site: Site,
        home: Computation,
        launch: Launch,
        operands: Sequence[Message],
        shape: Message,
        origin: Any,
    ) -> Message:
        is_permute = site.spec is PERMUTE
        described = custom_calls.describe_collective(
            *(site.spec, launch, [shapes.type_of(operand.shape) for operand in operands]),
            *([*map(shapes.type_of, shapes.parts(shape))], origin),
            sources=groups.sources(site.collective, self._groups(site)) if is_permute else (),
        )
        call = self._custom_call(site, home, described, operands, shape)
        if site.spec is RAGGED_ALL_TO_ALL:
            if site.instruction.opcode == "async-start":  # XLA's own is in place on a GPU
                call.output_operand_aliasing.add(operand_index=1)
        elif _is_in_place(site):
            _alias(call)
        return call

    def _custom_call(
        self,
        site: Site,
        home: Computation,
        call: CustomCall,
        operands: Sequence[Message],
        shape: Message,
    ) -> Message:
        if call.prologue is not None:
            self._prologues[encode(call.prologue)] = None
        ids, metadata = [x.id for x in operands], site.collective.metadata
        made = home.make(
            "custom-call", shape, operand_ids=ids, metadata=metadata, **fields_of(call)
        )
        made.frontend_attributes.map[finding.REPLACES] = site.collective.opcode
        return made

    def _add_prologues(self) -> None:
        """At the very start, where they do not divide one of XLA's CUDA graphs."""
        entry = self._module.entry
        for x in (x for c in self._module.reachable() for x in c.instructions):
            if finding.communicates(x) and NEEDS_PROLOGUE in x.frontend_attributes.map:
                self._prologues[x.frontend_attributes.map.pop(NEEDS_PROLOGUE).encode()] = None
        prologues = [graphs.new_prologue(entry, attributes) for attributes in self._prologues]
        entry.arrange([*prologues, *entry.instructions])


def describe_operand(
    sent: jax.ShapeDtypeStruct, value: Message, metadata: Message, provenance: Provenance | None
) -> Operand:
    scopes, _, primitive = metadata.op_name.rpartition("/")
    if OWN_SCOPE in scopes and any(primitive in spec.lax_primitives for spec in REPLACEABLE):
        return Operand(sent.shape, sent.dtype.name, Role.OWN.value, "")
    if not provenance:
        return Operand(sent.shape, sent.dtype.name, Role.OTHER.value, "")
    role, source = provenance.role(value, metadata), provenance.module.source(metadata)
    return Operand(sent.shape, sent.dtype.name, role.value, source)


def fields_of(call: CustomCall) -> dict[str, Any]:
    """Of its instruction."""
    return {
        "custom_call_target": call.target,
        "custom_call_api_version": schema.TYPED_FFI,
        "backend_config": encode(call.attributes),
    }


def _readers_of_elements(computation: Computation) -> dict[tuple[int, int], Message]:
    """By the id of a tuple's producer, or of its async-start, and the position in the tuple."""
    readers = {}
    for instruction in computation.instructions:
        if instruction.opcode == "get-tuple-element":
            (source,) = computation.operands(instruction)
            id = source.operand_ids[0] if source.opcode == "async-done" else source.id
            readers[id, instruction.tuple_index] = instruction
    return readers


def _is_in_place(site: Site) -> bool:
    """Whether XLA has made sure that nothing reads the operands afterwards."""
    return len(site.instruction.output_operand_aliasing) == len(site.positions)


def _alias(call: Message) -> None:
    is_tuple = call.shape.element_type == schema.TUPLE
    for i in range(len(call.operand_ids)):
        call.output_operand_aliasing.add(output_shape_index=[i] * is_tuple, operand_index=i)


def encode(attributes: Mapping[str, Any]) -> bytes:
    """XLA's FFI reads its attributes in MLIR's syntax."""
    with ir.Context():
        return str(mlir.ir_attribute(dict(attributes))).encode()
