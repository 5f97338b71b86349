"""Trains a Flax NNX transformer with Optax, sharded FSDP x TP by `jit` alone.

The model and its step know nothing of jaxreduce. XLA inserts their collectives, and the one call of
`jr.enable()` in `main` takes them over.
"""

import argparse
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

VOCABULARY = 256
DATA, MODEL = "data", "model"
# A weight is divided along DATA for FSDP, and along MODEL by columns or by rows.
COLUMNS, ROWS = P(DATA, MODEL), P(MODEL, DATA)
SPECS = {"q": COLUMNS, "k": COLUMNS, "v": COLUMNS, "up": COLUMNS, "out": ROWS, "down": ROWS}


@dataclasses.dataclass(frozen=True)
class Shape:
    layers: int = 2
    width: int = 128
    heads: int = 4
    context: int = 64
    batch: int = 8
    dtype: Any = jnp.float32  # of the activations


def by_batch(x: jax.Array, *spec: str | None) -> jax.Array:
    return jax.lax.with_sharding_constraint(x, P(DATA, *spec))


class Block(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        width, self.heads = shape.width, shape.heads
        linear = functools.partial(nnx.Linear, use_bias=False, dtype=shape.dtype, rngs=rngs)
        self.norm_1, self.norm_2 = (nnx.RMSNorm(width, dtype=shape.dtype, rngs=rngs) for _ in "12")
        self.q, self.k, self.v, self.out = (linear(width, width) for _ in "qkvo")
        self.up, self.down = linear(width, 4 * width), linear(4 * width, width)

    def __call__(self, x: jax.Array) -> jax.Array:
        h = self.norm_1(x)
        q, k, v = (
            by_batch(layer(h), None, MODEL).reshape(*x.shape[:2], self.heads, -1)
            for layer in (self.q, self.k, self.v)
        )
        h = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x = by_batch(x + self.out(h.reshape(x.shape)))
        h = by_batch(nnx.gelu(self.up(self.norm_2(x))), None, MODEL)
        return by_batch(x + self.down(h))


class Transformer(nnx.Module):
    def __init__(self, shape: Shape, rngs: nnx.Rngs) -> None:
        self.embed = nnx.Embed(VOCABULARY, shape.width, dtype=shape.dtype, rngs=rngs)
        self.position = nnx.Embed(shape.context, shape.width, dtype=shape.dtype, rngs=rngs)
        self.blocks = nnx.List([Block(shape, rngs) for _ in range(shape.layers)])
        self.norm = nnx.RMSNorm(shape.width, dtype=shape.dtype, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = by_batch(self.embed(tokens) + self.position(jnp.arange(tokens.shape[1])))
        for block in self.blocks:
            x = block(x)
        return self.embed.attend(self.norm(x)).astype(jnp.float32)


def make_mesh(devices: Sequence[Any]) -> Mesh:
    """Tensor parallelism takes two devices of four or more, and FSDP the rest."""
    columns = 2 if len(devices) >= 4 and len(devices) % 2 == 0 else 1
    return Mesh(np.reshape(devices, (-1, columns)), (DATA, MODEL))


def build(shape: Shape, mesh: Mesh) -> tuple[jax.stages.Wrapped, Any]:
    """The jitted step, which runs under `jax.set_mesh(mesh)`, and its first state."""

    def create() -> tuple[Transformer, nnx.Optimizer]:
        model = Transformer(shape, nnx.Rngs(0))
        return model, nnx.Optimizer(model, optax.adamw(3e-3), wrt=nnx.Param)

    def sharding(path: Any, _: Any) -> NamedSharding:
        names = [getattr(key, "key", None) for key in path]
        return NamedSharding(mesh, next((SPECS[name] for name in names if name in SPECS), P()))

    graph, abstract = nnx.split(nnx.eval_shape(create))
    shardings = jax.tree.map_with_path(sharding, abstract)

    def loss_of(model: Transformer, tokens: jax.Array) -> jax.Array:
        logits = model(tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=0, out_shardings=(shardings, None))
    def step(state: Any, tokens: jax.Array) -> tuple[Any, jax.Array]:
        model, optimizer = nnx.merge(graph, state)
        loss, gradients = nnx.value_and_grad(loss_of)(model, tokens)
        optimizer.update(model, gradients)
        return nnx.state((model, optimizer)), loss

    return step, jax.jit(lambda: nnx.state(create()), out_shardings=shardings)()


def make_batch(shape: Shape, mesh: Mesh, seed: int) -> jax.Array:
    """Each row counts upwards from a random byte."""
    starts = np.random.default_rng(seed).integers(VOCABULARY, size=(shape.batch, 1))
    tokens = (starts + np.arange(shape.context + 1)) % VOCABULARY
    return jax.device_put(tokens.astype(np.int32), NamedSharding(mesh, P(DATA)))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--compare", action="store_true", help="time a step beside XLA's")
    args = parser.parse_args(argv)

    jr.enable()
    mesh = make_mesh(jax.devices())
    shape = Shape(batch=4 * mesh.shape[DATA], width=64 * mesh.shape[DATA])
    print(f"{mesh.size} x {jax.devices()[0].device_kind}, as {dict(mesh.shape)}")
    step, state = build(shape, mesh)
    with jax.set_mesh(mesh):
        for number in range(args.steps):
            state, loss = step(state, make_batch(shape, mesh, number))
            if number % 10 == 0 or number == args.steps - 1:
                print(f"step {number}: loss {loss:.3f}")
        tokens = make_batch(shape, mesh, 0)
        print(f"In a step, {jr.explain(step.lower(state, tokens).compile()).summary()}.")
        if args.compare:
            jr.compare(step, state, tokens)


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 4)
    main()
