"""Defines primitives, with the rules that all of them share.

Every primitive is lowered in two steps. Its `plan` decides what will run, from types alone. Its
`lower` emits that plan. `explain` prints the same plan.

A collective takes all the leaves of a pytree, so that lowering can pack them. The
value of result i depends on operand i alone, and `define` keeps it so under JAX's transformations.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.interpreters import partial_eval as pe

from jaxreduce._src import compat, compiler_compat
from jaxreduce._src.core.log import logger
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.programs import OWN_SCOPE, PREFIX

Arrays = Sequence[jax.Array]
Dims = Sequence[int | None]  # which dimension of each array a vmap maps over

PLANNERS: dict[Primitive, Callable[..., Any]] = {}  # (context, operand types, **params) -> plan
SEPARABLE: set[Primitive] = set()  # their calls can be split by operand, or merged

_UNTYPED = jax.sharding.ManualAxisType()


def define(
    name: str,
    *,
    result_type: Callable[..., Any],
    transpose: Callable[..., Arrays] | None,
    batch: Callable[..., tuple[Arrays, Dims]],
    plan: Callable[..., Any] | None = None,
    lower: Callable[..., Arrays] = lambda context, plan, xs, **_: xs,
    separable: bool = True,
) -> Primitive:
    """A primitive with a `groups` parameter. Every rule also gets the parameters, by keyword.

    Args:
      result_type: from the type of an operand.
      transpose: from a list of cotangents, none of them symbolic zeros. None if the primitive is
        not linear, and has no derivative.
      batch: from the vmap's axis data, the operands and their batch dimensions.
      plan: from the lowering context and the operands' types. A primitive that only changes
        types needs neither this nor `lower`.
      lower: plain JAX, from the context, the plan and the operands. Varying axes are not checked.
      separable: whether an operand may be dropped when its result is unused.
    """
    primitive = Primitive(PREFIX + name)
    primitive.multiple_results = True

    @primitive.def_effectful_abstract_eval
    def abstract_eval(*avals: Any, **params: Any) -> tuple[list[Any], set[Any]]:
        compiler_compat.install_hooks()
        effects = compat.axis_effects(params["groups"].axes)
        return [result_type(aval, **params) for aval in avals], effects

    def jvp(primals: Arrays, tangents: Sequence[Any], **params: Any) -> tuple[Arrays, list[Any]]:
        results = primitive.bind(*primals, **params)
        zeros = [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]
        nonzero = [not isinstance(tangent, ad.Zero) for tangent in tangents]
        return results, map_where(
            nonzero, lambda ts: primitive.bind(*ts, **params), tangents, zeros
        )

    def transpose_rule(cotangents: Sequence[Any], *operands: Any, **params: Any) -> list[Any]:
        zeros = [
            ad.Zero(x.aval.to_ct_aval()) if ad.is_undefined_primal(x) else None for x in operands
        ]
        wanted = [
            ad.is_undefined_primal(x) and not isinstance(cotangent, ad.Zero)
            for x, cotangent in zip(operands, cotangents, strict=True)
        ]
        assert transpose
        return map_where(wanted, lambda cts: transpose(cts, **params), cotangents, zeros)

    def partial_eval(trace: Any, *tracers: Any, **params: Any) -> list[Any]:
        def process(some: Sequence[Any]) -> Any:
            return trace.default_process_primitive(primitive, some, params)

        known = [trace.to_jaxpr_tracer(tracer).is_known() for tracer in tracers]
        return map_where([not k for k in known], process, map_where(known, process, tracers))

    def drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], Any]:
        eqn = rest[-1]  # jax 0.12 passes another argument before it

        def kept(variables: Sequence[Any]) -> list[Any]:
            return [variable for variable, keep in zip(variables, used, strict=True) if keep]

        smaller = eqn.replace(invars=kept(eqn.invars), outvars=kept(eqn.outvars))
        return used, smaller if any(used) else None

    with compat.deferring_errors():
        if transpose:
            ad.primitive_jvps[primitive] = jvp
            ad.primitive_transposes[primitive] = transpose_rule
        pe.custom_partial_eval_rules[primitive] = partial_eval
        if separable:
            SEPARABLE.add(primitive)
            pe.dce_rules[primitive] = drop_unused
    compat.accept_unreduced_operands(primitive)
    _register(primitive, batch, plan, lower)
    return primitive


def define_fused(
    name: str,
    *,
    typed_as: Callable[..., Arrays],
    batch: Callable[..., tuple[Arrays, Dims]],
    plan: Callable[..., Any],
    lower: Callable[..., Arrays],
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Any] | None = None,
) -> Any:
    """A primitive for a kernel that does the work of several JAX operations at once.

    `typed_as` is plain JAX with the same results' types. `jvp` and `transpose` are JAX's own kinds
    of rule. The rest is as in `define`.
    """
    primitive = Primitive(PREFIX + name)
    primitive.multiple_results = True

    @primitive.def_effectful_abstract_eval
    def abstract_eval(*avals: Any, **params: Any) -> tuple[list[Any], set[Any]]:
        compiler_compat.install_hooks()
        results = jax.make_jaxpr(lambda *xs: typed_as(*xs, **params))(*avals).out_avals
        return results, compat.axis_effects(params["groups"].axes if "groups" in params else ())

    primitive.def_impl(lambda *xs, **params: xla.apply_primitive(primitive, *xs, **params))
    with compat.deferring_errors():
        for rules, rule in ((ad.primitive_jvps, jvp), (ad.primitive_transposes, transpose)):
            if rule:
                rules[primitive] = rule
    _register(primitive, batch, plan, lower)
    return primitive


def _register(
    primitive: Primitive,
    batch: Callable[..., Any],
    plan: Callable[..., Any] | None,
    lower: Callable[..., Arrays],
) -> None:
    with compat.deferring_errors():
        batching.fancy_primitive_batchers[primitive] = batch
    register_lowering(primitive, plan, lower)


def register_lowering(
    primitive: Primitive,
    plan: Callable[..., Any] | None,
    lower: Callable[..., Arrays],
    platform: str | None = None,
) -> None:
    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        assert compiler_compat.has_hooks(), f"{primitive} was traced without install_hooks"
        compat.raise_deferred_error()
        context = LoweringContext.of(ctx)
        planned = plan and plan(context, ctx.avals_in, **params)
        if planned:
            name = primitive.name.removeprefix(PREFIX)
            logger.debug("%s in %s: %s", name, context.program, planned)
        return _lower_untyped(ctx, lambda *xs: lower(context, planned, xs, **params), operands)

    if plan:
        PLANNERS[primitive] = plan
    mlir.register_lowering(primitive, rule, platform)


def vmap(axis: Any, function: Callable[..., Any], xs: Arrays, dims: Dims) -> Any:
    """For a batching rule that leaves the work to `function`. The results are batched in front."""
    return jax.vmap(function, tuple(dims), axis_name=axis.name, axis_size=axis.size)(*xs)


def _lower_untyped(
    ctx: mlir.LoweringRuleContext, function: Callable[..., Arrays], operands: Sequence[Any]
) -> Any:
    """Lowers plain JAX that pays no heed to the mesh axes in its operands' types."""

    @jax.named_scope(OWN_SCOPE)
    def body(*xs: jax.Array) -> Arrays:
        return list(function(*xs))

    def traced(*xs: jax.Array) -> Arrays:
        # JAX reshapes freely along Explicit axes only while they are Auto.
        meshes = [jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in xs)]
        mesh = next((mesh for mesh in meshes if not mesh.empty), meshes[0])
        if not mesh.explicit_axes:
            return body(*xs)
        specs = [aval.sharding.spec for aval in ctx.avals_out]
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.sharding.auto_axes(body, axes=mesh.explicit_axes, out_sharding=specs)(*xs)

    untyped = ctx.replace(
        avals_in=[aval.update(manual_axis_type=_UNTYPED) for aval in ctx.avals_in]
    )
    with compat.checking_vma(False):
        return mlir.lower_fun(traced)(untyped, *operands)


