"""Finds XLA's collectives in a scheduled program, and tells which have a form that we know."""

import dataclasses
from collections.abc import Sequence

from jaxreduce._src.core.collectives import (
    ALL_GATHER,
    ALL_REDUCE,
    ALL_TO_ALL,
    COLLECTIVES,
    RAGGED_ALL_TO_ALL,
    REDUCE_SCATTER,
    REPLACEABLE,
    CollectiveSpec,
)
from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo.ir import groups, schema, shapes
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message

# By opcode. Where specs differ only in their reducers, it has the first.
SPECS = {spec.name.replace("_", "-"): spec for spec in reversed(REPLACEABLE)}
OTHERS = {"collective-broadcast": "pbroadcast"}  # without kernels, and their names in `jax.lax`
OPCODES = {*SPECS, *OTHERS}
REPLACES = "jaxreduce_replaces"  # a frontend attribute of the calls that the pass has made
_TARGETS = {PREFIX + spec.name for spec in COLLECTIVES}
WITH_A_MATMUL = {
    ALL_GATHER: "all_gather_matmul",
    REDUCE_SCATTER: "matmul_reduce_scatter",
    ALL_REDUCE: "matmul_all_reduce",
}
FUSED_SUM = f"{PREFIX}fused_all_reduce"  # a small sum with its neighbours
# These involve no other rank.
LOCAL_TARGETS = {
    f"{PREFIX}{name}"
    for name in (
        *("quantize_fp8", "quantize_weights", "moe_route", "ragged_dot"),
        *("async_input_matmul", "copy_when_raised", "skinny_matmul", "pack", "unpack"),
    )
}
CONTROL_FLOW = ("while", "conditional", "call")
_OF_BOOLEANS = {"or": "maximum", "and": "minimum"}


@dataclasses.dataclass(frozen=True)
class Site:
    """A collective in the schedule of one of the program's computations."""

    spec: CollectiveSpec
    computation: Computation
    instruction: Message  # the collective, or the fusion or async-start around it
    collective: Message
    positions: Sequence[int]  # of the collective's operands, among those of `instruction`
    is_enclosed: bool = False  # in a larger fusion, or on a stream or a thread of the user's choice

    @property
    def operands(self) -> list[Message]:
        given = self.computation.operands(self.instruction)
        return [given[position] for position in self.positions]

    @property
    def results(self) -> Sequence[Message]:
        """Their shapes."""
        return shapes.parts(self.collective.shape)

    @property
    def is_indivisible(self) -> bool:
        """Whether its operands are the parts of one exchange, and not a collective each."""
        return self.spec in (ALL_TO_ALL, RAGGED_ALL_TO_ALL)


def sites(module: Module) -> list[Site]:
    """All of them, in an order that all processes share."""
    own = (_site_at(c, x) for c in own_computations(module) for x in c.instructions)
    found = {site.collective.id: site for site in own if site}
    for computation in module.reachable():
        for x in computation.instructions:
            if x.id not in found and (spec := spec_of(module, x)):
                found[x.id] = Site(spec, computation, x, x, range(len(x.operand_ids)), True)
    return list(found.values())


def own_computations(
    module: Module, within: Sequence[Computation] | None = None
) -> list[Computation]:
    """The entry or else those `within`, and the loops, branches and functions that they run."""
    found = [module.entry] if within is None else list(dict.fromkeys(within))
    known = set(found)
    for computation in found:
        for instruction in computation.instructions:
            for callee in module.callees(instruction) if instruction.opcode in CONTROL_FLOW else ():
                if callee not in known:
                    known.add(callee)
                    found.append(callee)
    return found


def is_api_call(instruction: Message) -> bool:
    """Whether `jr.psum` or one of its kin has lowered to it."""
    is_collective = instruction.custom_call_target in _TARGETS
    return is_collective and REPLACES not in instruction.frontend_attributes.map


def has_a_matmul(instruction: Message) -> bool:
    """Whether it is a call of ours that runs a collective beside one."""
    return instruction.custom_call_target.removeprefix(PREFIX) in WITH_A_MATMUL.values()


def communicates(instruction: Message) -> bool:
    """Whether it is a call of ours that involves other ranks."""
    target = instruction.custom_call_target
    return target.startswith(PREFIX) and target != PROLOGUE and target not in LOCAL_TARGETS


