"""`async_input_matmul`."""

import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxreduce._src.core import dot_config, primitives
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.core.options import NATIVE_DTYPES
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.runtime import backends


def async_input_matmul(
    a: jax.Array, b: jax.Array, signals: jax.Array, pivot: int = 0, *, column_major_b: bool = False
) -> jax.Array:
    """`a @ b` on one device, while a producer of your own is still writing `a`.

    The producer writes to the buffers of `a` and `signals` behind XLA's back. So pass those arrays
    as they are: anything computed from them is a copy that the producer won't reach. It must not
    need an SM, since the matmul may hold them all; copy engines and other devices don't.

    Args:
      a: `[m, k]`, in `len(signals)` equal chunks of rows.
      b: `[k, n]`, of the same float dtype.
      signals: uint32. Chunk i is read once `signals[i]` is not zero. Lowering them again for the
        next call is up to the producer.
      pivot: the chunk to start with. The later ones follow, wrapping round.
      column_major_b: saves a copy if `b` is the transpose of another array. The result is the same.
    """
    a, b, signals = map(jnp.asarray, (a, b, signals))
    dot_config.check_operands("async_input_matmul", a, b)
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
    sharding = a.sharding.update(spec=jax.sharding.PartitionSpec())
    result = a.update(shape=(a.shape[0], b.shape[1]), sharding=sharding, weak_type=False)
    return primitives.with_varying(result, a.mat.varying | b.mat.varying)


def why_no_kernel(platform: str, a: Any, b: Any, dot: DotConfig) -> str | None:
    device = jax.local_devices()[0]
    if backends.platform_of(device.client) != platform:
        device = jax.local_devices(backend=platform)[0]
    return dot_config.why_no_kernel(device, a, b, dot)


def _lower(
    platform: str, a: jax.Array, b: jax.Array, signals: jax.Array, *, pivot: int, dot: DotConfig
) -> jax.Array:
    backends.load(platform)  # XLA has no way to wait, so there is nothing to fall back to
    if why_no_kernel(platform, a, b, dot) is None:
        return custom_calls.async_input_matmul(a, b, signals, np.int32(pivot), dot)
    return dot(custom_calls.copy_when_raised(a, signals) if a.size else a, b)


def _register(platform: str) -> None:
    def rule(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Any:
        return primitives.lower_untyped(
            ctx, lambda *xs: [_lower(platform, *xs, **params)], operands
        )

    mlir.register_lowering(async_matmul_p, rule, platform)


async_matmul_p = Primitive("jaxreduce_async_input_matmul")
async_matmul_p.def_abstract_eval(_result_type)
_bind = jax.jit(async_matmul_p.bind, static_argnames=["pivot", "dot"], inline=True)
_register("cpu")
_register("cuda")