def map_where(
    mask: Sequence[bool],
    function: Callable[[list[Any]], Sequence[Any]],
    xs: Sequence[Any],
    otherwise: Sequence[Any] | None = None,
) -> list[Any]:
    """Calls `function` once, on the `xs` in the mask. The rest stay, or come from `otherwise`."""
    chosen = [x for x, wanted in zip(xs, mask, strict=True) if wanted]
    results = iter(function(chosen) if chosen else ())
    rest = xs if otherwise is None else otherwise
    return [next(results) if wanted else x for x, wanted in zip(rest, mask, strict=True)]


def data_type(x: Any) -> Any:
    """The type of what `on_key_data` moves in the place of a value of type `x`."""
    if not jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key):
        return x
    return jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(x.shape, x.dtype))


def on_key_data(move: Callable[[Arrays], Arrays], xs: Arrays) -> Arrays:
    """Calls `move`, which only moves data, with integers in the place of random keys."""
    is_key = [jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key) for x in xs]
    moved = move([jax.random.key_data(x) if key else x for x, key in zip(xs, is_key, strict=True)])
    return [
        jax.random.wrap_key_data(y, impl=jax.random.key_impl(x)) if key else y
        for x, y, key in zip(xs, moved, is_key, strict=True)
    ]


def with_varying(aval: Any, axes: frozenset[Any]) -> Any:
    return aval.update(manual_axis_type=aval.mat.update(varying=axes))
