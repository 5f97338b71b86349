"""Routings for a ragged matmul, and a check of it with both its gradients."""

import jax
import numpy as np
import oracle
from harness import integers, native_calls

from jaxreduce._src.planning import ragged_dots


def let_small_tiles_win(monkeypatch):
    """Only the arithmetic counts then, so a test's shapes get tiles if they have many groups."""
    for name in ("_CPU", "_GPU"):
        monkeypatch.setattr(ragged_dots, name, ragged_dots._Costs(value=0, operation=0))


def routings(m, groups, seed=0):
    """The sizes of the groups, by name."""
    random, last = np.random.default_rng(seed), np.arange(groups) == groups - 1
    skewed = random.permutation(1 / np.arange(1, groups + 1) ** 1.5)
    found = {
        "even": random.multinomial(m, np.ones(groups) / groups),
        "skewed": random.multinomial(m, skewed / skewed.sum()),
        "sparse": random.multinomial(m // 2, random.dirichlet(np.full(groups, 0.1))),
        "single rows": np.arange(groups) < m,
        "one has all": last * m,
        "none": 0 * last,
        "too many": random.integers(0, 3 * m // groups + 2, groups),
        "negative": random.integers(-m // groups - 2, 2 * m // groups + 2, groups),
        "huge": random.choice([-(2**31), 1, 2**31 - 1], groups),
    }
    return {name: sizes.astype(np.int32) for name, sizes in found.items()}


def with_gradients(multiply):
    def run(lhs, rhs, sizes, cotangent):
        result, backward = jax.vjp(lambda *pair: multiply(*pair, sizes), lhs, rhs)
        return result, *backward(cotangent)

    return run


def operands(m, groups, k, n, dtype, result=None):
    """The arguments of `with_gradients`."""
    lhs, rhs = integers((m, k), dtype, 1), integers((groups, k, n), dtype, 2)
    return lhs, rhs, routings(m, groups)["even"], integers((m, n), result or dtype, 3)


def assert_exact(results, lhs, rhs, sizes, cotangent, name=""):
    """Sums of small integers are exact in float32, so a single wrong term fails."""
    gradients = oracle.ragged_dot_gradients(lhs, rhs, sizes, cotangent)
    for actual, exact in zip(
        results, [oracle.ragged_dot(lhs, rhs, sizes), *gradients], strict=True
    ):
        rounded = exact.astype(actual.dtype).astype(float)
        np.testing.assert_array_equal(np.asarray(actual).astype(float), rounded, name)


def kernels_in(compiled):
    return native_calls(compiled).count("ragged_dot")
