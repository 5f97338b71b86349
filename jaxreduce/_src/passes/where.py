"""`where=`: which of a program's transfers a pass compresses."""

import dataclasses
import enum
import functools
from collections.abc import Callable
from typing import Literal

import jax.numpy as jnp
import numpy as np

from jaxreduce._src.core.collectives import COLLECTIVES
from jaxreduce._src.core.log import warn
from jaxreduce._src.core.options import NATIVE_DTYPES, Choice, Compression
from jaxreduce._src.numerics import codecs

_LARGE_BYTES = 1 << 20
_SUMS = [spec.function for spec in COLLECTIVES if spec.is_sum]


@dataclasses.dataclass(frozen=True)
class Transfer:
    """What a function that is passed as `where=` learns about one transfer.

    Attributes:
      operation: "psum", "psum_scatter", "all_gather", "all_to_all", "ragged_all_to_all" or
        "ppermute".
      shape: of one rank's operand.
      dtype: of the operand.
      bytes: the size of that operand. None if its shape is symbolic.
      source: the file and line of the call, or of the operation whose gradient this is.
      is_gradient: whether autodiff inserts the call, or a backward pass computed its operand.
    """

    operation: str
    shape: tuple[int, ...]
    dtype: np.dtype
    bytes: int | None
    source: str
    is_gradient: bool


Where = Literal["gradients", "all"] | Callable[[Transfer], bool] | None


class Role(enum.Enum):
    """What a sum adds up."""

    GRADIENT = "a gradient"
    ACTIVATION = "an activation"
    STATISTIC = "a statistic"
    MOVE = "a gather, which only moves values"
    OWN = "a part of a jaxreduce call, which keeps its options"
    OTHER = "neither a gradient nor an activation"


def validated(where: Where, compression: Compression | None) -> Where:
    """Returns it in a form that can be hashed."""
    if not (where is None or callable(where) or where in ("gradients", "all")):
        raise ValueError(
            f"jaxreduce: {where=} is not accepted. Use None, 'gradients', 'all' or a function."
        )
    if where is not None and not compression:
        warn(f"jaxreduce: {where=} has no effect, because no compression was given.")
    if callable(where) and type(where).__hash__ is None:
        return functools.partial(where)
    return where


def choose(
    where: Where,
    compression: Compression,
    transfer: Transfer,
    role: Role,
    values: int | None,
    *,
    is_forward: bool = False,
) -> Choice:
    """`values` is the length of the shortest array that would be encoded, if that is known.

    `is_forward` says that the codec was given for gathers alone.
    """
    if not jnp.issubdtype(transfer.dtype, jnp.inexact):
        return Choice(None, "not compressed: the values are not floats")
    if role is Role.OWN:
        return Choice(None, f"not compressed: it is {role.value}")
    if is_forward and not callable(where):
        wanted, why = True, "forward_compression was given"
    elif compression == codecs.LOSSLESS and where is None:
        wanted, why = True, "that loses nothing"
    else:
        wanted, why = _ask(where, transfer, role)
    block = codecs.block_size(compression)
    # Losses, norms and counts do not fill a block, and their errors would not average out.
    if not callable(where) and values is not None and values < block:
        wanted, why = False, f"it has fewer than {block} values"
    if wanted and transfer.dtype not in NATIVE_DTYPES:
        warn(
            f"jaxreduce sends {transfer.dtype} values without {compression=}, which "
            "takes float32, float16 or bfloat16. Cast them to have them compressed."
        )
        wanted, why = False, f"the codecs do not take {transfer.dtype}"
    if wanted:
        return Choice(compression, f"compressed: {why}")
    return Choice(None, f"not compressed: {why}")


def _ask(where: Where, transfer: Transfer, role: Role) -> tuple[bool, str]:
    if callable(where):
        wanted = bool(where(transfer))
        return wanted, f"where= returned {wanted}"
    if where == "all":
        return True, "where='all' was given"
    if transfer.operation not in _SUMS or role is Role.MOVE:
        return False, "only where='all' or a function compresses a gather or an exchange"
    if where == "gradients" and role is not Role.GRADIENT:
        return False, "it is not a gradient"
    if role is not Role.OTHER:
        return role is not Role.STATISTIC, f"it is {role.value}"
    if (transfer.bytes or 0) >= _LARGE_BYTES:
        return True, "it has 1 MiB or more"
    return False, f"it is {role.value}, and has less than 1 MiB"
