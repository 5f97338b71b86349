"""Emits the steps of a collective whose groups span hosts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.lowering import custom_calls, native
from jaxreduce._src.lowering.custom_calls import CustomCall
from jaxreduce._src.planning.plans import BetweenHosts, Launch, Native, Repack, WithinHosts


def emit(
    spec: CollectiveSpec,
    xs: Arrays,
    launch: Launch,
    groups: ReplicaGroups,
    origin: Any,
    *,
    mean: bool = False,
) -> Arrays:
    """In JAX. passes/hlo/late/levels.py does the same in a compiled program."""
    hierarchy = launch.native.hierarchy
    assert hierarchy
    if not hierarchy.is_flat:
        groups = dataclasses.replace(groups, indices=hierarchy.between_hosts(groups.members))
    values: Arrays = [native.in_whole_bytes(x) for x in xs]
    ranks, dtype = hierarchy.hosts * hierarchy.on_a_host, values[0].dtype
    last = [jax.ShapeDtypeStruct(spec.result_shape(x.shape, ranks), dtype) for x in xs]
    for step in launch.steps:
        if isinstance(step, BetweenHosts):
            keywords = {**step.spec.example_arguments(hierarchy.hosts), **groups.lax_arguments}
            values = [getattr(lax, step.spec.function)(values[0], **keywords)]
            continue
        if isinstance(step, Repack):
            values = [*values, jnp.asarray(step.order, np.int32)]
        results = [step.result] if step.result else last
        values = describe(step, launch, values, results, dtype, origin, mean=mean).emit(*values)
    return [y.astype(x.dtype) for x, y in zip(xs, values, strict=True)]


def describe(
    step: Repack | WithinHosts,
    whole: Launch,
    operands: Sequence[Any],
    results: Sequence[Any],
    dtype: np.dtype,
    origin: Any,
    *,
    mean: bool = False,
) -> CustomCall:
    """`dtype` is that of the whole collective. The last operand of a `Repack` is its order."""
    if isinstance(step, WithinHosts):
        return custom_calls.describe_collective(
            step.spec, step.launch, operands, results, origin, mean=mean
        )
    return custom_calls.describe(
        *(step.name, Native(whole.native.platform), operands, results),
        compression=step.codec or "none",
        range=dtype.name,
        length=np.int64(step.length),
        alignment=np.int32(step.alignment),
        terms=np.int32(step.terms),
        divisor=np.int32(step.divisor if mean else 1),
    )
