"""Which dtypes the kernels take."""

from typing import Any

import jax.numpy as jnp

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.options import ADDED_IN_FLOAT32, NATIVE_DTYPES
from jaxreduce._src.planning.plans import Fallback

_INTEGERS = tuple(jnp.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8))
_SUMMED = (*ADDED_IN_FLOAT32, jnp.float64, jnp.complex128, *_INTEGERS)
_COMPARED = (*NATIVE_DTYPES, jnp.float64, *_INTEGERS, jnp.bool)


def check(dtype: Any, spec: CollectiveSpec | None = None) -> Fallback | None:
    """Why no kernel of a collective, or else none that computes with floats, takes this dtype."""
    if not spec:
        reason = f"the kernels take float32, float16 and bfloat16, not {dtype}"
        return None if dtype in NATIVE_DTYPES else Fallback(reason)
    if not spec.is_reduction or dtype in (_SUMMED if spec.is_sum else _COMPARED):
        return None
    return Fallback(f"the kernels do not {'sum' if spec.is_sum else 'compare'} {dtype}")
