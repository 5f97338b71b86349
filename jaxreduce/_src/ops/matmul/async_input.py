"""`async_input_matmul`."""

import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive

from jaxreduce._src import compiler_compat
from jaxreduce._src.core import primitives
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.lowering_context import LoweringContext
from jaxreduce._src.core.options import NATIVE_DTYPES, Options
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.ops.matmul import support
from jaxreduce._src.planning.plans import Launch, Native, Plan
from jaxreduce._src.runtime import backends


def async_input_matmul(
    a: jax.Array, b: jax.Array, signals: jax.Array, pivot: int = 0, *, column_major_b: bool = False
) -> jax.Array:
    """`a @ b` on one device, while a producer of your own is still writing `a`.

    The producer writes to the buffers of `a` and `signals` without XLA's knowledge. Pass those
    arrays unchanged, because anything computed from them is a copy that the producer does not
    write to. The producer must not need an SM, because the matmul may occupy all of them. Copy
    engines and other devices need none.

    Args:
      a: `[m, k]`, in `len(signals)` equal chunks of rows.
      b: `[k, n]`, of the same float dtype.
      signals: uint32. Chunk i is read once `signals[i]` is not zero. The producer must reset them
        before the next call.
      pivot: the chunk to start with. The later ones follow, wrapping round.
      column_major_b: saves a copy if `b` is the transpose of another array. The result is the same.
    """
    a, b, signals = map(jnp.asarray, (a, b, signals))
    support.check_operands("async_input_matmul", a, b)
    if a.dtype not in NATIVE_DTYPES or signals.dtype != jnp.uint32:
        raise TypeError(
            "jaxreduce.async_input_matmul takes float32, float16 or bfloat16 operands and uint32 "
            f"signals, not {a.dtype} and {signals.dtype}."
        )
    if a.ndim != 2 or signals.ndim != 1 or signals.size == 0 or len(a) % signals.size:
        raise ValueError(
            "jaxreduce.async_input_matmul needs a matrix whose rows divide equally among a vector "
            f"of signals. Got the shapes {a.shape} and {signals.shape}."
        )
    if not 0 <= operator.index(pivot) < signals.size:
        raise ValueError(
            f"jaxreduce.async_input_matmul: {pivot=} is not a chunk. Use 0 to {signals.size - 1}."
        )
    dot = DotConfig(a.dtype, column_major=column_major_b)
    return _bind(a, b, signals, pivot=operator.index(pivot), dot=dot)


def _result_type(a: Any, b: Any, signals: Any, **_: Any) -> Any:
    compiler_compat.install_hooks()
    sharding = a.sharding.update(spec=jax.sharding.PartitionSpec())
    result = a.update(shape=(a.shape[0], b.shape[1]), sharding=sharding, weak_type=False)
    return primitives.with_varying(result, a.mat.varying | b.mat.varying)


def _plan(context: LoweringContext, xs: Sequence[Any], *, dot: DotConfig, **_: Any) -> Plan:
    platform, device = context.platforms[0], jax.local_devices()[0]
    if backends.platform_of(device.client) != platform:
        device = jax.local_devices(backend=platform)[0]
    backends.load(platform)  # XLA cannot wait for a signal, so there is no fallback
    backends.ensure_started(device.client)
    reason = support.why_no_kernel([device], xs[0], xs[1], dot)
    return Plan([Launch(Native(platform), Options(), range(3))], unfused=reason)


def _lower(_: LoweringContext, plan: Plan, xs: Arrays, *, pivot: int, dot: DotConfig) -> Arrays:
    (a, b, signals), selected = xs, plan.launches[0].accept()
    assert selected
    if plan.unfused:
        if a.size:
            call = custom_calls.describe("copy_when_raised", selected, [a, signals], [a])
            (a,) = call.emit(a, signals)
        return [dot(a, b)]
    call = custom_calls.describe(
        "async_input_matmul",
        selected,
        xs,
        [jax.ShapeDtypeStruct((len(a), b.shape[1]), a.dtype)],
        column_major_b=dot.column_major,
        pivot=np.int32(pivot),
    )
    return call.emit(*xs, input_layouts=support.input_layouts(dot))


async_matmul_p = Primitive("jaxreduce_async_input_matmul")
async_matmul_p.def_abstract_eval(_result_type)
_bind = jax.jit(async_matmul_p.bind, static_argnames=["pivot", "dot"], inline=True)
for _platform in PLATFORMS:
    primitives.register_lowering(async_matmul_p, _plan, _lower, _platform)
