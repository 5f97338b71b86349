"""The primitives behind the collective matmuls. Each one's transpose is the other.

gather_matmul_p takes `[..., k]` and `[k, n]`, and returns the products `[ranks, ..., n]` and the
gathered operand `[ranks, ..., k]`, which a gradient would otherwise gather again.

matmul_scatter_p takes pairs of `[ranks, ..., k]` and `[k, n]`, and returns a rank's part `[..., n]`
of the sum of their products. A derivative has two pairs, so that it too is one collective.

Those are the shapes if the ranks divide the rows. If they divide the columns, no array has a
dimension for the ranks: the gather takes `[..., k / ranks]`, and the scatter returns
`[..., n / ranks]`. The parameter `division` says which.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.interpreters import ad
from jax.interpreters import partial_eval as pe

from jaxreduce._src import compat
from jaxreduce._src.core import checkpointing, jaxprs, primitives
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays, Dims
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.numerics import codecs
from jaxreduce._src.ops.collectives import gather_scatter
from jaxreduce._src.ops.matmul import lowering
from jaxreduce._src.ops.matmul.division import Division


def gather_then_multiply(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    groups: ReplicaGroups,
    options: Options,
    dot: DotConfig,
    division: Division,
) -> Arrays:
    gathered = division.gather(lhs, groups, options)
    return [_multiply_gathered(gathered, rhs, groups=groups, dot=dot, division=division), gathered]


def _multiply_gathered(
    gathered: jax.Array,
    rhs: jax.Array,
    *,
    groups: ReplicaGroups,
    dot: DotConfig,
    division: Division,
    **_: Any,
) -> jax.Array:
    """Joins the ranks' rows first, so that the gradient of `rhs` has the shapes of `lax`'s.

    With a further dimension to contract, XLA's CPU back end would accumulate it in bfloat16.
    """
    if division is Division.COLUMNS:
        return dot(gathered, rhs)
    rows = gather_scatter.arrange(gathered, groups, "varying", 0, tiled=True)
    return gather_scatter.split(dot(rows, rhs), 0, groups.size)


def multiply_then_scatter(
    *pairs: jax.Array, groups: ReplicaGroups, options: Options, dot: DotConfig, division: Division
) -> Arrays:
    lhs, rhs = lowering.as_one_pair(pairs)
    if division is Division.COLUMNS:
        product = dot(lhs, rhs)
    else:
        product = gather_scatter.split(dot(gather_scatter.join(lhs, 0), rhs), 0, groups.size)
    return [division.scatter(product, groups, options)]


def _gather_jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    (lhs, rhs), (d_lhs, d_rhs) = primals, tangents
    results = gather_matmul_p.bind(lhs, rhs, **params)
    params["dot"] = params["dot"].of_tangents()
    if isinstance(d_lhs, ad.Zero):
        d_products, d_gathered = (ad.Zero(jax.typeof(y).to_tangent_aval()) for y in results)
    else:
        d_products, d_gathered = gather_matmul_p.bind(d_lhs, rhs, **params)
    if not isinstance(d_rhs, ad.Zero):
        from_rhs = _multiply_gathered(results[1], d_rhs, **params)
        d_products = ad.add_tangents(d_products, from_rhs)
    return results, [d_products, d_gathered]


def _scatter_jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
    pairs = []
    for i, tangent in enumerate(tangents):
        if not isinstance(tangent, ad.Zero):
            pairs += [primals[i - 1], tangent] if i % 2 else [tangent, primals[i + 1]]
    results = matmul_scatter_p.bind(*primals, **params)
    params["dot"] = params["dot"].of_tangents()
    return results, matmul_scatter_p.bind(*pairs, **params)


def _gather_transpose(
    cts: Sequence[Any], lhs: Any, rhs: Any, *, dot: DotConfig, division: Division, **params: Any
) -> list[Any]:
    ct, ct_gathered = cts
    if not ad.is_undefined_primal(lhs):
        gathered, ct = division.gather(lhs, **params), ad.instantiate_zeros(ct)
        return [None, _rhs_cotangent(gathered, ct, rhs.aval.dtype, dot, division)]
    total = ad.Zero(lhs.aval.to_ct_aval())
    if not isinstance(ct, ad.Zero):
        transposed = dot.transposed(lhs.aval.dtype)
        (total,) = matmul_scatter_p.bind(
            ct, rhs.T.astype(ct.dtype), dot=transposed, division=division, **params
        )
    if not isinstance(ct_gathered, ad.Zero):
        total = ad.add_tangents(total, division.scatter(ct_gathered, **params))
    return [total, None]


def _scatter_transpose(
    cotangents: Sequence[Any], *pairs: Any, dot: DotConfig, division: Division, **params: Any
) -> list[Any]:
    ct = ad.instantiate_zeros(cotangents[0])
    cts: list[Any] = [None] * len(pairs)
    gathered = None
    for i in range(0, len(pairs), 2):
        if ad.is_undefined_primal(pairs[i]):
            transposed = dot.transposed(pairs[i].aval.dtype)
            cts[i], gathered = gather_matmul_p.bind(
                ct, pairs[i + 1].T.astype(ct.dtype), dot=transposed, division=division, **params
            )
    for i in range(1, len(pairs), 2):
        if ad.is_undefined_primal(pairs[i]):
            if gathered is None:
                gathered = division.gather(ct, **params)
            cts[i] = _rhs_cotangent(pairs[i - 1], gathered, pairs[i].aval.dtype, dot, division)
    return cts


def _rhs_cotangent(
    lhs: jax.Array, ct: jax.Array, dtype: Any, dot: DotConfig, division: Division
) -> jax.Array:
    if division is Division.ROWS:
        lhs, ct = (gather_scatter.join(x, 0) for x in (lhs, ct))  # as in `_multiply_gathered`
    rows = tuple(range(lhs.ndim - 1))
    dimensions = (rows, rows), ((), ())
    return lax.dot_general(lhs, ct, dimensions, dot.precision, ct.dtype).astype(dtype)


def _only_adds_rows(axis: Any, dims: Dims, groups: ReplicaGroups) -> bool:
    """Whether a vmap just makes every left operand taller, which leaves it one matmul."""
    return axis.name not in groups.axes and None not in dims[::2] and set(dims[1::2]) == {None}


def _gather_batch(axis: Any, xs: Arrays, dims: Any, **params: Any) -> tuple[Arrays, Dims]:
    if set(dims) == {None} and axis.name not in params["groups"].axes:
        return gather_matmul_p.bind(*xs, **params), [None, None]
    if _only_adds_rows(axis, dims, params["groups"]):
        results = gather_matmul_p.bind(jnp.moveaxis(xs[0], dims[0], 0), xs[1], **params)
        return results, [params["division"].rank_dimensions] * 2
    return primitives.vmap(axis, partial(gather_then_multiply, **params), xs, dims), [0, 0]


def _scatter_batch(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
    if set(dims) == {None} and axis.name not in params["groups"].axes:
        return matmul_scatter_p.bind(*xs, **params), [None]
    division, front = params["division"], params["division"].rank_dimensions
    width = xs[1].shape[-1] // division.column_parts(params["groups"].size)
    # With compression, each example must start a new block. Rows of whole blocks do that already.
    blocks_align = width % codecs.block_size(params["options"].compression) == 0
    if _only_adds_rows(axis, dims, params["groups"]) and blocks_align:
        xs = [x if d is None else jnp.moveaxis(x, d, front) for x, d in zip(xs, dims, strict=True)]
        return matmul_scatter_p.bind(*xs, **params), [0]
    return primitives.vmap(axis, partial(multiply_then_scatter, **params), xs, dims), [0]


def _gather_if_product_is_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
    eqn: JaxprEqn = rest[-1]  # jax 0.12 passes another argument before it
    groups, options = eqn.params["groups"], eqn.params["options"]
    dot, division = eqn.params["dot"], eqn.params["division"]
    if used[0] or not used[1] or lowering.gathers_codes(dot, division):  # those are other values
        return [any(used)] * 2, eqn if any(used) else None
    gather = eqn.replace(invars=eqn.invars[:1], outvars=eqn.outvars[1:])
    if division is Division.ROWS:
        params = {"groups": groups, "options": options, "to": "varying"}
        return [True, False], gather.replace(primitive=gather_scatter.gather_p, params=params)
    # A rule returns one equation, so the gather and its rearrangement go in a call.
    (call,) = jaxprs.in_place_of(gather, jax.jit(lambda x: [division.gather(x, groups, options)]))
    return [True, False], call


def _gather_in_lax(
    lhs: jax.Array,
    rhs: jax.Array,
    *,
    groups: ReplicaGroups,
    dot: DotConfig,
    division: Division,
    **_: Any,
) -> Arrays:
    tiled = division is Division.COLUMNS
    gathered = lax.all_gather(lhs, groups.axes, axis=lhs.ndim - 1 if tiled else 0, tiled=tiled)
    return [dot.of_tangents()(gathered, rhs), gathered]


def _scatter_in_lax(
    *pairs: jax.Array, groups: ReplicaGroups, dot: DotConfig, division: Division, **_: Any
) -> Any:
    """Where a policy saves the whole product, the rank's part of the sum takes less memory."""
    product = dot.of_tangents()(*lowering.as_one_pair(pairs))
    return [(product, lax.psum_scatter(division.to_chunks(product, groups.size), groups.axes))]


