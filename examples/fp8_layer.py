"""A Flax layer that multiplies in FP8, beside its bfloat16 twin for error and time."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

import jaxreduce as jr


@jax.custom_vjp
def fp8_matmul(x: jax.Array, kernel: jax.Array) -> jax.Array:
    """Each token has a scale, and the kernel has one. Both apply after the product."""
    q, scale = jr.quantize_fp8(x, axis=-1)
    q_kernel, kernel_scale = jr.quantize_fp8(kernel)
    product = jnp.dot(q, q_kernel, preferred_element_type=jnp.float32)
    return (product * scale * kernel_scale).astype(x.dtype)


# The gradient is the plain product's. JAX's own would be rounded to FP8 without a scale.
fp8_matmul.defvjp(
    lambda x, kernel: (fp8_matmul(x, kernel), (x, kernel)),
    lambda operands, cotangent: jax.vjp(jnp.dot, *operands)[1](cotangent),
)


class Dense(nn.Module):
    features: int
    matmul: Callable[[jax.Array, jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        shape = (x.shape[-1], self.features)
        kernel = self.param("kernel", nn.initializers.lecun_normal(), shape, x.dtype)
        return self.matmul(x, kernel)


def milliseconds(function: Callable[..., jax.Array], *args: Any) -> float:
    times = []
    for _ in range(12):
        start = time.perf_counter()
        function(*args).block_until_ready()
        times.append(time.perf_counter() - start)
    return statistics.median(times[2:]) * 1e3


def main() -> None:
    size = 8192 if jax.default_backend() == "gpu" else 512
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=size)
    parser.add_argument("--width", type=int, default=size)
    args = parser.parse_args()

    # Tokens differ widely in size, as activations do.
    random = np.random.default_rng(0)
    values = random.normal(size=(args.tokens, args.width)) * random.lognormal(size=(args.tokens, 1))
    x = jnp.asarray(values, jnp.bfloat16)
    layers = {"bfloat16": Dense(args.width, jnp.dot), "fp8": Dense(args.width, fp8_matmul)}
    params: Any = layers["bfloat16"].init(jax.random.key(0), x)
    exact = jnp.dot(x, params["params"]["kernel"], preferred_element_type=jnp.float32)

    print(f"{args.tokens} tokens of width {args.width} on {jax.devices()[0].device_kind}")
    for name, layer in layers.items():
        apply: Any = jax.jit(layer.apply)
        error = jnp.linalg.norm(apply(params, x) - exact) / jnp.linalg.norm(exact)
        print(f"{name:9} relative error {error:.2%}, {milliseconds(apply, params, x):.3f} ms")


if __name__ == "__main__":
    main()
