"""Follows a program's values, to tell between which ranks each can differ.

Types can't tell that. Under check_vma=False they name no axis, and otherwise they name too many.
"""

import dataclasses
import functools
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxreduce._src import compat
from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.passes.jaxpr import lax_collectives

# These run code that we can't see, or draw from a device's own state.
_OPAQUE = ("ffi_call", "pallas_call", "pure_callback", "custom_partitioning", "rng_uniform")
# These change only a type or the order of one rank's values, although some name axes.
_IDENTITIES = ("jaxreduce_pvary", "jaxreduce_cast", "jaxreduce_arrange", "optimization_barrier")


@dataclasses.dataclass(frozen=True)
class Along:
    """A value can differ between the ranks along an axis."""

    axis: Hashable
    but_not_within: Hashable = None  # the axes and index groups of a call that made it equal there


@dataclasses.dataclass(frozen=True)
class Copies:
    """A `shard_map` has joined equal shards, as it does for the residuals of a gradient."""

    axis: Hashable
    layout: Hashable  # another `shard_map` gets them back if it has the same


Difference = frozenset[Along | Copies]
NONE: Difference = frozenset()


class Entry(NamedTuple):
    """What can differ on entering a jaxpr."""

    inputs: tuple[Difference, ...]
    predicate: Difference = NONE  # of the branch or the loop that it belongs to


def within_group(difference: Difference, collective: JaxprEqn) -> Difference:
    """The part that can separate two ranks of one of the collective's groups."""
    axes, groups = lax_collectives.groups(collective)
    return frozenset(
        along
        for along in difference
        if isinstance(along, Along)
        and along.axis in axes
        and along.but_not_within != (axes, groups)
    )


@jaxprs.once_per_jaxpr
def trace(jaxpr: Any, inputs: tuple[Difference, ...]) -> Mapping[Var, Difference]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for eqn in jaxpr.eqns:
        known.update(zip(eqn.outvars, _of_results(eqn, of(eqn.invars, known)), strict=True))
    return known


def of(atoms: Sequence[Any], known: Mapping[Var, Difference]) -> tuple[Difference, ...]:
    return tuple(known.get(atom, NONE) if isinstance(atom, Var) else NONE for atom in atoms)


def enter(eqn: JaxprEqn, operands: tuple[Difference, ...]) -> dict[Any, Entry]:
    """For each jaxpr among an equation's parameters."""
    name, params = eqn.primitive.name, eqn.params
    bodies = [*jaxprs.within(tuple(params.values()))]
    if not bodies or name == "pallas_call":
        return {}
    if name == "cond":
        return dict.fromkeys(bodies, Entry(operands[1:], predicate=operands[0]))
    if name in ("while", "scan"):
        return _enter_loop(eqn, operands)
    if name == "shard_map":
        shards = map(functools.partial(_split, eqn), eqn.invars, params["in_specs"], operands)
        return {params["jaxpr"]: Entry(tuple(shards))}
    if _is_call(eqn, bodies):
        return {bodies[0]: Entry(operands)}
    anything = _either(*operands, _everywhere(eqn))
    return {body: Entry((anything,) * len(body.invars)) for body in bodies}


def _enter_loop(loop: JaxprEqn, operands: tuple[Difference, ...]) -> dict[Any, Entry]:
    test = loop.params.get("cond_jaxpr")
    body = loop.params["jaxpr" if test is None else "body_jaxpr"]
    constants = operands[: loop.params.get("cond_nconsts", 0)]
    inputs, carries = operands[len(constants) :], jaxprs.carries(loop, body)
    while True:
        tested = constants + inputs[carries]
        (predicate,) = (NONE,) if test is None else _of_outputs(test, tested)
        later = [*inputs]
        later[carries] = map(_either, inputs[carries], _of_outputs(body, inputs))
        if tuple(later) == inputs:
            entries = {body: Entry(inputs, predicate)}
            return entries if test is None else entries | {test: Entry(tested, predicate)}
        inputs = tuple(later)


def _of_outputs(jaxpr: Any, inputs: tuple[Difference, ...]) -> tuple[Difference, ...]:
    return of(jaxpr.outvars, trace(jaxpr, inputs))


