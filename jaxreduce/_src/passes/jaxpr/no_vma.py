"""Takes over the sums in the gradient of a `shard_map` that has check_vma=False.

Its body marks nothing. Instead, its transpose calls `lax.psum` on the gradient of each operand that
is replicated. So we give each rank a copy of such an operand, in a `shard_map` of our own that
marks it with our `pvary`. The first then has no replicated operand left, and no data has moved.
"""

import collections
from collections.abc import Hashable
from typing import Any

import jax
from jax.extend.core import JaxprEqn
from jax.sharding import PartitionSpec as P

from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.ops.collectives import all_reduce
from jaxreduce._src.passes.jaxpr.config import SwapConfig, has_gradient

Axes = tuple[Hashable, ...]


def replicated_operands(eqn: JaxprEqn, config: SwapConfig) -> dict[int, Axes]:
    """The operands whose gradients JAX would sum along chosen axes, and those axes."""
    if not config.differentiated or eqn.primitive.name != "shard_map" or eqn.params["check_vma"]:
        return {}
    manual = [a for a in eqn.params["mesh"].axis_names if a in eqn.params["newly_manual_axes"]]

    def missing(spec: P) -> Axes:
        mentioned = {*jax.tree.leaves(spec.partitions), *spec.reduced, *spec.unreduced}
        return config.among(axis for axis in manual if axis not in mentioned)

    operands = enumerate(zip(eqn.invars, eqn.params["in_specs"], strict=True))
    return {i: axes for i, (x, spec) in operands if has_gradient(x) and (axes := missing(spec))}


def with_copies(eqn: JaxprEqn, replicated: dict[int, Axes], config: SwapConfig) -> list[JaxprEqn]:
    """The equations that take the place of the `shard_map`."""
    body, specs = eqn.params["jaxpr"], eqn.params["in_specs"]
    where = {"mesh": eqn.params["mesh"], "axis_names": eqn.params["newly_manual_axes"]}
    narrow = {i: specs[i] for i in replicated}
    wide = {i: s.update(partitions=(replicated[i], *s.partitions)) for i, s in narrow.items()}

    def mark(xs: dict[int, jax.Array]) -> dict[int, jax.Array]:
        alike = collections.defaultdict(list)
        for i, x in xs.items():
            alike[replicated[i], config.gradient_options(eqn, jax.typeof(x))].append(i)
        for (axes, options), indices in alike.items():
            marked = all_reduce.vary(
                [xs[i] for i in indices], ReplicaGroups.over("swap_psum", axes), options
            )
            xs |= zip(indices, marked, strict=True)
        return {i: x[None] for i, x in xs.items()}

    def run_body(*xs: Any) -> tuple[Any, ...]:
        own = [x[0] if i in replicated else x for i, x in enumerate(xs)]
        return tuple(jax.core.eval_jaxpr(body, (), *own))

    def run(*xs: Any) -> tuple[Any, ...]:
        copy = jax.shard_map(mark, in_specs=(narrow,), out_specs=wide, **where)
        copies = copy({i: xs[i] for i in replicated})
        return jax.shard_map(
            run_body,
            in_specs=tuple(wide.get(i, spec) for i, spec in enumerate(specs)),
            out_specs=eqn.params["out_specs"],
            check_vma=False,
            **where,
        )(*(copies.get(i, x) for i, x in enumerate(xs)))

    *copying, call = jaxprs.in_place_of(eqn, run)
    return [*copying, call.replace(effects=eqn.effects)]  # effects on refs name their variables