def _recompute_gather(xs: Arrays, kept: Sequence[Any], **params: Any) -> Arrays:
    if (gathered := kept[1]) is None or lowering.gathers_codes(params["dot"], params["division"]):
        return gather_matmul_p.bind(*xs, **params)
    return [params["dot"](gathered, xs[1]), gathered]


gather_matmul_p = primitives.define_fused(
    "all_gather_matmul",
    typed_as=gather_then_multiply,
    batch=_gather_batch,
    plan=lowering.plan_gather,
    lower=lowering.lower_gather,
)
matmul_scatter_p = primitives.define_fused(
    "matmul_psum_scatter",
    typed_as=multiply_then_scatter,
    batch=_scatter_batch,
    plan=lowering.plan_scatter,
    lower=lowering.lower_scatter,
)
with compat.deferring_errors():
    ad.primitive_jvps[gather_matmul_p] = _gather_jvp
    ad.primitive_jvps[matmul_scatter_p] = _scatter_jvp
    ad.primitive_transposes[gather_matmul_p] = _gather_transpose
    ad.primitive_transposes[matmul_scatter_p] = _scatter_transpose
    pe.dce_rules[gather_matmul_p] = _gather_if_product_is_unused
checkpointing.follow_policies(gather_matmul_p, in_lax=_gather_in_lax, recompute=_recompute_gather)
checkpointing.follow_policies(matmul_scatter_p, in_lax=_scatter_in_lax)
