"""Which dtypes the kernels take."""

from typing import Any

from jaxreduce._src.core.collectives import CollectiveSpec
from jaxreduce._src.core.options import NATIVE_DTYPES, REDUCED_DTYPES
from jaxreduce._src.planning.plans import Fallback


def check(dtype: Any, spec: CollectiveSpec | None = None) -> Fallback | None:
    """Why no kernel of a collective, or else none that computes with floats, takes this dtype."""
    if dtype in NATIVE_DTYPES or (spec and (dtype in REDUCED_DTYPES or not spec.is_reduction)):
        return None
    taken = "int32, uint32, " * bool(spec) + "float32, float16 and bfloat16"
    return Fallback(f"the kernels take {taken}, not {dtype}")