def _site_at(computation: Computation, instruction: Message) -> Site | None:
    inner, positions = instruction, list(range(len(instruction.operand_ids)))
    while inner.opcode in ("async-start", "fusion"):
        (wrapper,) = computation.module.callees(inner)
        if len(wrapper.proto.instructions) != len(inner.operand_ids) + 1:
            return None
        inner = wrapper.root
        positions = [positions[operand.parameter_number] for operand in wrapper.operands(inner)]
    spec = spec_of(computation.module, inner) if inner.opcode in SPECS else None
    return Site(spec, computation, instruction, inner, positions) if spec else None


def spec_of(module: Module, collective: Message) -> CollectiveSpec | None:
    """A reduction whose reducer has no spec gets that of the sum."""
    if not (spec := SPECS.get(collective.opcode.removesuffix("-start"))) or not spec.is_reduction:
        return spec
    key = spec.name, reducer_of(module, collective)
    return next((other for other in REPLACEABLE if (other.name, other.reducer) == key), spec)


def groups_of(collective: Message, partitions: int) -> list[list[int]]:
    if collective.opcode.startswith("collective-permute"):
        return groups.of_permute(collective, partitions)
    return groups.members(collective)


def why_not_understood(site: Site, partitions: int) -> str | None:
    """Why the kernels might compute something else than XLA would."""
    collective, operands = site.collective, [operand.shape for operand in site.operands]
    if site.is_enclosed:
        return "XLA runs it within another operation, or on another stream"
    if reason := why_not_global(collective, site.spec, partitions):
        return reason
    if site.spec is RAGGED_ALL_TO_ALL:
        return _why_not_rows(operands, site.results[0])
    if site.spec is ALL_TO_ALL and len({tuple(shapes.memory_order(x)) for x in operands}) > 1:
        return "its parts have different layouts"
    if len(operands) != len(site.results):
        return "it does not have one result for each operand"
    for operand, result in zip(operands, site.results, strict=True):
        if reason := shapes.why_not_plain(operand) or shapes.why_not_plain(result):
            return reason
        if not _layouts_agree(site, operand, result):
            return "the ranks' parts do not lie one after the other in memory"
    return None


def why_not_global(collective: Message, spec: CollectiveSpec, partitions: int) -> str | None:
    members = groups_of(collective, partitions)
    covered = sorted(member for group in members for member in group) == list(range(partitions))
    # An exchange with a channel counts partitions, and a program here has one replica.
    is_global = collective.channel_id if spec.is_exchange else collective.use_global_device_ids
    return (
        None if is_global and covered else "its groups are not given as a partition of the devices"
    )


def _why_not_rows(operands: Sequence[Message], result: Message) -> str | None:
    values, tables = [*operands[:2], result], operands[2:]
    if reason := next(filter(None, map(shapes.why_not_plain, [*values, *tables])), None):
        return reason
    if any(
        x.element_type not in (schema.S32, schema.S64) or len(x.dimensions) != 1 for x in tables
    ):
        return "its offsets and sizes are not vectors of int32 or int64"
    orders = [shapes.memory_order(x) for x in values]
    within_rows = {tuple(d for d in order if d) for order in orders}
    if len(within_rows) > 1 or any(0 in order[1:] for order in orders):
        return "its rows do not lie one after the other in memory"
    return None


def reducer_of(module: Module, collective: Message) -> str | None:
    """The opcode that combines two values, if that is all that its computation does."""
    (reducer,) = module.callees(collective)
    operands = reducer.operands(reducer.root)
    parameters = {x.parameter_number for x in operands if x.opcode == "parameter"}
    synonyms = _OF_BOOLEANS if reducer.root.shape.element_type == schema.PRED else {}
    return synonyms.get(reducer.root.opcode, reducer.root.opcode) if parameters == {0, 1} else None


def _layouts_agree(site: Site, operand: Message, result: Message) -> bool:
    """The divided dimension may be any, if it is the outermost in memory."""
    orders = shapes.memory_order(operand), shapes.memory_order(result)
    divided = list(site.collective.dimensions)
    inner = [order[1:] if divided and order[:1] == divided else order for order in orders]
    return inner[0] == inner[1] and not set(divided) & set(inner[0])
