"""`ragged_dot`."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from jaxreduce._src.core.options import Implementation, Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import partitioning
from jaxreduce._src.ops.collectives.all_reduce import vary_alike
from jaxreduce._src.ops.matmul.api import describe_dot
from jaxreduce._src.ops.ragged_dot import rules


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    fp8: bool = False,
    implementation: Implementation | None = None,
) -> jax.Array:
    """As `lax.ragged_dot`: multiplies each group of consecutive rows by its own matrix.

    Its work does not grow with the number of groups. Rows after the last group give zeros, whatever
    they hold, and a NaN in one group reaches no other. With several devices, call it in a
    `shard_map`.

    Args:
      lhs: `[m, k]`.
      rhs: `[groups, k, n]`. It can be int8, and the caller then scales the result.
      group_sizes: `[groups]` integers. A negative size counts as zero, and a group ends with the
        last row at the latest.
      fp8: quantizes each row of `lhs` and each column of each matrix to e4m3, and multiplies those.
        The gradient passes straight through, and its matmuls are not quantized.
      implementation: "native" raises instead of falling back; "xla" always falls back.

    `precision` and `preferred_element_type` are those of `lax.ragged_dot`.
    """
    options = Options(implementation=implementation)
    lhs, rhs, sizes = map(jnp.asarray, (lhs, rhs, group_sizes))
    if lhs.ndim != 2 or sizes.ndim != 1 or rhs.shape[:-1] != (*sizes.shape, lhs.shape[1]):
        raise ValueError(
            "jaxreduce.ragged_dot takes lhs [m, k], rhs [groups, k, n] and group_sizes [groups]. "
            f"Got {lhs.shape}, {rhs.shape} and {sizes.shape}."
        )
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"jaxreduce.ragged_dot: group_sizes must be integers, not {sizes.dtype}.")
    dot = describe_dot(lhs.dtype, rhs.dtype, precision, preferred_element_type, fp8, options)
    whole = [partitioning.resharded(x) for x in (lhs, rhs, sizes)]
    alike = vary_alike(whole, ReplicaGroups.over("ragged_dot", ()), Options())
    return rules.multiply(*alike, product="forward", dot=dot, options=options)
