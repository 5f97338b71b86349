"""Makes the custom call that takes the place of a collective and its neighbours."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.building import Builder
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding, rewriting
from jaxreduce._src.planning.plans import Launch


@dataclasses.dataclass(frozen=True)
class Caller:
    builder: Builder
    launch: Launch
    sms: int  # of a rank
    replaced: str  # the collective's opcode
    number: int  # among the program's fused calls

    def call(
        self,
        name: str,
        operands: Sequence[Message],
        results: Sequence[Message],
        attributes: Mapping[str, Any],
        scratch: Sequence[Message] = (),
        **marks: str,
    ) -> list[Message]:
        """`results` and `scratch` are shapes. The handler reads the attributes, XLA the marks."""
        builder = self.builder
        layouts = [shapes.row_major(x.shape.element_type, x.shape.dimensions) for x in operands]
        given, made = ([*map(shapes.type_of, xs)] for xs in (layouts, [*results, *scratch]))
        origin = builder.computation.module.proto.name, "fused", self.number
        described = custom_calls.describe_launch(
            name, self.launch, given, made, origin, **attributes
        )
        call = builder.make(
            "custom-call",
            shapes.as_tuple([*results, *scratch]),
            *operands,
            constrain_layout=True,
            operand_shapes_with_layout=layouts,
            **rewriting.fields_of(described),
        )
        marks[finding.REPLACES] = self.replaced
        marks[rewriting.NEEDS_PROLOGUE] = rewriting.encode(described.prologue or {}).decode()
        call.frontend_attributes.map.update(marks)
        parts = [*itertools.islice(builder.elements(call), len(results))]
        # Without a barrier, XLA may have the call write into a slice that overlaps an operand.
        return [builder.make("opt-barrier", x.shape, x) for x in parts]
