"""`error_feedback`: `psum_with_feedback` as an Optax transformation."""

import math
import traceback
from typing import Any

import jax
import jax.numpy as jnp

from jaxreduce._src.core.log import warn
from jaxreduce._src.core.options import ChunkedAlgorithm, Compression, Implementation, Options
from jaxreduce._src.core.replica_groups import AxisName, ReplicaGroups
from jaxreduce._src.lowering.partitioning import spec_of
from jaxreduce._src.numerics import rounding
from jaxreduce._src.ops.collectives.all_reduce import vary
from jaxreduce._src.ops.collectives.feedback import FeedbackState, psum_with_feedback, saturated


def _unboxed(tree: Any) -> Any:
    """Flax would shard a residual as its parameter's box says, which has one dimension less."""

    def is_box(node: Any) -> bool:
        return hasattr(node, "add_axis")  # as NNX's variables and Linen's metadata have

    def content(node: Any) -> Any:
        if not is_box(node):
            return node
        (value,) = jax.tree.leaves(node, is_leaf=lambda inner: inner is not node)
        return _unboxed(value)

    return jax.tree.map(content, tree, is_leaf=is_box)


def error_feedback(
    axis_name: AxisName,
    *,
    compression: Compression | None,
    deterministic: bool = False,
    algorithm: ChunkedAlgorithm | None = None,
    implementation: Implementation | None = None,
) -> Any:
    """An Optax transformation that averages each rank's gradients with `psum_with_feedback`.

    Put it first in a chain, and call `update` inside `shard_map`. Call `init` there too, or under
    `jax.set_mesh`. Its state differs from rank to rank, so give it the spec `P(axis_name)`. The
    state of a sharded parameter needs `P(axis_name, *spec)`.

    It needs Optax to be installed. The options are those of `psum`, but "q4x" does not suit
    gradients.
    """
    import optax  # only this function needs it

    options = Options(
        compression=compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    keywords: dict[str, Any] = {"compression": compression, **options.keywords()}
    axes = tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)

    def init(params: Any) -> FeedbackState:
        mesh = jax.sharding.get_abstract_mesh()
        if not set(axes) <= set(mesh.axis_names):
            raise ValueError(
                f"jaxreduce.error_feedback: init needs a mesh with the axes {axes}. "
                "Call it under jax.set_mesh, or inside shard_map."
            )
        outer = tuple(axis for axis in axes if axis not in mesh.manual_axes)
        ranks = math.prod(mesh.shape[axis] for axis in outer)

        def zeros(param: Any) -> jax.Array:
            if not outer:
                groups = ReplicaGroups.over("error_feedback", axes)
                return vary([jnp.zeros_like(param, jnp.float32)[None]], groups, Options())[0]
            spec = jax.P(*spec_of(param))
            if not set(outer).isdisjoint(jax.tree.leaves([*spec])):
                raise ValueError(
                    f"jaxreduce.error_feedback averages along {axes}, so no parameter can be "
                    f"sharded along it. Got one with the spec {spec}."
                )
            shape = (ranks, *jnp.shape(param))
            return jax.device_put(jnp.zeros(shape, jnp.float32), jax.P(outer, *spec))

        return FeedbackState(jax.tree.map(zeros, _unboxed(params)))

    def update(updates: Any, state: FeedbackState, params: Any = None) -> tuple[Any, FeedbackState]:
        groups = ReplicaGroups.over("error_feedback", axes)
        gradients, tree = jax.tree.flatten(updates)
        shapes = [(1, *jnp.shape(g)) for g in gradients]
        if (found := [residual.shape for residual in jax.tree.leaves(state)]) != shapes:
            raise ValueError(
                f"jaxreduce.error_feedback: a rank got residuals of the shapes {found}, and needs "
                f"{shapes}. Give this state the spec P({axis_name!r}) in shard_map, or "
                f"P({axis_name!r}, *spec) where a parameter is sharded."
            )
        if any(groups.typed_axes() - jax.typeof(g).mat.varying for g in gradients):
            _report_invariant_gradients(axis_name)
        residual = jax.tree.map(lambda r: r[0], state.residual)
        # In float32, so that a sum of float16 cannot overflow on the way to its mean.
        totals, residual = psum_with_feedback(
            jax.tree.map(rounding.widen, _unboxed(updates)), residual, axes, **keywords
        )
        means = [
            saturated(t / groups.size, g.dtype)
            for t, g in zip(jax.tree.leaves(totals), gradients, strict=True)
        ]
        state = FeedbackState(jax.tree.map(lambda r: r[None], residual))
        return jax.tree.unflatten(tree, means), state

    return optax.GradientTransformation(init, update)


def _report_invariant_gradients(axis_name: AxisName) -> None:
    # MultiSteps first traces us on its accumulator. It then fails in a `cond`, out of our reach.
    callers = (frame.f_code.co_qualname for frame, _ in traceback.walk_stack(None))
    if any(name.startswith("MultiSteps.") for name in callers):
        raise ValueError(
            "jaxreduce.error_feedback cannot be inside optax.MultiSteps, whose accumulated "
            "gradients would then differ from rank to rank. Put it first: "
            "optax.chain(error_feedback(...), optax.MultiSteps(...).gradient_transformation())."
        )
    warn(
        "jaxreduce.error_feedback got gradients that JAX has summed already. "
        f"Differentiate with respect to jax.lax.pcast(params, {axis_name!r}, to='varying')."
    )
