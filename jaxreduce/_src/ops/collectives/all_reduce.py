"""`psum`, `pmean` and `pvary`. The first and the last are each other's transpose."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreduce._src import compat
from jaxreduce._src.core import checkpointing, primitives
from jaxreduce._src.core.collectives import ALL_REDUCE
from jaxreduce._src.core.log import warn
from jaxreduce._src.core.options import Algorithm, Compression, Implementation, Options
from jaxreduce._src.core.primitives import Arrays, Dims, map_where, with_varying
from jaxreduce._src.core.replica_groups import AxisName, IndexGroups, ReplicaGroups
from jaxreduce._src.lowering import xla_fallback
from jaxreduce._src.lowering.dispatch import Dispatcher
from jaxreduce._src.ops.collectives import vmap_rules


def psum(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: IndexGroups | None = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Sums `x` over the ranks along `axis_name`, like `jax.lax.psum`.

    Within a host, a native call adds in rank order, in float32 or float64, and rounds once. It
    therefore gives the same bits on every run. Complex values are summed part by part. A sum of
    integers wraps around, and booleans are counted in int32.

    Args:
      x: an array or a pytree of arrays. Small leaves share a launch.
      axis_name: an axis of the enclosing `shard_map`, or a tuple of them.
      axis_index_groups: lists of indices along the axis; each list is summed on its own.
      compression: "q8", "q6", "q4", "q4x" or "fp8" quantizes the values that are sent. "lossless"
        sends fewer bytes and changes no bit. Keep "q4x" to activations: it turns zeros into noise,
        which Adam would follow in a gradient.
      deterministic: keep the rank-order sum even where the call falls back to XLA.
      algorithm: "one_shot", "two_shot", "direct" or "pairwise". None picks by size. The bits are
        the same.
      implementation: "native" raises instead of falling back; "xla" always falls back.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    return reduce(x, ReplicaGroups.over("psum", axis_name, axis_index_groups), options, mean=False)


def pmean(
    x: Any,
    axis_name: AxisName,
    *,
    axis_index_groups: IndexGroups | None = None,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Averages `x` over the ranks along `axis_name`, like `jax.lax.pmean`.

    The arguments are those of `psum`. A sum of floats is divided before it is rounded.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    return reduce(x, ReplicaGroups.over("pmean", axis_name, axis_index_groups), options, mean=True)


def pvary(
    x: Any,
    axis_name: AxisName,
    *,
    compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """Marks `x` as varying along `axis_name`, like `jax.lax.pcast(..., to="varying")`.

    Its gradient is `psum` with these options. If JAX marks a value by itself, the gradient is XLA's
    all-reduce. Therefore, mark replicated parameters and activations before you use them.

    Under `check_vma=False` every value varies already. This then returns `x`, and sums nothing.
    """
    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    groups = ReplicaGroups.over("pvary", axis_name)
    if options.given() and not compat.checks_vma():
        warn(
            f"jaxreduce.pvary has no gradient sum under check_vma=False, so {options.given()} "
            "has no effect. Use check_vma=True, or call jaxreduce.psum on the gradient.",
        )
    leaves, tree = jax.tree.flatten(x)
    options.check_operands("pvary", leaves)
    axes = groups.typed_axes()
    for leaf in leaves:
        if axes & (jax.typeof(leaf).mat.varying | jax.typeof(leaf).mat.unreduced):
            raise ValueError(
                f"jaxreduce.pvary: a value of type {jax.typeof(leaf)} is not invariant along "
                f"{groups.axes}. Mark it before its first use, or name only the other axes."
            )
    return jax.tree.unflatten(tree, vary(leaves, groups, options))


def vary(xs: Sequence[Any], groups: ReplicaGroups, options: Options) -> list[Any]:
    """Marks each of `xs` along those of the axes that it doesn't vary over yet."""
    typed = groups.typed_axes()
    # The gradient of a `reduced` value stays unsummed.
    xs = [
        lax.pcast(x, tuple(axes), to="varying")
        if (axes := typed & jax.typeof(x).mat.reduced)
        else x
        for x in xs
    ]
    missing = [tuple(a for a in groups.axes if a in typed - jax.typeof(x).mat.varying) for x in xs]

    def mark(xs: list[Any], axes: tuple[Hashable, ...]) -> list[Any]:
        params = {"groups": ReplicaGroups.over("pvary", axes), "options": options}
        return map_where([m == axes for m in missing], lambda ys: pvary_p.bind(*ys, **params), xs)

    for axes in dict.fromkeys(filter(None, missing)):
        xs = mark(xs, axes)
    return xs


def vary_alike(xs: Sequence[Any], groups: ReplicaGroups, options: Options) -> list[Any]:
    """Gives a matmul's operands one type before JAX does, so that we sum their gradients.

    The options apply to the axes of `groups`, and not to the mesh's other axes.
    """
    xs = [jnp.asarray(x) for x in xs]
    varying = {axis for x in xs for axis in jax.typeof(x).mat.varying} - set(groups.axes)
    others = tuple(a for a in jax.sharding.get_abstract_mesh().axis_names if a in varying)
    return vary(vary(xs, ReplicaGroups.over("pvary", others), Options()), groups, options)


