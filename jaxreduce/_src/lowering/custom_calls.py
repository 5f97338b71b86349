"""The contract of the FFI targets, as plain data. ffi/common/decode.h is its other side."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import lax

from jaxreduce._src import placement_compat
from jaxreduce._src.core.collectives import RAGGED_ALL_TO_ALL, CollectiveSpec
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.planning.plans import Launch, Native
from jaxreduce._src.version import __version__


@dataclasses.dataclass(frozen=True)
class CustomCall:
    """One call of a native kernel.

    If `prologue` is not None, the call takes one more operand: the int32 scalar that the target
    `PROLOGUE` returns when it is called on an int32 zero with these attributes.
    """

    target: str
    operands: Sequence[jax.ShapeDtypeStruct]
    results: Sequence[jax.ShapeDtypeStruct]
    attributes: Mapping[str, Any]
    prologue: Mapping[str, Any] | None

    def emit(self, *operands: jax.Array, **ffi_options: Any) -> Arrays:
        """Traces the call in JAX. `ffi_options` go to `jax.ffi.ffi_call`."""

        def call(*operands: jax.Array) -> Arrays:
            if ffi_options.get("input_output_aliases"):
                operands = (*map(_unfused, operands),)
            if self.prologue is not None:  # XLA merges equal calls only if they have an operand
                prologue = jax.ffi.ffi_call(PROLOGUE, jax.ShapeDtypeStruct((), np.int32))
                operands = (*operands, prologue(np.int32(0), **self.prologue))
            function = jax.ffi.ffi_call(self.target, self.results, **ffi_options)
            return [*map(_unfused, function(*operands, **self.attributes))]

        # In a function with unused calls on empty arrays, XLA takes every FFI call for an untyped
        # one, and finds no handler. So each of ours gets a function of its own. Under `compute_on`,
        # XLA would start a stream from a stream for each operation in there.
        with placement_compat.unplaced():
            return jax.jit(call)(*operands)


def _unfused(x: jax.Array) -> jax.Array:
    """On GPUs, XLA lets a call read a slice of an array and write into one, without copies.

    It then drops the call's aliases, and can let its result overlap its operand. It does not look
    through a barrier that has one array.
    """
    return lax.optimization_barrier(x)


def describe(
    name: str,
    selected: Native,
    operands: Sequence[Any],
    results: Sequence[Any],
    origin: Any = None,
    plan: str | None = None,
    **attributes: Any,
) -> CustomCall:
    """The call of the target `jaxreduce_<name>` on arrays of these types.

    Processes match their calls by a fingerprint of all this. `origin` adds whatever else tells the
    call from similar ones. Its `repr` must be the same in every process. core/programs.py then
    adds the call's number in its program. Only `explain` reads `plan`.
    """
    operands, results = (
        [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in xs] for xs in (operands, results)
    )
    groups: dict[str, Any] = {
        "devices": np.array([device for group in selected.groups for device in group], np.int32),
        "group_sizes": np.array([len(group) for group in selected.groups], np.int32),
        "version": __version__,
    }
    if selected.transport:
        groups["communicator"] = selected.communicator
    if selected.trial:
        groups["timeout"] = np.int32(1000 * selected.trial.timeout)
    types = [(x.shape, x.dtype.name) for x in operands]
    identity = repr((origin, name, types, [*map(str, attributes.values())]))
    attributes |= {"plan": plan} if plan else {}
    return CustomCall(
        PREFIX + name,
        operands,
        results,
        groups | attributes | {"fingerprint": np.uint32(zlib.crc32(identity.encode()))},
        prologue=groups | {"fingerprint": np.uint32(0)} if selected.transport else None,
    )


def describe_launch(
    name: str,
    launch: Launch,
    operands: Sequence[Any],
    results: Sequence[Any],
    origin: Any,
    **attributes: Any,
) -> CustomCall:
    """The same for a call that the planner has chosen a kernel for."""
    selected = launch.native
    assert selected.kernel
    return describe(
        *(name, selected, operands, results, origin, launch.to_json()),
        algorithm=selected.kernel.algorithm,
        protocol=selected.kernel.protocol,
        over_pcie=selected.link == "pcie",
        compression=launch.codec or "none",
        **attributes,
    )


def describe_collective(
    spec: CollectiveSpec,
    launch: Launch,
    operands: Sequence[Any],
    results: Sequence[Any],
    origin: Any = None,
    *,
    mean: bool = False,
    sources: Sequence[int] = (),
    **others: Any,
) -> CustomCall:
    """A collective on any arrays, each with its own result. Those of a sum have one dtype.

    `sources` has the rank that each rank gets its result from: of one group, or of each.
    """
    attributes: dict[str, Any]
    if spec.is_reduction:
        extremum = "max" if spec.reducer == "maximum" else "min"
        attributes = {"mean": mean} if spec.is_sum else {"extremum": extremum}
    else:
        values = operands[:1] if spec is RAGGED_ALL_TO_ALL else operands
        attributes = {"has_nan": all(has_nan(x.dtype) for x in values)}
    if sources:
        devices = sum(map(len, launch.native.groups))
        attributes["sources"] = np.resize(np.array(sources, np.int32), devices)
    return describe_launch(spec.name, launch, operands, results, origin, **attributes, **others)


def vector_length(selected: Native, dtype: np.dtype) -> int:
    """The number of values that the platform's kernels move at once."""
    return max(PLATFORMS[selected.platform].vector_bytes // dtype.itemsize, 1)


def has_nan(dtype: np.dtype) -> bool:
    """Whether a value with all bits set, which a failed kernel leaves, is NaN."""
    value = np.frombuffer(b"\xff" * dtype.itemsize, dtype)
    return bool(jax.dtypes.issubdtype(dtype, np.inexact) and np.isnan(value).all())
