"""Finds `lax.ragged_dot` and its gradients in a jaxpr, and reads each as one of our products."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxreduce._src import compat, placement_compat
from jaxreduce._src.core import jaxprs, packing
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.ragged_dots import Product, RaggedDot
from jaxreduce._src.planning.ragged_dots import NOT_LOCAL

# The bodies of these are lowered as any program is. That of a Pallas kernel, for example, is not.
_ORDINARY = {
    *("jit", "shard_map", "scan", "while", "cond", "remat2", "closed_call", "eval_jaxpr"),
    *("custom_jvp_call", "custom_vjp_call", "custom_linear_solve", "linear_call", "remat_opt"),
    "xla_metadata_call",
}
_KNOWN = {"ragged_dot_dimension_numbers", "precision", "preferred_element_type", "out_sharding"}


def is_ragged_dot(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "ragged_dot_general"


def describe_operands(eqn: JaxprEqn) -> str:
    return packing.describe(_types(eqn)[:2])


def is_ordinary(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name in _ORDINARY


@dataclasses.dataclass(frozen=True)
class Use:
    eqn: JaxprEqn
    count: int | None = 1  # in a run; None if that depends on the data
    within: str | None = None  # a primitive around it whose body we must not edit


@jaxprs.once_per_jaxpr
def uses(jaxpr: Any) -> list[Use]:
    """In the order of a run. A body that is called from several places gives its own each time."""
    found = []
    for eqn in jaxpr.eqns:
        found += [Use(eqn)] * is_ragged_dot(eqn)
        within = None if is_ordinary(eqn) else eqn.primitive.name
        for use in (use for body in jaxprs_in_params(eqn.params) for use in uses(body)):
            found.append(Use(use.eqn, jaxprs.repeated(use.count, eqn), within or use.within))
    return found


@dataclasses.dataclass(frozen=True)
class Reading:
    """An equation as a batch of calls, each on operands whose dimensions are in our order."""

    call: RaggedDot
    batch: tuple[int, ...]
    orders: tuple[Sequence[int], Sequence[int]]  # of the operands' dimensions

    def apply(self, multiply: Callable[..., jax.Array], *operands: jax.Array) -> jax.Array:
        lhs, rhs, sizes = operands
        for _ in self.batch:
            multiply = jax.vmap(multiply, (0, 0, 0 if sizes.ndim > 1 else None))
        result = multiply(*map(jnp.transpose, (lhs, rhs), self.orders), sizes)
        return jnp.moveaxis(result, len(self.batch), 0) if self.call.contracts_rows else result


def read(use: Use, device_count: int) -> Reading | str:
    """Or why it has to stay `lax`'s."""
    eqn, mesh, types = use.eqn, jaxprs.mesh_of(use.eqn), _types(use.eqn)
    if use.within:
        return f"it is inside {use.within}"
    with compat.context_of(eqn):
        if placement_compat.is_on_host():
            return placement_compat.ON_HOST
    is_manual = all(n == 1 or axis in mesh.manual_axes for axis, n in mesh.shape.items())
    if device_count > 1 and not (is_manual and mesh.size == device_count):
        return NOT_LOCAL
    if others := [k for k, v in eqn.params.items() if k not in _KNOWN and v is not None]:
        return f"it has the parameter {others[0]}"
    if isinstance(eqn.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
        return "the precision names an algorithm"
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (types[0], types[-1])):
        return "its rows and its result are not both floats"
    if any(x.size == 0 for x in types):
        return "an operand is empty"
    return _read_dimensions(eqn) or "its dimensions are not those of ragged_dot or its gradients"


def _types(eqn: JaxprEqn) -> list[Any]:
    return [x.aval for x in (*eqn.invars, *eqn.outvars)]


def _read_dimensions(eqn: JaxprEqn) -> Reading | None:
    numbers, (*types, result) = eqn.params["ragged_dot_dimension_numbers"], _types(eqn)
    (summed, rhs_summed), (batch, rhs_batch) = numbers.dot_dimension_numbers
    ragged, group = [*numbers.lhs_ragged_dimensions], [*numbers.rhs_group_dimensions]
    kept = [d for d in range(types[0].ndim) if d not in (*batch, *summed)]
    rhs_kept = [d for d in range(types[1].ndim) if d not in (*rhs_batch, *rhs_summed, *group)]
    if {len(summed), len(kept), len(rhs_kept)} != {1} or ragged[0] in batch:
        return None
    product: Product
    if ragged == kept:
        product = "forward" if rhs_summed[0] < rhs_kept[0] else "transposed"
        orders = [*batch, *kept, *summed], [*rhs_batch, *group, *sorted([*rhs_summed, *rhs_kept])]
    else:
        product = "weights_gradient"
        orders = [*batch, *summed, *kept], [*rhs_batch, *rhs_summed, *rhs_kept]
    operands = [
        jax.ShapeDtypeStruct([x.shape[d] for d in order], x.dtype)
        for x, order in zip(types, [*(order[len(batch) :] for order in orders), [-1]], strict=True)
    ]
    call = RaggedDot.of(operands, product, DotConfig(result.dtype, eqn.params["precision"]))
    return Reading(call, tuple(types[0].shape[d] for d in batch), orders)
