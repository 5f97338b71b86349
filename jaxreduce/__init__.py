"""Fast, reproducible collectives for JAX on GPU meshes."""

from jaxreduce._src.async_matmul import async_input_matmul
from jaxreduce._src.barrier import barrier
from jaxreduce._src.dot_general import all_gather_dot_general, psum_dot_general
from jaxreduce._src.explain import Explanation, Row, explain
from jaxreduce._src.halves import all_gather, psum_scatter
from jaxreduce._src.matmul import all_gather_matmul, matmul_psum_scatter
from jaxreduce._src.norm import psum_rms_norm
from jaxreduce._src.psum import pmean, psum, pvary
from jaxreduce._src.quantize import dequantize_fp8, quantize_fp8
from jaxreduce._src.swap.api import swap_psum
from jaxreduce._src.upkeep import check, release
from jaxreduce._src.version import __version__

__all__ = [
    "Explanation",
    "Row",
    "__version__",
    "all_gather",
    "all_gather_dot_general",
    "all_gather_matmul",
    "async_input_matmul",
    "barrier",
    "check",
    "dequantize_fp8",
    "explain",
    "matmul_psum_scatter",
    "pmean",
    "psum",
    "psum_dot_general",
    "psum_rms_norm",
    "psum_scatter",
    "pvary",
    "quantize_fp8",
    "release",
    "swap_psum",
]
