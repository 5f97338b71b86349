"""Under a pass, `lax.ragged_all_to_all` has the right gradient, or else the program is refused."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import make_mesh, normal, on_ranks
from jax import lax

import jaxreduce as jr

pytestmark = [pytest.mark.filterwarnings("error:jaxreduce"), pytest.mark.x64]


def enabled(transform, function, *args):
    lowered = jax.jit(transform(function)).lower(*args)  # JAX keeps what it lowered before `enable`
    with jr.enable():
        return lowered.compile()(*args)


def enabled_around_jit(transform, function, *args):
    with jr.enable():
        return transform(jax.jit(function))(*args)


def enabled_without_jit(transform, function, *args):
    with jr.enable():
        return transform(function)(*args)


def swapped(transform, function, *args):
    return jax.jit(jr.swap_psum(transform(function)))(*args)


def swapped_inside(transform, function, *args):
    return transform(jax.jit(jr.swap_psum(function)))(*args)


WAYS = [enabled, enabled_around_jit, swapped, swapped_inside]
every_way = pytest.mark.parametrize("run", WAYS)


def refused_by_older_jax(reason):
    if jax.__version_info__ >= (0, 12, 1):
        return contextlib.nullcontext()
    return pytest.raises(ValueError, match=f"wrong gradient.*test_ragged_gradients.py.*{reason}")


def exchange(x, output, rank=None, **groups):
    """Sends half of `x` to each of two ranks."""
    sizes = jnp.full(2 * (1 + bool(groups)), len(x) // (2 + 2 * bool(groups)), jnp.int32)
    steps = jnp.arange(len(sizes), dtype=jnp.int32)
    rank = lax.axis_index("i") if rank is None else rank
    targets = sizes * (steps % (len(sizes) // 2) + rank * (len(sizes) // 2))
    tables = sizes * steps, sizes, targets, sizes
    return lax.ragged_all_to_all(x, output, *tables, axis_name="i", **groups)


def half_square(body, ranks=2, check_vma=True):
    function = on_ranks(body, make_mesh(i=ranks), check_vma)
    return lambda *xs: (function(*xs) ** 2).sum() / 2


def into_zeros(x):
    return exchange(x, jnp.zeros(x.shape, x.dtype))


def by_forward_mode(function):
    def gradient(x):
        directions = np.eye(x.size, dtype=x.dtype).reshape(-1, *x.shape)
        return lax.map(lambda t: jax.jvp(function, (x,), (t,))[1], directions).reshape(x.shape)

    return gradient


@pytest.mark.parametrize("run", [*WAYS, enabled_without_jit])
def test_an_output_that_does_not_vary(run):
    xs = normal((2, 4))
    with refused_by_older_jax(r"does not vary along \('i',\)"):
        np.testing.assert_allclose(run(jax.grad, half_square(into_zeros), xs), xs)


@pytest.mark.parametrize("run", [enabled, swapped])
def test_a_weight_that_meets_such_an_output(run):
    def body(x):
        gradient = jax.grad(lambda w: lax.psum((w * into_zeros(x)).sum(), "i"))
        return gradient(jnp.float32(1)) + 0 * x[0]

    xs = normal((2, 4))
    with refused_by_older_jax("does not vary"):
        gradients = run(lambda f: f, on_ranks(body, make_mesh(i=2)), xs)
        np.testing.assert_allclose(gradients, [xs.sum()] * 2, rtol=1e-5)


@pytest.mark.parametrize("run", [enabled, swapped])
@pytest.mark.parametrize(
    ("transform", "body", "check_vma"),
    [
        (jax.grad, into_zeros, False),
        (jax.grad, lambda x: exchange(x, jnp.zeros_like(x)), True),
        (jax.grad, lambda x: lax.select(into_zeros(jnp.ones_like(x, int)) > 0, x, -2 * x), True),
        (by_forward_mode, into_zeros, True),
    ],
    ids=["unchecked", "a varying output", "integers", "forward mode"],
)
def test_what_jax_gets_right_still_runs(run, transform, body, check_vma):
    xs = normal((2, 4))
    np.testing.assert_allclose(run(transform, half_square(body, 2, check_vma), xs), xs)


@every_way
def test_an_empty_slice_where_another_begins(run):
    def body(output):  # rank 0 sends two rows to each rank, and rank 1 none
        zeros = jnp.zeros(2, jnp.int32)
        sent = zeros + 2 * (lax.axis_index("i") == 0).astype(jnp.int32)
        tables = zeros, sent, zeros, np.int32([2, 0])
        return lax.ragged_all_to_all(jnp.ones_like(output), output, *tables, axis_name="i")

    outputs = normal((2, 4))
    np.testing.assert_allclose(run(jax.grad, half_square(body), outputs), outputs * [0, 0, 1, 1])


@every_way
def test_index_groups(run):
    def body(x):
        rank = lax.axis_index("i") % 2
        return exchange(x, jnp.zeros_like(x), rank, axis_index_groups=[[0, 1], [2, 3]])

    xs, is_ours = normal((4, 4)), run is swapped_inside
    with contextlib.nullcontext() if is_ours else refused_by_older_jax("axis_index_groups"):
        np.testing.assert_allclose(run(jax.grad, half_square(body, 4), xs), xs)
