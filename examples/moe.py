"""Trains a small Flax mixture of experts on all devices, beside the same model on one device."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn
from jax import lax

import jaxreduce as jr

AXIS = "experts"
WIDTH, HIDDEN, CLASSES, TOP_K = 32, 64, 10, 2


class Experts(nn.Module):
    """Each token goes through its best MLPs. Along `axis`, every rank holds a part of them."""

    count: int
    axis: str | None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        own = self.count // (lax.axis_size(self.axis) if self.axis else 1)
        init = nn.initializers.lecun_normal(batch_axis=0)
        up = self.param("up", init, (own, WIDTH, HIDDEN))
        down = self.param("down", init, (own, HIDDEN, WIDTH))
        scores, experts = lax.top_k(nn.Dense(self.count, name="router")(x), TOP_K)
        weights = nn.softmax(scores)
        if not self.axis:
            hidden = nn.gelu(jnp.einsum("tw,tkwh->tkh", x, up[experts]))
            return jnp.einsum("tkh,tkhw,tk->tw", hidden, down[experts], weights)

        tokens, routing = jr.moe_dispatch(x, experts, self.axis, num_experts=self.count)
        hidden = nn.gelu(jr.ragged_dot(tokens, up, routing.group_sizes))
        outputs = jr.ragged_dot(hidden, down, routing.group_sizes)
        return jr.moe_combine(outputs, weights, routing, self.axis)


class Classifier(nn.Module):
    experts: int
    axis: str | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(2):
            x += Experts(self.experts, self.axis)(nn.RMSNorm()(x))
        return nn.Dense(CLASSES)(x)


def loss_of(model: Classifier, params: Any, x: jax.Array, labels: jax.Array) -> jax.Array:
    logits: Any = model.apply(params, x)
    loss = optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    return jr.pmean(loss, model.axis) if model.axis else loss


def train(loss: Callable[..., jax.Array], params: Any, tokens: int, steps: int) -> Iterator[float]:
    """The labels are a fixed random function of the inputs."""
    optimizer = optax.adam(1e-2)
    teacher = jax.random.normal(jax.random.key(1), (WIDTH, CLASSES))

    @jax.jit
    def step(params: Any, state: Any, x: jax.Array) -> Any:
        value, gradients = jax.value_and_grad(loss)(params, x, jnp.sin(x @ teacher / 4).argmax(-1))
        updates, state = optimizer.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    state = optimizer.init(params)
    for number in range(steps):
        x = jax.random.normal(jax.random.key(2 + number), (tokens, WIDTH))
        params, state, value = step(params, state, x)
        yield float(value)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=min(jax.device_count(), 8))
    parser.add_argument("--steps", type=int, default=40)
    args = parser.parse_args(argv)

    whole, tokens = Classifier(experts=2 * args.ranks), 64 * args.ranks
    params = whole.init(jax.random.key(0), jnp.zeros((1, WIDTH)))
    specs = jax.tree.map(lambda p: jax.P(AXIS) if p.ndim == 3 else jax.P(), params)
    sharded_loss = jax.shard_map(
        functools.partial(loss_of, whole.clone(axis=AXIS)),
        mesh=jax.sharding.Mesh(jax.devices()[: args.ranks], (AXIS,)),
        in_specs=(specs, jax.P(AXIS), jax.P(AXIS)),
        out_specs=jax.P(),
    )
    # The swap takes the sums that JAX inserts for the gradients of the replicated parameters.
    losses = jr.swap_psum(sharded_loss), functools.partial(loss_of, whole)
    with jax.default_matmul_precision("highest"):
        runs = [[*train(loss, params, tokens, args.steps)] for loss in losses]
    for number, (parallel, alone) in [*enumerate(zip(*runs, strict=True))][
        :: max(args.steps // 8, 1)
    ]:
        print(f"step {number:3}: loss {parallel:.5f} on {args.ranks} ranks, {alone:.5f} on one")


if __name__ == "__main__":
    main()
