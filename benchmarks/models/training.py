"""AdamW on float32 weights. The layers are stacked, scanned, and recomputed for the gradient."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec as P

from models.llama import Llama, Weights
from models.tensors import Tensor

State = dict[str, Any]

# With the usual `eps`, a first update is only the gradient's sign, which rounding can flip.
OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3, eps=1e-3))


def initial_state(model: Llama) -> State:
    weights = jax.tree.map(lambda w: dataclasses.replace(w, dtype=jnp.float32), model.weights())
    weights["layers"] = jax.tree.map(lambda w: w.stacked(model.layers), weights["layers"][0])
    types = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, w.dtype), weights)
    moments = jax.tree.map(lambda w: dataclasses.replace(w, low=0, high=0), weights)
    optimizer = jax.tree.map(
        lambda x: moments if isinstance(x, dict) else Tensor(x.shape, P(), 0, 0, x.dtype),
        jax.eval_shape(OPTIMIZER.init, types),
        is_leaf=lambda x: isinstance(x, dict),
    )
    return {"weights": weights, "optimizer": optimizer}


def loss(model: Llama, weights: Weights, tokens: jax.Array) -> jax.Array:
    """If `tokens` has three dimensions, the first is divided among data-parallel replicas."""
    if tokens.ndim == 3:
        of_a_replica = functools.partial(loss, model, weights)
        return jax.vmap(of_a_replica, spmd_axis_name="replica")(tokens).mean()

    def block(x: jax.Array, layer: Weights) -> tuple[jax.Array, None]:
        return model.block(layer, x)[0], None

    x = model.embed(weights, tokens[:, :-1])
    x, _ = lax.scan(jax.checkpoint(block, prevent_cse=False), x, weights["layers"])
    targets = jax.nn.one_hot(tokens[:, 1:], model.vocabulary)
    return optax.softmax_cross_entropy(model.logits(weights, x).astype(jnp.float32), targets).mean()


def train(model: Llama, state: State, tokens: jax.Array) -> tuple[State, jax.Array]:
    value, gradients = jax.value_and_grad(loss, argnums=1)(model, state["weights"], tokens)
    updates, optimizer = OPTIMIZER.update(gradients, state["optimizer"], state["weights"])
    weights = optax.apply_updates(state["weights"], updates)
    return {"weights": weights, "optimizer": optimizer}, value
