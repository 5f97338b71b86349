"""Finds XLA's collectives in a scheduled program, and tells which have a form that we know."""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxreduce._src.core.collectives import COLLECTIVES, CollectiveSpec
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.passes.hlo import groups, shapes
from jaxreduce._src.passes.hlo.module import Computation, Module
from jaxreduce._src.passes.hlo.schema import Message

SPECS = {spec.name.replace("_", "-"): spec for spec in COLLECTIVES}  # by opcode
# The opcodes of the collectives without kernels, and their names in `jax.lax`.
OTHERS = {
    "all-to-all": "all_to_all",
    "ragged-all-to-all": "ragged_all_to_all",
    "collective-permute": "ppermute",
    "collective-broadcast": "pbroadcast",
}
OPCODES = {*SPECS, *OTHERS}
# The targets that `jr.psum` and its kin lower to, and those that involve no other rank.
API_TARGETS = {PREFIX + spec.name for spec in COLLECTIVES}
LOCAL_TARGETS = {
    f"{PREFIX}{name}" for name in ("quantize_fp8", "async_input_matmul", "copy_when_raised")
}
CONTROL_FLOW = ("while", "conditional", "call")


@dataclasses.dataclass(frozen=True)
class Site:
    """A collective in the schedule of one of the program's computations."""

    spec: CollectiveSpec
    computation: Computation
    instruction: Message  # the collective, or the fusion or async-start around it
    collective: Message
    positions: Sequence[int]  # of the collective's operands, among those of `instruction`

    @property
    def operands(self) -> list[Message]:
        given = self.computation.operands(self.instruction)
        return [given[position] for position in self.positions]

    @property
    def results(self) -> Sequence[Message]:
        """Their shapes."""
        return shapes.parts(self.collective.shape)


def sites(module: Module) -> Iterator[Site]:
    """Those on the program's own stream and thread, in an order that all processes share."""
    for computation in own_computations(module):
        for instruction in computation.instructions:
            if site := _site_at(computation, instruction):
                yield site


def own_computations(module: Module) -> list[Computation]:
    """The entry, and the loops, branches and functions that it runs."""
    found = [module.entry]
    for computation in found:
        for instruction in computation.instructions:
            if instruction.opcode in CONTROL_FLOW:
                found += [c for c in dict.fromkeys(module.callees(instruction)) if c not in found]
    return found


def _site_at(computation: Computation, instruction: Message) -> Site | None:
    inner, positions = instruction, list(range(len(instruction.operand_ids)))
    while inner.opcode in ("async-start", "fusion"):
        (wrapper,) = computation.module.callees(inner)
        if len(wrapper.proto.instructions) != len(inner.operand_ids) + 1:
            return None
        inner = wrapper.root
        positions = [positions[operand.parameter_number] for operand in wrapper.operands(inner)]
    spec = SPECS.get(inner.opcode)
    return Site(spec, computation, instruction, inner, positions) if spec else None


def why_not_understood(site: Site, partitions: int) -> str | None:
    """Why the kernels might compute something else than XLA would."""
    collective, operands = site.collective, [operand.shape for operand in site.operands]
    members = groups.members(collective)
    covered = sorted(member for group in members for member in group) == list(range(partitions))
    if not (collective.use_global_device_ids and covered):
        return "its groups are not given as a partition of the devices"
    if len(operands) != len(site.results):
        return "it does not have one result for each operand"
    for operand, result in zip(operands, site.results, strict=True):
        if reason := shapes.why_not_plain(operand) or shapes.why_not_plain(result):
            return reason
        if not _layouts_agree(site, operand, result):
            return "the ranks' parts do not lie one after the other in memory"
    return None


def is_sum(module: Module, collective: Message) -> bool:
    (reducer,) = module.callees(collective)
    operands = reducer.operands(reducer.root)
    parameters = {x.parameter_number for x in operands if x.opcode == "parameter"}
    return reducer.root.opcode == "add" and parameters == {0, 1}


def _layouts_agree(site: Site, operand: Message, result: Message) -> bool:
    """The divided dimension may be any, if it is the outermost in memory."""
    orders = shapes.memory_order(operand), shapes.memory_order(result)
    divided = list(site.collective.dimensions)
    inner = [order[1:] if divided and order[:1] == divided else order for order in orders]
    return inner[0] == inner[1] and not set(divided) & set(inner[0])