def reduce(x: Any, groups: ReplicaGroups, options: Options, *, mean: bool) -> Any:
    if not groups.axes:
        return lax.pmean(x, ()) if mean else x

    def with_lax(xs: list[Any]) -> Any:
        return (lax.pmean if mean else lax.psum)(xs, **groups.lax_arguments)

    def with_primitive(xs: list[Any]) -> list[Any]:
        xs = [x.astype(jnp.int32) if x.dtype == bool else x for x in map(jnp.asarray, xs)]
        xs = vary(xs, groups, options)
        # The mean of integers is a float, so it can't be taken inside the sum.
        inside = [mean and jnp.issubdtype(x.dtype, jnp.inexact) for x in xs]
        outside = [not i for i in inside]
        xs = map_where(inside, lambda ys: _bind(ys, groups, options, mean=True), xs)
        xs = map_where(outside, lambda ys: _bind(ys, groups, options, mean=False), xs)
        if mean:
            xs = map_where(outside, lambda ys: [_divide(y, groups.own_size()) for y in ys], xs)
        return xs

    leaves, tree = jax.tree.flatten(x)
    options.check_operands("pmean" if mean else "psum", leaves)
    for_lax = [_is_for_lax(leaf, groups, options) for leaf in leaves]
    leaves = map_where(for_lax, with_lax, leaves)
    return jax.tree.unflatten(tree, map_where([not f for f in for_lax], with_primitive, leaves))


def _divide(integers: jax.Array, count: int | jax.Array) -> jax.Array:
    """The result has the dtype of `lax.pmean`'s, whatever that of `count` is."""
    floats = integers / 1
    return floats / (count if isinstance(count, int) else count.astype(floats.dtype))


def _is_for_lax(x: Any, groups: ReplicaGroups, options: Options) -> bool:
    if not isinstance(x, jax.core.Tracer):
        # The sum of a constant is a constant, as in the idiom `psum(1, axis)`.
        # An array of floats is summed like any other, for the same bits.
        exact = isinstance(x, float) or not jnp.issubdtype(jax.typeof(x).dtype, jnp.inexact)
        return exact and len(groups.sizes) == 1
    return is_unreduced(x, groups, options)


def is_unreduced(x: Any, groups: ReplicaGroups, options: Options) -> bool:
    """Only `lax` takes such a value, so this raises if the options rule that out."""
    if not jax.typeof(x).mat.unreduced & set(groups.axes):
        return False
    if options not in (Options(), Options(implementation="xla")):
        raise ValueError(
            f"jaxreduce: only XLA sums a value of the unreduced type {jax.typeof(x)}. "
            f"Remove {options.given()}, or pass a varying value."
        )
    return True


def _bind(xs: Arrays, groups: ReplicaGroups, options: Options, *, mean: bool) -> Arrays:
    # Sums within index groups still differ from group to group.
    equalized = groups.typed_axes() if groups.indices is None else frozenset()
    return psum_p.bind(*xs, groups=groups, options=options, mean=mean, equalized=equalized)


def _transpose_psum(
    cts: Arrays,
    *,
    groups: ReplicaGroups,
    options: Options,
    mean: bool,
    equalized: frozenset[Hashable],
) -> Arrays:
    if not equalized:
        options = options.transposed()
        return psum_p.bind(*cts, groups=groups, options=options, mean=mean, equalized=equalized)
    return vary([ct / groups.size for ct in cts] if mean else cts, groups, options)


def _batch_psum(axis: Any, xs: Arrays, dims: Dims, **params: Any) -> tuple[Arrays, Dims]:
    groups, options, mean = params["groups"], params["options"], params["mean"]
    if axis.name not in groups.axes:
        return vmap_rules.batch_in_blocks(
            lambda ys: psum_p.bind(*ys, **params), xs, dims, options.compression
        )
    fallback = functools.partial(xla_fallback.all_reduce, groups=groups, options=options, mean=mean)
    ys = vmap_rules.over_vmap_axis(axis, xs, dims, options, fallback)
    return [y[0] for y in ys], [None] * len(xs)


dispatcher = Dispatcher(ALL_REDUCE, xla_fallback.all_reduce, keywords=("mean",))
psum_p: Any = primitives.define(
    "psum",
    result_type=lambda x, *, equalized, **_: with_varying(x, x.mat.varying - equalized),
    transpose=_transpose_psum,
    batch=_batch_psum,
    plan=dispatcher.plan,
    lower=dispatcher.lower,
)
checkpointing.follow_policies(
    psum_p, in_lax=lambda *xs, groups, **_: lax.psum(list(xs), groups.axes)
)


def _varying_type(x: Any, *, groups: ReplicaGroups, **_: Any) -> Any:
    x = x.update(sharding=x.sharding.update(mesh=jax.sharding.get_abstract_mesh()))
    return with_varying(x, x.mat.varying | set(groups.axes))


pvary_p: Any = primitives.define(
    "pvary",
    result_type=_varying_type,
    transpose=lambda cts, *, groups, options: psum_p.bind(
        *cts, groups=groups, options=options, mean=False, equalized=frozenset(groups.axes)
    ),
    batch=lambda axis, xs, dims, **params: (pvary_p.bind(*xs, **params), dims),
)