def _of_results(eqn: JaxprEqn, operands: tuple[Difference, ...]) -> Sequence[Difference]:
    name, params, entries = eqn.primitive.name, eqn.params, enter(eqn, operands)
    if name == "while":
        body = params["body_jaxpr"]
        inputs, predicate = entries[body]
        return [
            _either(carry, predicate) if predicate else carry
            for carry in inputs[jaxprs.carries(eqn, body)]
        ]
    if name == "shard_map":
        outputs = _of_outputs(params["jaxpr"], entries[params["jaxpr"]].inputs)
        return [*map(functools.partial(_join, eqn), eqn.outvars, params["out_specs"], outputs)]
    if name in ("cond", "scan") or _is_call(eqn, [*entries]):
        results = [_of_outputs(body, entry.inputs) for body, entry in entries.items()]
        chooses = operands if params.get("length") == 0 else operands[: name == "cond"]
        return [_either(*some, *filter(None, chooses)) for some in zip(*results, strict=True)]
    if (spec := lax_collectives.spec_of(eqn)) and len(operands) == len(eqn.outvars):
        return [_after_collective(eqn, spec, operand) for operand in operands]
    if name in _IDENTITIES:
        return operands
    return [_either(*operands, _made_by(eqn, bool(entries)))] * len(eqn.outvars)


def _either(*differences: Difference) -> Difference:
    """Of a value that can come from any of these."""
    shared = frozenset.intersection(*differences)
    return shared | {x for some in differences for x in some if isinstance(x, Along)}


def _split(shard_map: JaxprEqn, x: Any, spec: Any, whole: Difference) -> Difference:
    layout = _layout(shard_map, x, spec)
    axes = [axis for axis in _named_by(spec) if Copies(axis, layout) not in whole]
    return _either(whole, _along(shard_map, axes, shard_map.params["mesh"]))


def _join(shard_map: JaxprEqn, y: Any, spec: Any, shard: Difference) -> Difference:
    params, layout = shard_map.params, _layout(shard_map, y, spec)
    # Unless that is checked, a result can differ along an axis that its spec leaves out.
    joined = params["newly_manual_axes"] if params["check_vma"] else _named_by(spec)
    differing = {x for x in shard if isinstance(x, Along)}
    copies = {Copies(axis, layout) for axis in _named_by(spec) - {x.axis for x in differing}}
    return frozenset({x for x in differing if x.axis not in joined} | copies)


def _layout(shard_map: JaxprEqn, x: Any, spec: Any) -> Hashable:
    return shard_map.params["mesh"].shape_tuple, spec, getattr(x.aval, "shape", None)


def _after_collective(eqn: JaxprEqn, spec: CollectiveSpec, operand: Difference) -> Difference:
    axes, groups = lax_collectives.groups(eqn)
    if spec.is_exchange or spec.operand_has_ranks:
        return _either(operand, _along(eqn, axes))
    others = frozenset(x for x in operand if isinstance(x, Along) and x.axis not in axes)
    if groups is None:
        return others
    return others | {Along(along.axis, (axes, groups)) for along in _along(eqn, axes)}


def _made_by(eqn: JaxprEqn, has_bodies: bool) -> Difference:
    """The difference that an equation's results can have although its operands have none."""
    has_state = eqn.effects and compat.without_axis_effects(eqn.effects)
    if has_state or eqn.primitive.name in _OPAQUE or (has_bodies and eqn.effects):
        return _everywhere(eqn)
    if "axis_name" in eqn.params or "groups" in eqn.params:
        return _along(eqn, lax_collectives.groups(eqn)[0])
    return NONE


def _is_call(eqn: JaxprEqn, bodies: Sequence[Any]) -> bool:
    arity = [(len(body.invars), len(body.outvars)) for body in bodies]
    return arity == [(len(eqn.invars), len(eqn.outvars))]


def _named_by(spec: Any) -> set[Hashable]:
    return {*jax.tree.leaves(spec.partitions), *spec.unreduced}


def _along(eqn: JaxprEqn, axes: Iterable[Hashable], mesh: Any = None) -> Difference:
    sizes = (jaxprs.mesh_of(eqn) if mesh is None else mesh).shape
    return frozenset(Along(axis) for axis in axes if sizes.get(axis, 1) > 1)


def _everywhere(eqn: JaxprEqn) -> Difference:
    return _along(eqn, jaxprs.mesh_of(eqn).manual_axes)
