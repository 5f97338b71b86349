"""The collective matmuls under JAX's transformations, against their forms in `lax`."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    make_mesh,
    normal,
    run,
)
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

LAX = types.SimpleNamespace(
    all_gather_matmul=lambda x, w, name, axis=0, **kwargs: jnp.matmul(
        lax.all_gather(x, name, axis=axis % x.ndim, tiled=True), w, **kwargs
    ),
    matmul_psum_scatter=lambda x, w, name, scatter_dimension=0, **kwargs: lax.psum_scatter(
        jnp.matmul(x, w, **kwargs), name, scatter_dimension=scatter_dimension % x.ndim, tiled=True
    ),
)


def mlp(ops, x, w, v, **kwargs):
    hidden = jnp.tanh(ops.all_gather_matmul(x, w, "i", axis=ops.axis, **kwargs)).astype(x.dtype)
    return jnp.sin(ops.matmul_psum_scatter(hidden, v, "i", scatter_dimension=ops.axis, **kwargs))


def along(axis, module):
    """The `ops` of a program."""
    return types.SimpleNamespace(
        all_gather_matmul=module.all_gather_matmul,
        matmul_psum_scatter=module.matmul_psum_scatter,
        axis=axis,
    )


def mlp_shapes(axis):
    """For two ranks."""
    return [(2, 3, 4), (8 if axis == -1 else 4, 5), (5, 6)]


def gradient(function, argnums=(0, 1, 2)):
    def total(ops, *args):
        return sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(ops, *args)))

    return lambda ops, *args: jax.grad(functools.partial(total, ops), argnums)(*args)


def batched(in_axes):
    def program(ops, *args):
        args = [
            x if d is None else jnp.stack([x, -x / 2], d)
            for x, d in zip(args, in_axes, strict=True)
        ]
        return jax.vmap(functools.partial(mlp, ops), in_axes)(*args)

    return program


PROGRAMS = {
    "forward": mlp,
    "grad": gradient(mlp),
    "grad_of_weights": gradient(mlp, (2,)),
    "second_order": gradient(gradient(mlp)),
    "jvp": lambda ops, *args: jax.jvp(functools.partial(mlp, ops), args, args),
    "remat": gradient(lambda ops, *args: jax.checkpoint(functools.partial(mlp, ops))(*args)),
    "vmap_of_rows": gradient(batched((1, None, None))),
    "vmap_of_weights": gradient(batched((None, 2, 0))),
    "vmap_of_the_second": batched((None, None, 0)),
    "linear_in_rhs": lambda ops, x, w, v: jax.linear_transpose(
        lambda w: ops.all_gather_matmul(x, w, "i", axis=ops.axis), w
    )(ops.all_gather_matmul(x, w, "i", axis=ops.axis)),
}


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.x64
def test_transformations_agree_with_lax(axis, name, check_vma):
    args = [normal((4, *shape), seed=len(shape)) / 3 for shape in mlp_shapes(axis)]

    def results(ops, mesh):
        program = functools.partial(PROGRAMS[name], along(axis, ops))
        return run(program, *args, mesh=mesh, native=ops is jr, check_vma=check_vma)

    with jax.default_matmul_precision("float32"):
        actual = results(jr, make_mesh(i=2, j=2))
        expected = results(LAX, Mesh(np.reshape(jax.devices("cpu")[:4], (2, 2)), ("i", "j")))
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4, strict=True)
    jax.tree.map(close, actual, expected)


@pytest.mark.parametrize("axis", [1, -1])
def test_the_ranks_can_be_the_examples_of_a_vmap(axis):
    def results(ops):
        program = functools.partial(gradient(mlp), along(axis, ops))
        return jax.jit(jax.vmap(program, axis_name="i"))(*args)

    args = [normal((2, *shape)) / 3 for shape in mlp_shapes(axis)]
    with jax.default_matmul_precision("float32"):
        close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4, strict=True)
        jax.tree.map(close, results(jr), results(LAX))


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_columns_beside_an_axis_that_is_not_manual(axis_type):
    def results(ops, devices, axis_type):
        mesh = Mesh(devices, ("i", "j"), axis_types=(axis_type,) * 2)
        program = functools.partial(gradient(mlp), along(-1, ops))
        specs = P(None, None, "i"), P(None, "i"), P("i")
        mapped = jax.shard_map(program, in_specs=specs, out_specs=specs, axis_names={"i"})
        with jax.set_mesh(mesh), jax.default_matmul_precision("float32"):
            placed = map(jax.device_put, args, (P("j", None, "i"), *specs[1:]))
            return jax.device_get(jax.jit(mapped)(*placed))

    args = [normal(shape) / 3 for shape in [(2, 3, 8), (8, 10), (10, 6)]]
    actual = results(jr, make_mesh(i=2, j=2).devices, axis_type)
    # jax 0.10 cannot lower lax's form beside an explicit axis.
    expected = results(LAX, np.reshape(jax.devices("cpu")[:4], (2, 2)), AxisType.Auto)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-3, atol=1e-4, strict=True)
    jax.tree.map(close, actual, expected)


@pytest.mark.parametrize("axis", [1, -1])
def test_preferred_element_type(axis):
    def program(ops, *args):
        wide = functools.partial(mlp, preferred_element_type=jnp.float32, precision="highest")
        return wide(ops, *args), gradient(wide)(ops, *args)

    args = [(normal((2, *shape)) / 4).astype(jnp.bfloat16) for shape in mlp_shapes(axis)]
    actual = run(functools.partial(program, along(axis, jr)), *args)
    cpus = Mesh(jax.devices("cpu")[:2], ("i",))
    expected = run(functools.partial(program, along(axis, LAX)), *args, mesh=cpus, native=False)
    for ours, theirs in zip(*map(jax.tree.leaves, (actual, expected)), strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours.astype(np.float32), theirs.astype(np.float32), atol=0.03)
