"""The final loss of two `lax` programs under `swap_psum`, for each value of `where`.

Usage: PYTHONPATH=examples swapped_training.py [STEPS]
"""

import argparse
import collections
import sys
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax
import train
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from transformer import VOCABULARY, Split, Transformer, partition_specs

import jaxreduce as jr

Program = tuple[train.Step, Any]  # a step, and the state that it starts from

MODES: dict[str, dict[str, Any]] = {
    "uncompressed": {},
    "default": {"compression": "q8"},
    "gradients": {"compression": "q8", "where": "gradients"},
    "all": {"compression": "q8", "where": "all"},
}


class SplitInLax(Split):
    def enter(self, x: jax.Array) -> jax.Array:
        return x

    def leave(self, x: jax.Array) -> jax.Array:
        return lax.psum(x, self.axis)


class ConvNet(nn.Module):
    """Predicts the next byte. Its features are far from zero, as raw measurements often are."""

    axis: str | None = None

    @nn.compact
    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = 3 + nn.Dense(64)(jax.nn.one_hot(tokens, VOCABULARY))
        for _ in range(3):
            x = nn.BatchNorm(use_running_average=False, axis_name=self.axis)(x)
            x = nn.Conv(64, (3,), padding="CAUSAL")(nn.relu(x))
        return nn.Dense(VOCABULARY)(x)


def make_mesh(data: int, model: int) -> Mesh:
    return Mesh(
        np.reshape(np.array(jax.devices()[: data * model]), (data, model)), ("data", "model")
    )


def data_parallel(loss_of: Callable[..., jax.Array], mesh: Mesh, specs: Any) -> train.Step:
    step = train.make_step(lambda params, batch: lax.pmean(loss_of(params, batch), "data"))
    return jax.shard_map(step, mesh=mesh, in_specs=(specs, P("data")), out_specs=(specs, P()))


def transformer() -> Program:
    model, state = Transformer(train.SHAPE, SplitInLax("model")), jax.jit(train.initial_state)(0)

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        return train.cross_entropy(model, params, batch)

    return data_parallel(loss_of, make_mesh(2, 2), partition_specs(state, "model")), state


def batch_norm_network() -> Program:
    variables = jax.jit(ConvNet().init)(jax.random.key(0), np.zeros((1, 8), np.int32))

    def loss_of(params: Any, batch: jax.Array) -> jax.Array:
        current = {**variables, "params": params}
        logits, _ = ConvNet("data").apply(current, batch[:, :-1], mutable=["batch_stats"])
        return optax.softmax_cross_entropy(logits, jax.nn.one_hot(batch[:, 1:], VOCABULARY)).mean()

    state = variables["params"], train.OPTIMIZER.init(variables["params"])
    return data_parallel(loss_of, make_mesh(4, 1), P()), state


def run(program: Program, mode: str, steps: int) -> tuple[list[float], collections.Counter[str]]:
    """The losses, and the number of launches with each of `explain`'s reasons."""
    step, state = program
    settings = argparse.Namespace(steps=steps, batch=16, seed=0)
    batches = list(train.batches(train.read_text(None), settings))
    swapped = jax.jit(jr.swap_psum(step, implementation="native", **MODES[mode]))
    reasons = collections.Counter(
        row.reason or "" for row in jr.explain(swapped, state, batches[0])
    )
    state, losses = jax.device_get(state), []
    compiled = swapped.lower(state, batches[0]).compile()
    for batch in batches:
        state, loss = compiled(state, batch)
        losses.append(float(loss))
    return losses, reasons


def main() -> None:
    jax.config.update("jax_num_cpu_devices", 4)
    steps = int(sys.argv[1]) if sys.argv[1:] else 200
    print("| Model | Q8 under | Mean of the last 10 losses | Difference |\n|---|---|---|---|")
    for model in (transformer, batch_norm_network):
        program = model()
        finals = {mode: np.mean(run(program, mode, steps)[0][-10:]) for mode in MODES}
        for mode, final in finals.items():
            change = final / finals["uncompressed"] - 1
            print(f"| {model.__name__} | {mode} | {final:.4f} | {change:+.2%} |")


if __name__ == "__main__":
    main()
