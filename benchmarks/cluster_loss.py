"""The final loss of examples/train.py, whose data-parallel ranks span hosts, without and with Q8.

Run it with `PYTHONPATH=examples`.
"""

import argparse

import jax
import numpy as np
import posing
import train
from jax.sharding import NamedSharding

import jaxreduce as jr
from jaxreduce._src.tools import tables

SEEDS = range(3)
LAST = 10  # the steps whose losses are averaged


def final_loss(compression: str | None, seed: int, steps: int) -> float:
    mesh, text = train.make_mesh(tensor_parallel=1), train.read_text(None)
    start = jax.device_get(jax.jit(train.initial_state)(seed))
    specs = train.partition_specs(start, "model")
    state = jax.device_put(start, jax.tree.map(lambda spec: NamedSharding(mesh, spec), specs))
    step, losses = jax.jit(train.parallel_step(mesh, specs, compression)), list[float]()
    for batch in train.batches(text, argparse.Namespace(seed=seed, steps=steps, batch=16)):
        shared = jax.device_put(batch, NamedSharding(mesh, jax.P("data")))
        if not losses:
            rows = jr.explain(step, state, shared)
            assert {row.codec for row in rows if row.bytes_between_hosts} == {None, compression}
        state, loss = step(state, shared)
        losses.append(float(loss))
    return float(np.mean(losses[-LAST:]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    posing.add_arguments(parser)
    options = parser.parse_args()
    posing.join(options)
    rows = [
        [codec or "none", *(f"{final_loss(codec, seed, options.steps):.4f}" for seed in SEEDS)]
        for codec in (None, "q8")
    ]
    if jax.process_index() == 0:
        print(tables.format_table(["codec", *(f"seed {seed}" for seed in SEEDS)], rows))


if __name__ == "__main__":
    main()
