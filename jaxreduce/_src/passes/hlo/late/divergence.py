"""Tells whether the ranks of a group may reach different collectives of a program.

Where XLA matches a group's calls by their order, two ranks can make one sum in different branches.
The kernels match them by their place in the program, and would wait for each other. So would the
ranks at any other call or barrier of ours that lies between the two.
"""

import functools
from collections.abc import Iterable, Sequence

from jax.extend.mlir import ir

from jaxreduce._src.core.programs import operations_in
from jaxreduce._src.passes.hlo.ir.module import Computation, Module
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.late.equality import Equality
from jaxreduce._src.passes.hlo.late.finding import Site

REASON = "the program has a collective in a branch or a loop where its ranks may differ"

_CHOICES = ("stablehlo.while", "stablehlo.case", "stablehlo.if")


def is_possible(module: Module, devices: Sequence[int], source: ir.Module) -> bool:
    """`devices` are the ids of the program's, and `source` is what XLA was given."""
    return _may_differ(module, devices) and _chooses_within_shard_map(source)


def _chooses_within_shard_map(source: ir.Module) -> bool:
    """Elsewhere XLA's partitioner gives all ranks one predicate, in ways that are hard to see."""
    functions = ir.SymbolTable(source.operation)

    @functools.cache
    def chooses(parent: ir.Operation) -> bool:
        return any(
            chooses(functions[x.attributes["callee"].value].operation)
            if x.name == "func.call"
            else x.name in _CHOICES
            for x in operations_in(parent)
        )

    operations = operations_in(source.operation)
    is_shardy = any(x.name == "sdy.mesh" for x in operations)
    return not is_shardy or any(
        chooses(x) for x in operations if x.name == "sdy.manual_computation"
    )


def _may_differ(module: Module, devices: Sequence[int]) -> bool:
    sites = [site for site in finding.sites(module) if site.computation is not module.entry]
    own = set(finding.own_computations(module))
    computations = [c for c in reversed(module.reachable()) if c in own]  # callers first
    choices = (x for c in computations for x in _choices(c) if module.trip_count(x) is None)
    if not (sites and any(choices)):
        return False
    equality = Equality(module, devices)
    together = {module.entry: equality.everywhere}  # the devices that run a computation in step
    for computation in computations:
        for x in computation.instructions:
            if x.opcode in finding.CONTROL_FLOW:
                inside = equality.join(together[computation], equality.of_choice(computation, x))
                for callee in module.callees(x):
                    together[callee] = equality.join(together.get(callee, inside), inside)

    def is_apart(site: Site) -> bool:
        labels = together.get(site.computation, equality.everywhere).labels
        members = finding.groups_of(site.collective, len(devices))
        return any(len(set(labels[group])) > 1 for group in members)

    return any(map(is_apart, sites))


def _choices(computation: Computation) -> Iterable[Message]:
    return (x for x in computation.instructions if x.opcode in ("while", "conditional"))
