"""GPT-2 in float32, split over the ranks of one mesh axis as in Megatron-LM.

Each rank has some of the attention heads, of the MLP's columns and of the vocabulary. The only
collective is `psum`: one for the embedding, and two in each block.
"""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

AXIS = "model"
BY_HEAD = P(None, AXIS)  # of keys and values, which are [position, head, feature]

Weights = dict[str, Any]  # by their names in OpenAI's checkpoint
Cache = tuple[jax.Array, jax.Array]  # a block's keys and values


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int = 12
    width: int = 768
    heads: int = 12
    context: int = 1024
    vocabulary: int = 50257
    epsilon: float = 1e-5


def layout(shape: Shape) -> dict[str, tuple[tuple[int, ...], P]]:
    """The shape that each weight has here, and how it is split."""
    width, qkv = shape.width, (3, shape.heads, shape.width // shape.heads)
    replicated = (width,), P()
    block = {
        "ln_1.weight": replicated,
        "ln_1.bias": replicated,
        "attn.c_attn.weight": ((width, *qkv), P(None, None, AXIS)),
        "attn.c_attn.bias": (qkv, P(None, AXIS)),
        "attn.c_proj.weight": ((width, width), P(AXIS)),
        "attn.c_proj.bias": replicated,
        "ln_2.weight": replicated,
        "ln_2.bias": replicated,
        "mlp.c_fc.weight": ((width, 4 * width), P(None, AXIS)),
        "mlp.c_fc.bias": ((4 * width,), P(AXIS)),
        "mlp.c_proj.weight": ((4 * width, width), P(AXIS)),
        "mlp.c_proj.bias": replicated,
    }
    return {
        "wte.weight": ((shape.vocabulary, width), P(AXIS)),
        "wpe.weight": ((shape.context, width), P()),
        **{f"h.{i}.{name}": entry for i in range(shape.layers) for name, entry in block.items()},
        "ln_f.weight": replicated,
        "ln_f.bias": replicated,
    }


def random_weights(shape: Shape) -> Weights:
    random = np.random.default_rng(0)
    weights = {}
    for name, (lengths, _) in layout(shape).items():
        is_gain = "ln_" in name and name.endswith("weight")
        weights[name] = is_gain + shape.width**-0.5 * random.standard_normal(lengths, np.float32)
    return weights


@dataclasses.dataclass(frozen=True)
class Rank:
    """One rank's share of the model, inside `shard_map`."""

    shape: Shape
    compression: Any
    weights: Weights

    def __call__(
        self, tokens: jax.Array, start: jax.Array, caches: list[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        """Its part of the logits after each of `tokens`, which begin at the position `start`."""
        x = self.embed(tokens) + self.weights["wpe.weight"][start + jnp.arange(len(tokens))]
        updated = []
        for i, cache in enumerate(caches):
            h = self.column_parallel(f"h.{i}.attn.c_attn", self.norm(f"h.{i}.ln_1", x))
            h, cache = attend(h, start, cache)
            x += self.row_parallel(f"h.{i}.attn.c_proj", h)
            h = self.column_parallel(f"h.{i}.mlp.c_fc", self.norm(f"h.{i}.ln_2", x))
            x += self.row_parallel(f"h.{i}.mlp.c_proj", jax.nn.gelu(h))
            updated.append(cache)
        return jnp.inner(self.norm("ln_f", x), self.weights["wte.weight"]), updated

    def embed(self, tokens: jax.Array) -> jax.Array:
        table = self.weights["wte.weight"]
        owner, row = jnp.divmod(tokens, len(table))
        own = jnp.where((owner == lax.axis_index(AXIS))[:, None], table[row], 0)
        return jr.psum(own, AXIS, implementation="native")

    def norm(self, name: str, x: jax.Array) -> jax.Array:
        x = jax.nn.standardize(x, variance=x.var(-1, keepdims=True), epsilon=self.shape.epsilon)
        return x * self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    def column_parallel(self, name: str, x: jax.Array) -> jax.Array:
        return jnp.tensordot(x, self.weights[f"{name}.weight"], 1) + self.weights[f"{name}.bias"]

    def row_parallel(self, name: str, x: jax.Array) -> jax.Array:
        part = x @ self.weights[f"{name}.weight"]
        total = jr.psum(part, AXIS, compression=self.compression, implementation="native")
        return total + self.weights[f"{name}.bias"]


def attend(qkv: jax.Array, start: jax.Array, cache: Cache) -> tuple[jax.Array, Cache]:
    queries, new_keys, new_values = jnp.unstack(qkv, axis=1)
    keys = lax.dynamic_update_slice_in_dim(cache[0], new_keys, start, 0)
    values = lax.dynamic_update_slice_in_dim(cache[1], new_values, start, 0)
    visible = jnp.arange(len(keys)) <= start + jnp.arange(len(queries))[:, None]
    heads = jax.nn.dot_product_attention(queries, keys, values, mask=visible)
    return heads.reshape(len(queries), -1), (keys, values)


class Model:
    """The whole model on `devices`. Tokens and logits are on the host."""

    def __init__(
        self, shape: Shape, weights: Weights, devices: Sequence[Any], compression: Any = None
    ) -> None:
        self.shape = shape
        self.mesh = Mesh(np.array(devices), (AXIS,))
        specs = {name: spec for name, (_, spec) in layout(shape).items()}
        padding = (0, -shape.vocabulary % len(devices)), (0, 0)
        weights = weights | {"wte.weight": np.pad(weights["wte.weight"], padding)}
        self.weights = {name: self.place(weights[name], spec) for name, spec in specs.items()}

        @functools.partial(jax.jit, donate_argnums=3)
        @jax.shard_map(
            mesh=self.mesh, in_specs=(specs, P(), P(), BY_HEAD), out_specs=(P(None, AXIS), BY_HEAD)
        )
        def step(weights: Weights, tokens: jax.Array, start: jax.Array, caches: list[Cache]) -> Any:
            with jax.default_matmul_precision("float32"):  # a GPU's default is TensorFloat-32
                return Rank(shape, compression, weights)(tokens, start, caches)

        self.step = step

    def logits(self, tokens: Sequence[int]) -> np.ndarray:
        """The logits after each of `tokens`."""
        return self.feed(tokens, 0, self.empty_caches(len(tokens)))[0]

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[np.ndarray]:
        """The logits of the next `count` tokens, where each token is the likeliest."""
        tokens, start, caches = prompt, 0, self.empty_caches(len(prompt) + count)
        for _ in range(count):
            logits, caches = self.feed(tokens, start, caches)
            yield logits[-1]
            tokens, start = [int(logits[-1].argmax())], start + len(tokens)

    def feed(
        self, tokens: Sequence[int], start: int, caches: list[Cache]
    ) -> tuple[np.ndarray, list[Cache]]:
        logits, caches = self.step(self.weights, np.array(tokens, np.int32), start, caches)
        logits = np.asarray(logits)[:, : self.shape.vocabulary]
        jr.check()
        return logits, caches

    def empty_caches(self, length: int) -> list[Cache]:
        lengths = length, self.shape.heads, self.shape.width // self.shape.heads

        def zeros() -> jax.Array:
            return self.place(np.zeros(lengths, np.float32), BY_HEAD)

        return [(zeros(), zeros()) for _ in range(self.shape.layers)]

    def place(self, x: np.ndarray, spec: P) -> jax.Array:
        return jax.device_put(x, NamedSharding(self.mesh, spec))
