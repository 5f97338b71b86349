"""Solves Poisson's equation by conjugate gradients in float64, on a grid whose rows are sharded."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxreduce as jr

State = tuple[jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]


def laplacian(u: jax.Array) -> jax.Array:
    """Its negative, with zeros around the grid. XLA fetches the neighbours' rows by permutes."""
    down, up = jnp.pad(u[:-1], ((1, 0), (0, 0))), jnp.pad(u[1:], ((0, 1), (0, 0)))
    right, left = jnp.pad(u[:, :-1], ((0, 0), (1, 0))), jnp.pad(u[:, 1:], ((0, 0), (0, 1)))
    return 4 * u - down - up - right - left


@jax.jit
def solve(b: jax.Array, tolerance: float = 1e-10) -> tuple[jax.Array, jax.Array]:
    """Returns the solution and the number of iterations. Each has two sums over all devices."""
    start = jnp.sum(b * b)

    def is_far(state: State) -> jax.Array:
        *_, squares, count = state
        return (squares > tolerance**2 * start) & (count < b.size)

    def iterate(state: State) -> State:
        x, residual, direction, squares, count = state
        image = laplacian(direction)
        step = squares / jnp.sum(direction * image)
        x, residual = x + step * direction, residual - step * image
        fewer = jnp.sum(residual * residual)
        return x, residual, residual + fewer / squares * direction, fewer, count + 1

    x, *_, count = lax.while_loop(is_far, iterate, (jnp.zeros_like(b), b, b, start, jnp.int32(0)))
    return x, count


def sources(size: int) -> jax.Array:
    mesh = jax.make_mesh((jax.device_count(),), ("rows",), (jax.sharding.AxisType.Auto,))
    values = np.random.default_rng(0).standard_normal((size, size))
    return jax.device_put(values, jax.NamedSharding(mesh, jax.P("rows")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=32, help="of the grid, on each device")
    args = parser.parse_args()

    with jax.enable_x64(), jr.enable(deterministic=True):
        b = sources(args.rows * jax.device_count())
        compiled = solve.lower(b).compile()
        print(jr.explain(compiled))
        x, count = compiled(b)
        error = jnp.linalg.norm(laplacian(x) - b) / jnp.linalg.norm(b)
        print(f"After {count} iterations, the relative residual is {error:.1e}.")


if __name__ == "__main__":
    main()
