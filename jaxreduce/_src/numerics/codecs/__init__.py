"""The codecs that `compression` can name. cpp/core/codecs/registry.h lists the same ones."""

from collections.abc import Iterable

from jaxreduce._src.numerics.codecs.base import Codec
from jaxreduce._src.numerics.codecs.block_fp8 import BlockFp8
from jaxreduce._src.numerics.codecs.block_int import BlockInt
from jaxreduce._src.numerics.codecs.rotated import Rotated

CODECS: dict[str, Codec] = {
    "q8": BlockInt(bits=8, tolerance=0.02),
    "q6": BlockInt(bits=6, tolerance=0.07),
    "q4": BlockInt(bits=4, tolerance=0.25),
    "fp8": BlockFp8(tolerance=0.07),
    "q4x": Rotated(tolerance=0.2),
}

# This one changes no value, so it needs no twin. Only the GPU's kernels know its format.
LOSSLESS = "lossless"
_LOSSLESS_BLOCK = 32


def lossy(compression: str | None) -> Codec | None:
    return CODECS.get(compression or "")


def coarsest(compressions: Iterable[str]) -> str | None:
    """None if none of them loses anything."""
    return max(filter(lossy, compressions), key=lambda x: CODECS[x].tolerance, default=None)


def block_size(compression: str | None) -> int:
    """How many values are encoded together. Whatever must not share a block is padded to this."""
    if compression == LOSSLESS:
        return _LOSSLESS_BLOCK
    return CODECS[compression].block if compression else 1
