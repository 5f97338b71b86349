"""A float64 solver and a complex128 Monte Carlo step, under `jr.enable` and without it.

The solver is that of examples/solver.py. The step is NetKet's: it samples a restricted Boltzmann
machine for an Ising chain in a transverse field, and takes a step of stochastic reconfiguration.
"""

import argparse
import functools
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import loops
import numpy as np
from jax import lax
from jax.scipy.sparse.linalg import cg

import jaxreduce as jr

SOLVER = runpy.run_path(str(Path(__file__).parents[1] / "examples/solver.py"))
FIELD, LEARNING_RATE, SHIFT, SOLVER_STEPS = 1.0, 0.01, 0.01, 16

Weights = dict[str, jax.Array]


def angles(weights: Weights, spins: jax.Array) -> jax.Array:
    return (spins[..., None] * weights["couplings"]).sum(-2) + weights["biases"]


def log_amplitude(weights: Weights, spins: jax.Array) -> jax.Array:
    return jnp.log(jnp.cosh(angles(weights, spins))).sum(-1)


def sweep(weights: Weights, spins: jax.Array, luck: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each chain tries to flip each spin. Also returns which of those flips were accepted."""

    def turn(spins: jax.Array, site: jax.Array) -> tuple[jax.Array, jax.Array]:
        flipped = spins.at[:, site].multiply(-1)
        gain = 2 * (log_amplitude(weights, flipped) - log_amplitude(weights, spins)).real
        accepted = jnp.log(luck[:, site]) < gain
        return jnp.where(accepted[:, None], flipped, spins), accepted

    return lax.scan(turn, spins, jnp.arange(spins.shape[1]))


def local_energies(weights: Weights, spins: jax.Array) -> jax.Array:
    flipped = spins[:, None] * (1 - 2 * jnp.eye(spins.shape[1]))
    ratios = jnp.exp(log_amplitude(weights, flipped) - log_amplitude(weights, spins)[:, None])
    return -(spins * jnp.roll(spins, 1, 1)).sum(1) - FIELD * ratios.sum(1)


@jax.jit
def monte_carlo_step(weights: Weights, spins: jax.Array, luck: jax.Array) -> Any:
    """The chains are sharded, so each mean over them is a sum over the devices."""
    spins, accepted = sweep(weights, spins, luck)
    energies = local_energies(weights, spins)
    slopes = jnp.tanh(angles(weights, spins))
    jacobian = jnp.hstack([(spins[..., None] * slopes[:, None]).reshape(len(spins), -1), slopes])
    jacobian -= jacobian.mean(0)

    def pull_back(values: jax.Array) -> jax.Array:
        return (jacobian.conj() * values[:, None]).mean(0)

    def metric(x: jax.Array) -> jax.Array:
        return pull_back((jacobian * x).sum(1)) + SHIFT * x

    change, _ = cg(metric, pull_back(energies - energies.mean()), tol=0, maxiter=SOLVER_STEPS)
    of_couplings, of_biases = jnp.split(LEARNING_RATE * change, [weights["couplings"].size])
    weights = {
        "couplings": weights["couplings"] - of_couplings.reshape(weights["couplings"].shape),
        "biases": weights["biases"] - of_biases,
    }
    return weights, energies.mean(), energies.var(), accepted.sum(), jnp.isfinite(energies).all()


def monte_carlo_arguments(sites: int, chains: int) -> tuple[Any, ...]:
    mesh = jax.make_mesh((jax.device_count(),), ("chains",), (jax.sharding.AxisType.Auto,))
    random = np.random.default_rng(0)

    def small(*shape: int) -> np.ndarray:
        return random.normal(0, 0.05, shape) + 1j * random.normal(0, 0.05, shape)

    weights = {"couplings": small(sites, sites), "biases": small(sites)}
    spins, luck = random.choice([-1.0, 1.0], (chains, sites)), random.random((chains, sites))
    whole, sharded = (jax.NamedSharding(mesh, spec) for spec in (jax.P(), jax.P("chains")))
    return jax.device_put((weights, spins, luck), (whole, sharded, sharded))


def compare(name: str, function: Any, args: tuple[Any, ...], turns: Callable[[Any], int]) -> None:
    """`turns` gives the number of iterations from the results. Ours runs first, as XLA may hang."""
    lowered = function.lower(*args)
    with jr.enable():
        ours = lowered.compile()
    rows = jr.explain(ours)
    native = sum(row.implementation == "native" for row in rows)
    print(f"{name}: {native} of {len(rows)} calls are native.", flush=True)

    def microseconds(*versions: Any) -> list[float]:
        seconds = loops.seconds_in_a_loop([functools.partial(f, *args) for f in versions])
        return [1e6 * s / turns(f(*args)) for s, f in zip(seconds, versions, strict=True)]

    print(f"  Alone, an iteration takes {microseconds(ours)[0]:.1f} us.", flush=True)
    theirs = lowered.compile()
    for x, y in zip(*(jax.tree.leaves(f(*args)) for f in (ours, theirs)), strict=True):
        # The order of a sum can change the number of iterations a little.
        x, y, tolerance = np.asarray(x) * 1, np.asarray(y) * 1, 0.01 if x.dtype == "i4" else 1e-7
        assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(y), (x, y)
    before, after = microseconds(theirs, ours)
    print(
        f"  In turns: XLA {before:.1f} us, ours {after:.1f} us, {before / after:.2f}x", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="sizes for CPU devices")
    rows, sites, chains = (4, 4, 8) if parser.parse_args().tiny else (64, 16, 256)
    ranks = jax.device_count()
    print(f"jax {jax.__version__}; {ranks} x {jax.devices()[0].device_kind}", flush=True)
    size = rows * ranks
    compare(
        f"Conjugate gradients on {size} x {size} float64 values",
        SOLVER["solve"],
        (SOLVER["sources"](size),),
        lambda results: int(results[1]),
    )
    compare(
        f"A complex128 Monte Carlo step of {chains * ranks} chains of {sites} spins",
        monte_carlo_step,
        monte_carlo_arguments(sites, chains * ranks),
        lambda _: 1,
    )


if __name__ == "__main__":
    with jax.enable_x64():
        main()
