"""Fast, reproducible collectives for JAX on GPU meshes."""

from jaxreduce._src.ops.collectives.all_reduce import pmean, psum, pvary
from jaxreduce._src.ops.collectives.barrier import barrier
from jaxreduce._src.ops.collectives.exchanges import all_to_all, ppermute
from jaxreduce._src.ops.collectives.extrema import pmax, pmin
from jaxreduce._src.ops.collectives.feedback import (
    FeedbackState,
    psum_with_feedback,
    quantization_error,
)
from jaxreduce._src.ops.collectives.gather_scatter import all_gather, psum_scatter
from jaxreduce._src.ops.collectives.optax_feedback import error_feedback
from jaxreduce._src.ops.collectives.ragged import ragged_all_to_all
from jaxreduce._src.ops.experts.api import Routing, moe_combine, moe_dispatch
from jaxreduce._src.ops.matmul.api import all_gather_matmul, matmul_psum_scatter
from jaxreduce._src.ops.matmul.async_input import async_input_matmul
from jaxreduce._src.ops.matmul.dot_general import all_gather_dot_general, psum_dot_general
from jaxreduce._src.ops.quantize.api import dequantize_fp8, quantize_fp8
from jaxreduce._src.ops.ragged_dot.api import ragged_dot
from jaxreduce._src.ops.rms_norm.api import psum_rms_norm
from jaxreduce._src.passes.hlo.api import disable, enable
from jaxreduce._src.passes.jaxpr.api import swap_psum
from jaxreduce._src.passes.where import Transfer
from jaxreduce._src.runtime.lifecycle import check, release
from jaxreduce._src.tools.compare import Comparison, compare
from jaxreduce._src.tools.explain import Explanation, Row, explain
from jaxreduce._src.version import __version__

__all__ = [
    "Comparison",
    "Explanation",
    "FeedbackState",
    "Routing",
    "Row",
    "Transfer",
    "__version__",
    "all_gather",
    "all_gather_dot_general",
    "all_gather_matmul",
    "all_to_all",
    "async_input_matmul",
    "barrier",
    "check",
    "compare",
    "dequantize_fp8",
    "disable",
    "enable",
    "error_feedback",
    "explain",
    "matmul_psum_scatter",
    "moe_combine",
    "moe_dispatch",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "psum_dot_general",
    "psum_rms_norm",
    "psum_scatter",
    "psum_with_feedback",
    "pvary",
    "quantization_error",
    "quantize_fp8",
    "ragged_all_to_all",
    "ragged_dot",
    "release",
    "swap_psum",
]
