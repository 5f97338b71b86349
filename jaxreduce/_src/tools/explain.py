"""`explain`: finds a function's calls, and prints their plans as a table."""

import dataclasses
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters import partial_eval as pe
from jax.sharding import Mesh

from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.passes.jaxpr import layouts, nnx_state
from jaxreduce._src.runtime import backends
from jaxreduce._src.tools import explain_rows, tables
from jaxreduce._src.tools.explain_rows import Row


class Explanation(tuple[Row, ...]):
    """A tuple of `Row`s in the order of the program. It prints as a table."""

    def __repr__(self) -> str:
        if not self:
            return (
                "No calls. The collectives that XLA inserts for automatic sharding aren't listed."
            )
        header = [field.name.replace("_", " ") for field in dataclasses.fields(Row)]
        return tables.format_table(header, [dataclasses.astuple(row) for row in self])


def explain(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists each call in `fn(*args, **kwargs)` with the kernel that will run, or why none will.

    The list has jaxreduce's calls, including those that autodiff adds, and the remaining `lax`
    collectives. `fn` is traced but not run, so a `jax.ShapeDtypeStruct` can replace an array. If
    `fn` has static numbers among its arguments, pass it jitted. It can also come from `pmap`,
    `nnx.jit` or `eqx.filter_jit`, and can update NNX arguments in place.
    """
    traced = _trace(fn, args, kwargs)
    jaxpr = traced.lojax.jaxpr.jaxpr
    used, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    return Explanation(_walk(used, _context(jax.tree.leaves((args, kwargs)))))


def _trace(fn: Any, args: Any, kwargs: Any) -> Any:
    if hasattr(fn, "trace") and isinstance(traced := fn.trace(*args, **kwargs), jax.stages.Traced):
        return traced
    # A function from `nnx.jit`, `eqx.filter_jit` or `pmap` decides which numbers are static.
    traceable = jax.ShapeDtypeStruct | (jax.Array if hasattr(fn, "lower") else numbers.Number)
    inputs, arrays = layouts.split(nnx_state.extract(args, kwargs)[1], also=traceable)

    def pure(arrays: list[Any]) -> list[Any]:
        """What it changes in an NNX argument is a result too, so that those sums are listed."""
        return layouts.split(nnx_state.call(fn, *inputs.restore(arrays)))[1]

    return jax.jit(pure).trace(arrays)


def _context(arguments: list[Any]) -> LoweringContext:
    mesh = jax.sharding.get_mesh()
    shardings = [getattr(argument, "sharding", None) for argument in arguments]
    devices = [] if mesh.empty else list(mesh.devices.flat)
    for sharding in shardings:
        if sharding is not None and not isinstance(
            getattr(sharding, "mesh", None), jax.sharding.AbstractMesh
        ):
            devices = max(devices, list(sharding.device_set), key=len)
    client = (devices or jax.devices())[0].client
    return LoweringContext((backends.platform_of(client),), max(len(devices), 1), dry_run=True)


def _walk(jaxpr: Jaxpr, context: LoweringContext) -> Iterator[Row]:
    for eqn in jaxpr.eqns:
        yield from explain_rows.describe(eqn, context)
        inside = _enter(eqn.params, context) if eqn.primitive.name == "shard_map" else context
        for inner in jaxprs_in_params(eqn.params):
            yield from _walk(inner, inside)


def _enter(params: dict[str, Any], context: LoweringContext) -> LoweringContext:
    """As JAX does when it lowers a `shard_map`."""
    mesh, ambient = params["mesh"], jax.sharding.get_mesh()
    if not isinstance(mesh, Mesh) and not ambient.empty:
        mesh = ambient
    if isinstance(mesh, Mesh):
        platform = backends.platform_of(mesh.devices.flat[0].client)
        context = dataclasses.replace(context, platforms=(platform,))
    return context.within(mesh, params.get("newly_manual_axes") or params["manual_axes"])
