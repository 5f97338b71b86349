"""Decides in which format a launch sends its values."""

import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.options import LOSSLESS_DTYPES, Choice, Options
from jaxreduce._src.planning.selection import Native, Selection
from jaxreduce._src.runtime import backends

_WORKSPACE_BYTES_PER_RANK = 1 << 20  # every channel then holds a warp's worst case from each
# Between two ranks the codec gains little, and with few bytes its arithmetic costs more than that.
_DEFAULT_FROM_RANKS, _DEFAULT_FROM_BYTES = 4, 4 << 20


def choose(
    spec: CollectiveSpec, selected: Selection, dtype: np.dtype, options: Options, nbytes: int = 0
) -> Choice:
    """`nbytes` is the larger of a rank's operand and its result, if a default may depend on it."""
    asked, reason = options.compression_of(spec), options.codec_reason(spec) or ""
    if asked == "lossless" and (obstacle := _why_not_lossless(selected, dtype)):
        return Choice(None, f"sent as plain bytes, because {obstacle}")
    if (
        not (asked or options.algorithm)
        and isinstance(selected, Native)
        and (selected.transport, dtype) == ("host", jnp.bfloat16)
        and (spec.is_sum or spec.is_gather)
        and len(selected.groups[0]) >= _DEFAULT_FROM_RANKS
        and nbytes >= _DEFAULT_FROM_BYTES
        and not _why_not_lossless(selected, dtype)
    ):
        return Choice("lossless", "lossless is the default for bfloat16 there")
    return Choice(asked, reason)


def _why_not_lossless(selected: Selection, dtype: np.dtype) -> str | None:
    if not isinstance(selected, Native) or selected.hierarchy:
        return "XLA's collectives can't carry a variable length"
    if dtype not in LOSSLESS_DTYPES:
        return f"the lossless codec takes bfloat16 and float32, not {dtype}"
    if not selected.transport:
        return "the ranks share one memory"
    needed = len(selected.groups[0]) * _WORKSPACE_BYTES_PER_RANK
    if backends.load_gpu(selected.platform).workspace_bytes() < needed:
        return f"the lossless codec needs JAXREDUCE_WORKSPACE_BYTES={needed} or more"
    return None
