"""The codecs that `compression` can name. cpp/core/codecs/registry.h lists the same ones."""

from jaxreduce._src.numerics.codecs.base import Codec
from jaxreduce._src.numerics.codecs.block_int import BlockInt

CODECS: dict[str, Codec] = {
    "q8": BlockInt(bits=8, tolerance=0.02),
    "q6": BlockInt(bits=6, tolerance=0.07),
    "q4": BlockInt(bits=4, tolerance=0.25),
}


def block_size(compression: str | None) -> int:
    """How many values are encoded together. Whatever must not share a block is padded to this."""
    return CODECS[compression].block if compression else 1
