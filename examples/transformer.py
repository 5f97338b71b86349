"""A small byte-level transformer whose layers are split over the ranks of one mesh axis.

Attention heads and MLP columns are divided among the ranks, as in Megatron-LM. Each half of a
block starts with `pvary` and ends with `psum`: one all-reduce forward, and one backward.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

VOCABULARY = 256


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int = 2
    width: int = 128
    heads: int = 8
    context: int = 64


@dataclasses.dataclass(frozen=True)
class Split:
    """The mesh axis that the layers are split over. Without one, the model is plain Flax."""

    axis: str | None = None

    def share(self, total: int) -> int:
        return total // jax.lax.axis_size(self.axis) if self.axis else total

    def enter(self, x: jax.Array) -> jax.Array:
        return jr.pvary(x, self.axis) if self.axis else x

    def leave(self, x: jax.Array) -> jax.Array:
        return jr.psum(x, self.axis) if self.axis else x


class Block(nn.Module):
    shape: Shape
    split: Split

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        width, split = self.shape.width, self.split
        heads = (split.share(self.shape.heads), width // self.shape.heads)

        h = split.enter(nn.LayerNorm()(x))
        q, k, v = (nn.DenseGeneral(heads, use_bias=False, name=name)(h) for name in "qkv")
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += split.leave(nn.DenseGeneral(width, axis=(-2, -1), use_bias=False, name="out")(h))

        h = split.enter(nn.LayerNorm()(x))
        h = nn.gelu(nn.Dense(split.share(4 * width), use_bias=False, name="up")(h))
        return x + split.leave(nn.Dense(width, use_bias=False, name="down")(h))


class Transformer(nn.Module):
    shape: Shape
    split: Split = Split()

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        width, context = self.shape.width, self.shape.context
        # A product, because the gradient of a gather is a scatter, which GPUs add up in any order.
        x = nn.Dense(width, use_bias=False, name="embed")(jax.nn.one_hot(tokens, VOCABULARY))
        x += self.param("position", nn.initializers.normal(0.02), (context, width), jnp.float32)
        for _ in range(self.shape.layers):
            x = Block(self.shape, self.split)(x)
        return nn.Dense(VOCABULARY, name="logits")(nn.LayerNorm()(x))


def partition_specs(tree: Any, axis: str) -> Any:
    """How parameters, and an optimizer's copies of them, are split over `axis`."""
    columns, rows = P(None, axis), P(axis)
    by_layer = {"q": columns, "k": columns, "v": columns, "up": columns, "out": rows, "down": rows}

    def spec(path: Any, _: Any) -> P:
        names = [getattr(key, "key", None) for key in path]
        return next((by_layer[name] for name in names if name in by_layer), P())

    return jax.tree.map_with_path(spec, tree)
