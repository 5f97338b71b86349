"""Runs a collective's operands through its native kernel."""

from typing import Any

import jax

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.numerics import codecs
from jaxreduce._src.planning.plans import Launch
from jaxreduce._src.planning.request import Form


def form_of(spec: CollectiveSpec, options: Options) -> Form:
    """An exchange's kernel takes one array, and so does one-shot's for a large call."""
    is_one_shot = options.algorithm == "one_shot" and "one_shot" in spec.algorithms
    return "packed" if spec.is_exchange or is_one_shot else "arrays"


def emit(spec: CollectiveSpec, xs: Arrays, launch: Launch, origin: Any, **keywords: Any) -> Arrays:
    def call(operands: Arrays) -> Arrays:
        ranks = len(launch.native.groups[0])
        results = [
            jax.ShapeDtypeStruct(spec.result_shape(x.shape, ranks), x.dtype) for x in operands
        ]
        described = custom_calls.describe_collective(
            spec, launch, operands, results, origin, **keywords
        )
        return described.emit(*operands)

    def call_on_one(flat: jax.Array) -> jax.Array:
        return call([packing.pad(flat, custom_calls.vector_length(launch.native, flat.dtype))])[0]

    operands = [in_whole_bytes(x) for x in xs]
    if form_of(spec, launch.options) == "arrays":
        ys = call(operands)
    else:
        lead, block = spec.operand_has_ranks, codecs.block_size(launch.codec)
        ys = packing.map_packed(call_on_one, operands, rank_dimensions=lead, alignment=block)
    return [y.astype(x.dtype) for x, y in zip(xs, ys, strict=True)]


def in_whole_bytes(x: jax.Array) -> jax.Array:
    return x.astype(packing.whole_byte_dtype(x.dtype))
