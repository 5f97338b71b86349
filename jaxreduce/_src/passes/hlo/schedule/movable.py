"""The instructions that are known to do nothing but compute their results from their operands.

Only these move, and only past each other. The rest may wait for another rank or for the host, have
a side effect, or be one end of an asynchronous pair. What XLA adds later is therefore left alone.
"""

from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo.ir import shapes
from jaxreduce._src.passes.hlo.ir.module import Computation
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.passes.hlo.schedule import work

_OPCODES = {
    *("abs", "add", "and", "cbrt", "ceil", "clamp", "compare", "complex", "convert", "divide"),
    *("count-leading-zeros", "floor", "imag", "is-finite", "maximum", "minimum", "multiply"),
    *("negate", "not", "or", "popcnt", "power", "real", "reduce-precision", "remainder", "rsqrt"),
    *("round-nearest-afz", "round-nearest-even", "select", "shift-left", "shift-right-arithmetic"),
    *("shift-right-logical", "sign", "sqrt", "stochastic-convert", "subtract", "xor"),
    *("acos", "acosh", "asin", "asinh", "atan2", "atanh", "cosh", "cosine", "erf", "exponential"),
    *("exponential-minus-one", "log", "log-plus-one", "logistic", "sine", "sinh", "tan", "tanh"),
    *("bitcast-convert", "broadcast", "concatenate", "copy", "dynamic-slice", "gather", "iota"),
    *("dynamic-update-slice", "pad", "reshape", "reverse", "scatter", "slice", "transpose"),
    *("convolution", "dot", "fft", "map", "ragged-dot", "reduce", "reduce-window", "scaled-dot"),
    *("scan", "select-and-scatter", "sort", "topk"),
    *("fusion", "opt-barrier", "partition-id", "replica-id", "tuple"),
}
# The beginnings of the targets of libraries that work on one GPU.
_TARGETS = (
    *("__cublas$", "__cudnn$", "__cub$", "xla.gpu.ext.cub_", "__gpu$TopK", "__gpu$xla.gpu.triton"),
    *("AllocateBuffer", "cu_threefry2x32", "cusolver_"),
    *(PROLOGUE, f"{PREFIX}quantize_", f"{PREFIX}moe_route", f"{PREFIX}ragged_dot"),
)
_HOST_MEMORY = 5


def is_movable(computation: Computation, instruction: Message) -> bool:
    if instruction.opcode in work.FREE:
        return True
    if instruction.opcode == "async-done":  # the wait for a call of ours
        return work.is_our_start(computation, *computation.operands(instruction))
    if instruction.opcode == "custom-call":
        is_known = instruction.custom_call_target.startswith(_TARGETS)
    else:
        is_known = instruction.opcode in _OPCODES
    return (
        is_known
        and not instruction.custom_call_has_side_effect
        and not _touches_host_memory(computation, instruction)
        and all(
            is_movable(callee, x)
            for callee in computation.module.callees(instruction)
            for x in callee.instructions
        )
    )


def _touches_host_memory(computation: Computation, instruction: Message) -> bool:
    return any(
        part.layout.memory_space == _HOST_MEMORY
        for x in (instruction, *computation.operands(instruction))
        for part in shapes.parts(x.shape)
    )
