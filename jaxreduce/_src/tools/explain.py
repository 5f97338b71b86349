"""`explain`: finds a function's calls, and prints their plans as a table."""

import dataclasses
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import Jaxpr, jaxprs_in_params
from jax.interpreters import partial_eval as pe
from jax.sharding import Mesh

from jaxreduce._src.core import jaxprs
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.passes.hlo import settings
from jaxreduce._src.passes.jaxpr import branches, layouts, nnx_state
from jaxreduce._src.runtime import backends
from jaxreduce._src.tools import explain_compiled, explain_rows, tables
from jaxreduce._src.tools.explain_rows import Row

# The columns that are left out if they are empty, and their headings.
_RARE = {"fused": "fused", "microseconds": "native us", "xla_microseconds": "XLA us"}


class Explanation(tuple[Row, ...]):
    """A tuple of `Row`s in the order of the program. It prints as a table."""

    @property
    def total_bytes(self) -> int:
        """What one rank sends in a run. A call whose count is unknown is counted once."""
        return sum((row.bytes_sent or 0) * runs(row) for row in self)

    @property
    def native_bytes(self) -> int:
        """The part of `total_bytes` that native kernels send."""
        native = [row for row in self if row.implementation.startswith("native")]
        return sum(((x.bytes_sent or 0) - x.bytes_between_hosts) * runs(x) for x in native)

    @property
    def share(self) -> float:
        """The fraction of `total_bytes` that native kernels send. It is 0 if nothing is sent."""
        return self.native_bytes / (self.total_bytes or 1)

    def summary(self) -> str:
        """The total and the share, in words, and how many of the ragged matmuls are ours."""
        ours, total = count_ragged_dots(self)
        share = describe_share(self.native_bytes, self.total_bytes)
        if not total:
            return share
        matmuls = describe_ragged_dots(ours, total)
        return f"{share}, and {matmuls}" if self.total_bytes else matmuls

    def __repr__(self) -> str:
        if not self:
            return (
                "No calls. Only a compiled program lists the collectives that XLA inserts for "
                "automatic sharding."
            )
        rows = [dataclasses.asdict(row) | {"fused": ", ".join(row.fused) or None} for row in self]
        names = [name for name in rows[0] if name not in ("reason", "bytes_between_hosts", *_RARE)]
        names += [name for name in _RARE if any(row[name] for row in rows)]
        names += ["reason"]  # the long text comes last
        header = [_RARE.get(name, name.replace("_", " ")) for name in names]
        table = tables.format_table(header, [[row[name] for name in names] for row in rows])
        return f"{table}\nIn a run, {self.summary()}."


def runs(row: Row) -> int:
    return 1 if row.count is None else row.count


def describe_share(native_bytes: int, total_bytes: int) -> str:
    share = percent(native_bytes, total_bytes)
    return f"native kernels send {share} of a rank's {total_bytes:,} bytes"


def count_ragged_dots(rows: Sequence[Row]) -> tuple[int, int]:
    """Ours and all, in a run. Only ours have an algorithm."""
    found = [row for row in rows if row.operation == "ragged_dot"]
    return sum(runs(row) for row in found if row.algorithm), sum(map(runs, found))


def describe_ragged_dots(ours: int, total: int) -> str:
    return f"jaxreduce runs {ours:,} of {total:,} ragged matmul(s)"


def percent(part: int, whole: int) -> str:
    """It rounds down, so that 100% means all."""
    return f"{part * 1000 // (whole or 1) / 10:g}%"


def explain(fn: Any, /, *args: Any, **kwargs: Any) -> Explanation:
    """Lists each call in `fn(*args, **kwargs)` with the kernel that will run, or why none will.

    The list has jaxreduce's calls, including those that autodiff adds, and the remaining `lax`
    collectives and ragged matmuls. `fn` is traced but not run, so a `jax.ShapeDtypeStruct` can
    replace an array. If `fn` has static numbers among its arguments, pass it jitted. It can also
    come from `pmap`, `nnx.jit` or `eqx.filter_jit`, and can update NNX arguments in place.

    `explain(fn.lower(*args).compile())` lists every collective of the compiled program, including
    those that XLA has inserted. Use that form to see what `enable` has done.
    """
    if executable := _executable_of(fn):
        if args or kwargs:
            raise TypeError("jaxreduce.explain takes no arguments for a compiled program.")
        return Explanation(explain_compiled.rows(executable))
    traced = _trace(fn, args, kwargs)
    jaxpr = traced.lojax.jaxpr.jaxpr
    used, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    rows = _walk(branches.leave_divergent(used), _context(jax.tree.leaves((args, kwargs))))
    return Explanation(map(_as_enabled, rows) if settings.current.value else rows)


def _executable_of(program: Any) -> Any:
    """NNX and Equinox wrap JAX's stages in their own."""
    if isinstance(getattr(program, "lowered", program), jax.stages.Lowered):
        program = program.compile()
    compiled = getattr(program, "compiled", program)
    return compiled.runtime_executable() if isinstance(compiled, jax.stages.Compiled) else None


def _as_enabled(row: Row) -> Row:
    advice = "enable decides when it is compiled, so explain the compiled program"
    return dataclasses.replace(row, reason=advice) if row.implementation == "lax" else row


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
            for row in _walk(inner, inside):
                yield dataclasses.replace(row, count=jaxprs.repeated(row.count, eqn))


def _enter(params: dict[str, Any], context: LoweringContext) -> LoweringContext:
    """As JAX does when it lowers a `shard_map`."""
    mesh, ambient = params["mesh"], jax.sharding.get_mesh()
    if not isinstance(mesh, Mesh) and not ambient.empty:
        mesh = ambient
    if isinstance(mesh, Mesh):
        platform = backends.platform_of(mesh.devices.flat[0].client)
        context = dataclasses.replace(context, platforms=(platform,))
    return context.within(mesh, params.get("newly_manual_axes") or params["manual_axes"])
