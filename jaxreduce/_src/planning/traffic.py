"""The bytes that one rank sends, without padding."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import REDUCE_SCATTER, CollectiveSpec
from jaxreduce._src.core.hierarchy import Hierarchy
from jaxreduce._src.numerics import codecs


def bytes_sent(
    spec: CollectiveSpec,
    xs: Sequence[Any],
    ranks: int,
    algorithm: str | None,
    codec: str | None,
    hierarchy: Hierarchy | None = None,
) -> tuple[int | None, int]:
    """All of them, and those between hosts. The first is None if a shape is symbolic."""
    if not isinstance(packing.nbytes(xs), int):
        return None, 0
    if hierarchy:
        within, between = _in_two_levels(spec, hierarchy, xs, codec)
        return round(within + between), round(between)
    size = encoded_bytes(xs, codec)
    is_one_shot = algorithm == "one_shot" and spec.is_reduction
    return round(size * (ranks - 1) if is_one_shot else spec.bytes_sent(size, ranks)), 0


def encoded_bytes(xs: Sequence[Any], compression: str | None) -> float:
    """The lossless codec counts as plain bytes, because its size depends on the values."""
    if not (codec := codecs.lossy(compression)):
        return packing.nbytes(xs)
    return sum(x.size for x in xs) * codec.wire_bytes / codec.block


def rows_routed(operation: str, table: Sequence[int]) -> float:
    """The rows that a rank's dispatch or combine sends to its peers, if the routing is uniform."""
    ranks, tokens, top_k = table
    to_one_peer = 1 - (1 - 1 / ranks) ** top_k if operation == "moe_dispatch" else top_k / ranks
    return tokens * to_one_peer * (ranks - 1)


def _in_two_levels(
    spec: CollectiveSpec, hierarchy: Hierarchy, xs: Sequence[Any], codec: str | None
) -> tuple[float, float]:
    hosts, on_host = np.shape(hierarchy.ranks)
    size = packing.nbytes(xs)
    if not spec.is_reduction:  # a gather starts between the hosts, and grows
        between = encoded_bytes(xs, codec)
        return spec.bytes_sent(size * hosts, on_host), spec.bytes_sent(between, hosts)
    wide = [jax.ShapeDtypeStruct(x.shape, partial_sum_dtype(x.dtype)) for x in xs]
    of_widening = REDUCE_SCATTER.bytes_sent(packing.nbytes(wide) - size, on_host)
    between = encoded_bytes(wide, codec) / on_host
    return spec.bytes_sent(size, on_host) + of_widening, spec.bytes_sent(between, hosts)


def partial_sum_dtype(dtype: Any) -> Any:
    """In float16, the sum of some ranks could overflow although that of all would not."""
    return jnp.float32 if dtype == jnp.float16 else dtype
