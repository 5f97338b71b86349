"""A decoder like Llama 3. "data" divides the batch and the weights, and "model" the matmuls."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from models.tensors import Tensor, activations, scales

Weights = dict[str, Any]
Cache = tuple[jax.Array, jax.Array]  # a layer's keys and values, as [batch, head, time, feature]

HEADS, FEATURES = P("data", "model"), P("data", None, "model")


@dataclasses.dataclass(frozen=True)
class Llama:
    """The widths are those of Llama 3 8B.

    The vocabulary is a quarter of the real one, so that it does not outweigh a few layers.
    """

    layers: int
    width: int = 4096
    heads: int = 32
    kv_heads: int = 8
    head_width: int = 128
    hidden: int = 14336
    vocabulary: int = 32768
    rope_base: float = 5e5
    normalizes_heads: bool = False
    residual: P = dataclasses.field(default=P("data"))  # how the activations lie between blocks

    def shard(self, parts: int) -> Self:
        """What one of `parts` tensor-parallel ranks computes."""
        names = "heads", "kv_heads", "hidden", "vocabulary"
        if uneven := [name for name in names if getattr(self, name) % parts]:
            raise ValueError(f"{parts} does not divide {uneven[0]}={getattr(self, uneven[0])}")
        divided: dict[str, Any] = {name: getattr(self, name) // parts for name in names}
        return dataclasses.replace(self, **divided)

    def weights(self) -> Weights:
        def heads(count: int) -> Tensor:
            return Tensor((self.width, count, self.head_width), P("data", "model"))

        layer = {
            "attention_norm": scales(self.width),
            "query": heads(self.heads),
            "key": heads(self.kv_heads),
            "value": heads(self.kv_heads),
            "out": Tensor((self.heads, self.head_width, self.width), P("model", None, "data")),
            "mlp_norm": scales(self.width),
            "mlp": self.mlp_weights(),
        }
        if self.normalizes_heads:
            layer |= {"query_norm": scales(self.head_width), "key_norm": scales(self.head_width)}
        return {
            "embedding": activations((self.vocabulary, self.width), P(None, "data")),
            "layers": [layer] * self.layers,
            "norm": scales(self.width),
            "head": Tensor((self.width, self.vocabulary), P("data", "model")),
        }

    def mlp_weights(self) -> Weights:
        up = Tensor((self.width, self.hidden), P("data", "model"))
        return {"gate": up, "up": up, "down": Tensor(up.shape[::-1], P("model", "data"))}

    def cache(self, batch: int, length: int) -> list[tuple[Tensor, Tensor]]:
        entries = activations((batch, self.kv_heads, length, self.head_width), HEADS)
        return [(entries, entries)] * self.layers

    def extend(
        self, cache: list[Cache], weights: Weights, tokens: jax.Array, start: jax.Array
    ) -> tuple[list[Cache], jax.Array]:
        """Writes the tokens to the cache from `start` on. Returns that, and their logits."""
        x, written = self.embed(weights, tokens), []
        for layer, entries in zip(weights["layers"], cache, strict=True):
            x, entries = self.block(layer, x, entries, start)
            written.append(entries)
        return written, self.logits(weights, x)

    def embed(self, weights: Weights, tokens: jax.Array) -> jax.Array:
        x = weights["embedding"].astype(jnp.bfloat16)[tokens]
        return lax.with_sharding_constraint(x, self.residual)

    def logits(self, weights: Weights, x: jax.Array) -> jax.Array:
        y = rms_norm(x, weights["norm"]) @ weights["head"].astype(x.dtype)
        return lax.with_sharding_constraint(y, FEATURES)

    def block(
        self, layer: Weights, x: jax.Array, cache: Cache | None = None, start: jax.Array | int = 0
    ) -> tuple[jax.Array, Cache]:
        layer = jax.tree.map(lambda w: w.astype(x.dtype), layer)
        y, cache = self.attention(layer, rms_norm(x, layer["attention_norm"]), cache, start)
        x += lax.with_sharding_constraint(y, self.residual)
        y = self.mlp(layer["mlp"], rms_norm(x, layer["mlp_norm"]))
        return x + lax.with_sharding_constraint(y, self.residual), cache

    def attention(
        self, layer: Weights, x: jax.Array, cache: Cache | None, start: jax.Array | int
    ) -> tuple[jax.Array, Cache]:
        q, k, v = (
            lax.with_sharding_constraint(jnp.einsum("btd,dhf->bhtf", x, layer[name]), HEADS)
            for name in ("query", "key", "value")
        )
        if self.normalizes_heads:
            q, k = rms_norm(q, layer["query_norm"]), rms_norm(k, layer["key_norm"])
        positions = start + jnp.arange(x.shape[1])
        q, k = rotate(q, positions, self.rope_base), rotate(k, positions, self.rope_base)
        if cache:
            k = lax.dynamic_update_slice_in_dim(cache[0], k, start, axis=2)
            v = lax.dynamic_update_slice_in_dim(cache[1], v, start, axis=2)

        groups = q.reshape(len(q), self.kv_heads, -1, *q.shape[2:])
        scores = jnp.einsum("bhgtf,bhsf->bhgts", groups, k).astype(jnp.float32)
        is_visible = jnp.arange(k.shape[2]) <= positions[:, None]
        shares = jax.nn.softmax(jnp.where(is_visible, scores * self.head_width**-0.5, -1e30))
        y = jnp.einsum("bhgts,bhsf->bhgtf", shares.astype(v.dtype), v).reshape(q.shape)
        y = lax.with_sharding_constraint(y, HEADS)
        return jnp.einsum("bhtf,hfd->btd", y, layer["out"]), (k, v)

    def mlp(self, weights: Weights, x: jax.Array) -> jax.Array:
        gate, up = (lax.with_sharding_constraint(x @ weights[w], FEATURES) for w in ("gate", "up"))
        return (jax.nn.silu(gate) * up) @ weights["down"]


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    y = x.astype(jnp.float32)
    y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + 1e-5)
    return y.astype(x.dtype) * scale.astype(x.dtype)


def rotate(x: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """Rotary position embeddings."""
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    angles = positions[:, None] * base ** -jnp.linspace(0, 1, first.shape[-1], endpoint=False)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    halves = first * cos - second * sin, second * cos + first * sin
    return jnp.concatenate(halves, axis=-1).astype(x.dtype)
