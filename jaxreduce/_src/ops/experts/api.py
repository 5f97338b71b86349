"""`moe_dispatch` and `moe_combine`."""

import dataclasses
import operator

import jax
import jax.numpy as jnp

from jaxreduce._src.core.options import ChunkedAlgorithm, Compression, Implementation, Options
from jaxreduce._src.core.replica_groups import AxisName, ReplicaGroups
from jaxreduce._src.lowering.partitioning import resharded, spec_of
from jaxreduce._src.ops.collectives.all_reduce import vary_alike
from jaxreduce._src.ops.collectives.gather_scatter import validate
from jaxreduce._src.ops.experts import rules


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Routing:
    """Where `moe_dispatch` has put the tokens. It is a pytree, and differs from rank to rank.

    Attributes:
      group_sizes: the number of rows of each of this rank's experts, for `jax.lax.ragged_dot`.
      dropped: how many choices of this rank's experts did not fit. They add nothing in a combine.
    """

    group_sizes: jax.Array
    dropped: jax.Array
    _places: jax.Array
    _filled: jax.Array
    _capacity: int = dataclasses.field(metadata={"static": True})
    _groups: ReplicaGroups = dataclasses.field(metadata={"static": True})


def moe_dispatch(
    x: jax.Array,
    experts: jax.Array,
    axis_name: AxisName,
    *,
    num_experts: int,
    capacity: int | None = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> tuple[jax.Array, Routing]:
    """Sends each token to the ranks of its experts, and groups the tokens that arrive by expert.

    It returns `capacity` rows and their `Routing`. The rows are ordered by expert, then by the
    rank that they came from, and then by token. Zeros follow the last one.

    Args:
      x: this rank's tokens, as `[tokens, width]`, of any dtype.
      experts: integers `[tokens, top_k]`. An entry of -1 chooses no expert.
      num_experts: of all ranks together. Each rank holds an equal part of them, in rank order.
      capacity: the rows that a rank has room for. Those past it are dropped. The default is
        `ranks * tokens * top_k`, which never drops any.
      compression: quantizes each token once, and each row of the gradient.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("moe_dispatch", axis_name)
    ranks = validate("moe_dispatch", [x], groups, options)
    x, experts = vary_alike([x, experts], groups, options)
    if x.ndim != 2 or experts.ndim != 2 or len(x) != len(experts):
        raise ValueError(
            "jaxreduce.moe_dispatch takes x of the shape [tokens, width] and experts of the shape "
            f"[tokens, top_k]. Got {x.shape} and {experts.shape}."
        )
    if not jnp.issubdtype(experts.dtype, jnp.integer):
        raise TypeError(f"jaxreduce.moe_dispatch: experts must be integers, not {experts.dtype}.")
    capacity = ranks * experts.size if capacity is None else capacity
    try:
        num_experts, capacity = operator.index(num_experts), operator.index(capacity)
    except TypeError:
        raise TypeError(
            f"jaxreduce.moe_dispatch: {num_experts=} and {capacity=} must be static integers."
        ) from None
    if num_experts < 1 or num_experts % ranks:
        raise ValueError(
            f"jaxreduce.moe_dispatch: {num_experts=} must be a positive multiple of the group's "
            f"size, {ranks}."
        )
    least = 1 if experts.size else 0
    if not least <= capacity < 2**31 // ranks:
        raise ValueError(
            f"jaxreduce.moe_dispatch: {capacity=} must be from {least} to {2**31 // ranks - 1}."
        )

    places, group_sizes, dropped, filled = rules.route(
        resharded(experts), groups, options, num_experts, capacity
    )
    tokens = rules.dispatch(resharded(x), places, filled, groups, options, capacity)
    return resharded(tokens, None, spec_of(x)[1]), Routing(
        group_sizes, dropped, places, filled, capacity, groups
    )


def moe_combine(
    outputs: jax.Array,
    weights: jax.Array,
    routing: Routing,
    axis_name: AxisName,
    *,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """Brings the experts' outputs back, and returns their weighted sum for each token.

    A native call multiplies and adds in float32, in the order of a token's choices, and rounds once
    to the dtype of `outputs`.

    Args:
      outputs: floats `[capacity, any width]`, in the order of the rows from `moe_dispatch`. The
        rows after the last expert's are not read.
      weights: floats `[tokens, top_k]`, one for each entry of `experts`.
      routing: from that call of `moe_dispatch`.
      compression: quantizes each row of `outputs` once, and each token of the gradient.

    The other arguments are those of `psum`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("moe_combine", axis_name)
    validate("moe_combine", [outputs], groups, options)
    if not isinstance(routing, Routing) or routing._groups != groups:
        raise ValueError(
            f"jaxreduce.moe_combine takes the routing of a moe_dispatch along {groups.axes}."
        )
    xs = [outputs, routing._places, routing._filled, weights]
    outputs, places, filled, weights = vary_alike(xs, groups, options)
    if outputs.ndim != 2 or len(outputs) != routing._capacity or weights.shape != places.shape[1:]:
        raise ValueError(
            f"jaxreduce.moe_combine: this routing takes outputs of the shape [{routing._capacity}, "
            f"width] and weights of the shape {places.shape[1:]}. "
            f"Got {outputs.shape} and {weights.shape}."
        )
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in (outputs, weights)):
        raise TypeError(
            f"jaxreduce.moe_combine takes floats, not {outputs.dtype} and {weights.dtype}."
        )
    weights = weights.astype(jnp.float64 if outputs.dtype == jnp.float64 else jnp.float32)
    xs = [resharded(outputs), places, filled, resharded(weights)]
    y = rules.combine(*xs, groups=groups, options=options)
    of_width = spec_of(outputs)[1]
    return resharded(y, None if of_width else spec_of(weights)[0], of_width)
