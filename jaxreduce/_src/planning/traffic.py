"""The bytes that one rank sends, without padding."""

from collections.abc import Sequence
from typing import Any

from jaxreduce._src.core import packing
from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.numerics import codecs


def bytes_sent(
    spec: CollectiveSpec, xs: Sequence[Any], ranks: int, algorithm: str | None, codec: str | None
) -> int | None:
    """None if a shape is symbolic."""
    if not isinstance(packing.nbytes(xs), int):
        return None
    size = encoded_bytes(xs, codec)
    is_one_shot = algorithm == "one_shot" and spec.is_reduction
    return round(size * (ranks - 1) if is_one_shot else spec.bytes_sent(size, ranks))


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
