"""Decides in which format a launch sends its values."""

from typing import Any

import jax.numpy as jnp

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.options import LOSSLESS_DTYPES, Choice, Options
from jaxreduce._src.core.topology import Topology
from jaxreduce._src.planning import implementations
from jaxreduce._src.planning.plans import Native
from jaxreduce._src.planning.request import Request

_WORKSPACE_BYTES_PER_RANK = 1 << 20  # every channel then holds a warp's worst case from each
# Between two ranks the codec gains little, and with few bytes its arithmetic costs more than that.
_DEFAULT_FROM_RANKS, _DEFAULT_FROM_BYTES = 4, 4 << 20


def choose(request: Request, selected: Native, topology: Topology, options: Options) -> Choice:
    spec, dtypes = request.spec, {x.dtype for x in request.operands}
    if options.compression_of(spec) == "lossless":
        return _asked(
            spec, options, _why_not_lossless(selected, topology, request.operands[0].dtype)
        )
    if (
        not (options.compression_of(spec) or options.algorithm or request.is_fused)
        and (selected.transport, dtypes) == ("host", {jnp.dtype(jnp.bfloat16)})
        and (spec.is_sum or spec.is_gather)
        and request.ranks >= _DEFAULT_FROM_RANKS
        and request.whole_bytes >= _DEFAULT_FROM_BYTES
        and not _why_not_lossless(selected, topology, jnp.bfloat16)
        and implementations.for_codecs("host").name not in topology.faults
    ):
        return Choice("lossless", "lossless is the default for bfloat16 there")
    return _asked(spec, options, None)


def for_xla(spec: CollectiveSpec, options: Options) -> Choice:
    return _asked(spec, options, "XLA's collectives can't carry a variable length")


def _asked(spec: CollectiveSpec, options: Options, why_not_lossless: str | None) -> Choice:
    if (asked := options.compression_of(spec)) == "lossless" and why_not_lossless:
        return Choice(None, f"sent as plain bytes, because {why_not_lossless}")
    return Choice(asked, options.codec_reason(spec) or "")


def _why_not_lossless(selected: Native, topology: Topology, dtype: Any) -> str | None:
    if dtype not in LOSSLESS_DTYPES:
        return f"the lossless codec takes bfloat16 and float32, not {dtype}"
    if not selected.transport:
        return "the ranks share one memory"
    needed = max(map(len, selected.groups)) * _WORKSPACE_BYTES_PER_RANK
    if topology.workspace_bytes < needed:
        return f"the lossless codec needs JAXREDUCE_WORKSPACE_BYTES={needed} or more"
    return None
