"""`all_gather_matmul` and `matmul_psum_scatter`: their arguments, and the shapes around them."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import (
    NATIVE_DTYPES,
    ChunkedAlgorithm,
    Compression,
    Implementation,
    Options,
    require,
)
from jaxreduce._src.core.replica_groups import AxisName, ReplicaGroups
from jaxreduce._src.ops.collectives import gather_scatter
from jaxreduce._src.ops.collectives.all_reduce import vary_alike
from jaxreduce._src.ops.matmul import support
from jaxreduce._src.ops.matmul.division import Division
from jaxreduce._src.ops.matmul.fp8 import Fp8Dot
from jaxreduce._src.ops.matmul.rules import (
    gather_matmul_p,
    gather_then_multiply,
    matmul_scatter_p,
    multiply_then_scatter,
)


def all_gather_matmul(
    lhs: jax.Array,
    rhs: jax.Array,
    axis_name: AxisName,
    *,
    axis: int = 0,
    fp8: bool = False,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`all_gather(lhs, axis_name, axis=axis, tiled=True) @ rhs`, multiplying while it gathers.

    Args:
      lhs: this rank's shard: `[..., k]`, or `[..., k / ranks]` if `axis` is the last.
      rhs: `[k, n]`, of the same dtype.
      axis: the dimension of `lhs` that is sharded.
      fp8: quantizes each token of `lhs` and each column of `rhs` to e4m3, and gathers and
        multiplies those. The gradient passes straight through, and its matmuls are not quantized.
        If `axis` is the last, the tokens are quantized after the gather, and nothing overlaps.

    `precision` and `preferred_element_type` are those of `jnp.matmul`. The options are those of
    `all_gather`: `compression` and `deterministic` apply to the gradient of `lhs`.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("all_gather_matmul", axis_name)
    lhs, rhs, d, division = _prepare(
        "all_gather_matmul", lhs, rhs, ("axis", axis), groups, options, lhs_is_shard=True
    )
    dot = describe_dot(lhs.dtype, rhs.dtype, precision, preferred_element_type, fp8, options)
    if not groups.axes:
        return dot(lhs, rhs)
    gather = gather_then_multiply if _leaves_explicit_axes() else gather_matmul_p.bind
    product, _ = gather(lhs, rhs, groups=groups, options=options, dot=dot, division=division)
    return gather_scatter.join(product, d) if division is Division.ROWS else product


def matmul_psum_scatter(
    lhs: jax.Array,
    rhs: jax.Array,
    axis_name: AxisName,
    *,
    scatter_dimension: int = 0,
    fp8: bool = False,
    precision: Any = None,
    preferred_element_type: DTypeLike | None = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> jax.Array:
    """`psum_scatter(lhs @ rhs, axis_name, tiled=True)`, sending rows while it computes later ones.

    Args:
      lhs: `[..., k]`.
      rhs: `[k, n]`, of the same dtype.
      scatter_dimension: the dimension of the result that is divided among the ranks.
      fp8: quantizes the operands as in `all_gather_matmul`. `compression` decides how the products
        are sent.

    `precision` and `preferred_element_type` are those of `jnp.matmul`, and the options are those
    of `psum_scatter`. Each rank's product is rounded to the result's type before the sum.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("matmul_psum_scatter", axis_name)
    dimension = ("scatter_dimension", scatter_dimension)
    lhs, rhs, d, division = _prepare("matmul_psum_scatter", lhs, rhs, dimension, groups, options)
    dot = describe_dot(lhs.dtype, rhs.dtype, precision, preferred_element_type, fp8, options)
    options.check_operands("matmul_psum_scatter", [np.zeros((), dot.dtype)])
    if not groups.axes:
        return dot(lhs, rhs)
    if (*lhs.shape[:-1], rhs.shape[1])[d] % groups.size:
        raise ValueError(
            f"jaxreduce.matmul_psum_scatter: dimension {d} of the product must be divisible by the "
            f"group's size, {groups.size}. Got the shapes {lhs.shape} and {rhs.shape}."
        )
    if division is Division.ROWS:
        lhs = gather_scatter.split(lhs, d, groups.size)
    scatter = multiply_then_scatter if _leaves_explicit_axes() else matmul_scatter_p.bind
    return scatter(lhs, rhs, groups=groups, options=options, dot=dot, division=division)[0]


def _leaves_explicit_axes() -> bool:
    """Then nothing overlaps, and JAX's own rules know how to shard the product's gradients."""
    mesh = jax.sharding.get_abstract_mesh()
    return any(mesh.shape[axis] > 1 for axis in mesh.explicit_axes)


def _prepare(
    function: str,
    lhs: Any,
    rhs: Any,
    dimension: tuple[str, int],
    groups: ReplicaGroups,
    options: Options,
    *,
    lhs_is_shard: bool = False,
) -> tuple[jax.Array, jax.Array, int, Division]:
    lhs, rhs = jnp.asarray(lhs), jnp.asarray(rhs)
    division = Division.COLUMNS if dimension[1] in (-1, lhs.ndim - 1) else Division.ROWS
    k_parts = division.column_parts(groups.size) if lhs_is_shard else 1
    support.check_operands(function, lhs, rhs, k_parts)
    gather_scatter.validate(function, [lhs], groups, options)
    d = gather_scatter.canonical(*dimension, lhs.ndim)
    lhs, rhs = vary_alike([lhs, rhs], groups, options)
    return lhs, rhs, d, division


def describe_dot(
    lhs: np.dtype,
    rhs: np.dtype,
    precision: Any,
    preferred_element_type: DTypeLike | None,
    fp8: bool,
    options: Options,
) -> DotConfig:
    """JAX checks the arguments, and decides on the precision and the result's type."""
    dot = functools.partial(
        lax.dot, precision=precision, preferred_element_type=preferred_element_type
    )
    traced = jax.make_jaxpr(dot)(*(jax.ShapeDtypeStruct((1, 1), dtype) for dtype in (lhs, rhs)))
    (result,), precision = traced.out_avals, traced.eqns[-1].params["precision"]
    require("fp8", fp8, (False, True))
    if not fp8:
        return DotConfig(result.dtype, precision)
    for dtype in (lhs, rhs):
        if dtype not in NATIVE_DTYPES:
            raise TypeError(
                f"jaxreduce: fp8=True quantizes float32, float16 or bfloat16 operands, not {dtype}."
            )
    return Fp8Dot(result.dtype, precision, implementation=options.lenient().implementation)
