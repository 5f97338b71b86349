"""Writes the instructions for a collective whose groups span hosts.

They take its place on its stream, so together they overlap with whatever it did.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import ALL_REDUCE, ALL_TO_ALL
from jaxreduce._src.lowering import hierarchical
from jaxreduce._src.lowering.custom_calls import CustomCall
from jaxreduce._src.passes.hlo.ir import groups, schema, shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.module import Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late.finding import Site
from jaxreduce._src.planning.plans import BetweenHosts, Launch, Repack

# A frontend attribute of each step. The first step's has the row for `explain`.
STEP = "jaxreduce_step"

MakeCall = Callable[[CustomCall, Sequence[Message], Message], Message]


def is_a_step(instruction: Message) -> bool:
    return STEP in instruction.frontend_attributes.map


def new_channels(module: Module) -> Iterator[int]:
    used = (x.channel_id for computation in module.reachable() for x in computation.instructions)
    yield from itertools.count(max(used) + 1)


@dataclasses.dataclass(frozen=True)
class Writer:
    """For one site. `make_call` gives the instruction for a native call."""

    site: Site
    builder: Builder
    make_call: MakeCall
    channels: Iterator[int]
    origin: Any
    is_for_gpus: bool

    def write(self, launch: Launch, operands: Sequence[Message], result: Message) -> None:
        """The last instruction has that result."""
        first, values = len(self.builder.made), [*operands]
        types = [shapes.type_of(x.shape) for x in operands]
        for step in launch.steps:
            shape = shapes.of_type(step.result) if step.result else result
            if isinstance(step, BetweenHosts):
                values = [self._between_hosts(step, launch, values[0], shape)]
                continue
            if isinstance(step, Repack):
                values.append(self.builder.constant(np.array(step.order, np.int32)))
            given, made = (
                [*map(shapes.type_of, side)]
                for side in ([x.shape for x in values], shapes.parts(shape))
            )
            call = hierarchical.describe(step, launch, given, made, types[0].dtype, self.origin)
            values = [self.make_call(call, values, shape)]
            self.builder.made += values
        steps = [x for x in self.builder.made[first:] if x.opcode != "constant"]
        for x in steps:
            x.frontend_attributes.map[STEP] = "{}"
        members = groups.members(self.site.collective)
        steps[0].frontend_attributes.map[STEP] = json.dumps(
            json.loads(launch.to_json())
            | {"operation": self.site.spec.function, "shape": packing.describe(types)}
            | {"group": f"{len(members)} x {len(members[0])}"}
        )

    def leave(self, operands: Sequence[Message], result: Message) -> Message:
        """XLA's own collective, for some of its operands."""
        rest = schema.Instruction()
        rest.CopyFrom(self.site.collective)
        rest.operand_ids[:], rest.channel_id = [x.id for x in operands], next(self.channels)
        rest.shape.CopyFrom(result)
        self.builder.made.append(self.builder.computation.adopt(rest))
        return rest

    def _between_hosts(
        self, step: BetweenHosts, launch: Launch, x: Message, shape: Message
    ) -> Message:
        hierarchy, spec, whole = launch.native.hierarchy, step.spec, self.site.collective
        assert hierarchy
        columns = [{"members": g} for g in hierarchy.between_hosts(groups.members(whole))]
        fields: dict[str, Any] = {
            "channel_id": next(self.channels),
            "group_list": {"groups": columns},
        }
        if spec is ALL_TO_ALL and not self.is_for_gpus:
            return self._exchange_rows(x, fields)
        return self.builder.make(
            *(spec.name.replace("_", "-"), shape, x),
            dimensions=[] if spec is ALL_REDUCE else [0],
            called_computation_ids=[self.builder.adder(shape.element_type)] if spec.is_sum else [],
            use_global_device_ids=spec is not ALL_TO_ALL,
            **fields,
        )

    def _exchange_rows(self, x: Message, fields: dict[str, Any]) -> Message:
        """On CPUs, XLA's all-to-all takes an array for each rank."""
        builder = self.builder
        rows = [*map(builder.as_kernel, builder.unstack(x, [1] * x.shape.dimensions[0]))]
        shape = shapes.as_tuple([row.shape for row in rows])
        exchange = builder.make("all-to-all", shape, *rows, **fields)
        return builder.as_kernel(builder.stack([*builder.elements(exchange)]))
