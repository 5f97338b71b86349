"""In 16 bits, no derivative is less accurate than that of the same program in `lax`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import compile_checked, make_mesh, normal, on_ranks
from jax import lax
from swapping import on_cpus, swap

import jaxreduce as jr

MATMUL = ((1,), (0,)), ((), ())


def norm_in_lax(x, residual, weight):
    total = lax.psum(x, "i") + residual
    wide = total.astype(jnp.float32)
    unit = wide * lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6)
    return (unit * weight.astype(jnp.float32)[None]).astype(x.dtype), total


def elementwise(function, **arguments):
    """The product gives the collective a cotangent that differs from rank to rank."""

    def both(module, x, w):
        y = getattr(module, function)(x, "i", **arguments)
        return y * w[:1, :128]

    return functools.partial(both, jr), functools.partial(both, lax), (256, 128)


# Ours, the same in lax, and the shape of x. The shape of w is (128, 256).
CASES = {
    "psum": elementwise("psum"),
    "pmean": elementwise("pmean"),
    "psum_scatter": elementwise("psum_scatter", tiled=True),
    "all_gather": elementwise("all_gather", tiled=True),
    "all_gather_matmul": (
        lambda x, w: jr.all_gather_matmul(x, w, "i"),
        lambda x, w: lax.all_gather(x, "i", tiled=True) @ w,
        (256, 128),
    ),
    "all_gather_matmul of sequences": (
        lambda x, w: jr.all_gather_matmul(x, w, "i", axis=1),
        lambda x, w: lax.all_gather(x, "i", axis=1, tiled=True) @ w,
        (2, 128, 128),
    ),
    "matmul_psum_scatter": (
        lambda x, w: jr.matmul_psum_scatter(x, w, "i"),
        lambda x, w: lax.psum_scatter(x @ w, "i", tiled=True),
        (512, 128),
    ),
    "psum_dot_general": (
        lambda x, w: jr.psum_dot_general("i")(x, w, MATMUL),
        lambda x, w: lax.psum(x @ w, "i"),
        (256, 128),
    ),
    "all_gather_dot_general": (
        lambda x, w: jr.all_gather_dot_general("i")(x, w, MATMUL),
        lambda x, w: lax.all_gather(x, "i", tiled=True) @ w,
        (256, 128),
    ),
    "psum_rms_norm": (
        lambda x, w: jr.psum_rms_norm(x, w.T, w[:, 0], "i", eps=1e-6),
        lambda x, w: norm_in_lax(x, w.T, w[:, 0]),
        (256, 128),
    ),
}


def derivatives(function, x, w):
    """The result is its own cotangent, so that the terms of a gradient share their sign."""
    y, pull_back = jax.vjp(function, x, w)
    return {"reverse": pull_back(y), "forward": jax.jvp(function, (x, w), (x[::-1], w[::-1]))[1]}


def relative_error(actual, exact):
    return np.linalg.norm(np.float32(actual) - exact) / np.linalg.norm(exact)


@pytest.mark.filterwarnings("ignore:jaxreduce.swap_psum found nothing")
@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float16, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", CASES)
def test_derivatives_are_as_accurate_as_laxs(name, dtype):
    ours, theirs, shape = CASES[name]
    mesh = make_mesh(i=2)
    args = normal((2, *shape), dtype), (normal((2, 128, 256), seed=1) / 8).astype(dtype)
    step = on_ranks(functools.partial(derivatives, ours), mesh)
    reference = jax.jit(
        on_ranks(functools.partial(derivatives, theirs), on_cpus(mesh)),
        # Otherwise the CPU back end does not round a matmul's result before it sums it.
        compiler_options={"xla_allow_excess_precision": False},
    )
    exact = jax.device_get(reference(*map(np.float32, args)))
    errors = jax.tree.map(relative_error, compile_checked(swap(step), *args)(*args), exact)
    limits = jax.tree.map(relative_error, reference(*args), exact)
    pairs = zip(jax.tree.leaves(errors), jax.tree.leaves(limits), strict=True)
    assert all(error <= 1.25 * limit for error, limit in pairs), (errors, limits)
