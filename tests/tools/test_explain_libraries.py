"""`explain` takes steps as Flax, Equinox and `pmap` make them, and omits none of their sums."""

import functools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from harness import make_mesh, normal, on_ranks
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.x64


def summed(explanation):
    return sorted(
        (shape, row.implementation) for row in explanation for shape in row.shape.split(", ")
    )


def expected(implementation, *shapes):
    return sorted((f"float32[{shape}]", implementation) for shape in shapes)


def nnx_step(model, optimizer, batch):
    def loss(model):
        return lax.pmean(jnp.mean(model(batch) ** 2), "i")

    value, gradients = nnx.value_and_grad(loss)(model)
    optimizer.update(model, gradients)
    return value


@pytest.mark.parametrize(
    ("wrap", "implementation"),
    [
        (lambda step: step, "lax"),
        (nnx.jit, "lax"),
        (jr.swap_psum, "native"),
        (lambda step: nnx.jit(jr.swap_psum(step), donate_argnums=(0, 1)), "native"),
        (lambda step: jr.swap_psum(nnx.jit(step)), "native"),
    ],
    ids=["plain", "nnx.jit", "swapped", "nnx.jit of a swap", "swap of nnx.jit"],
)
def test_an_nnx_step_that_updates_in_place(wrap, implementation):
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    optimizer, before = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param), model.kernel[...]
    specs = {"in_specs": (P(), P(), P("i")), "out_specs": P()}
    step = wrap(nnx.shard_map(nnx_step, mesh=make_mesh(i=2), **specs))
    rows = jr.explain(step, model, optimizer, jax.ShapeDtypeStruct((4, 8), np.float32))
    assert summed(rows) == expected(implementation, "", "1,4", "8,4")
    np.testing.assert_array_equal(model.kernel[...], before)
    assert optimizer.step[...] == 0


def test_an_equinox_step_with_static_arguments():
    @eqx.filter_jit
    @jr.swap_psum
    def step(model, batch, rows):
        params, rest = eqx.partition(model, eqx.is_array)

        @jax.shard_map(mesh=make_mesh(i=2), in_specs=(P(), P("i")), out_specs=P())
        def loss(params, batch):
            return lax.pmean(jax.vmap(eqx.combine(params, rest))(batch[:rows]).sum(), "i")

        return jax.value_and_grad(loss)(params, batch)

    model = eqx.nn.MLP(8, 4, 4, 0, key=jax.random.key(0), dtype=np.float32)
    rows = jr.explain(step, model, normal((4, 8)), rows=1)
    assert summed(rows) == expected("native", "", "4", "4,8")


def test_pmap():
    devices = list(make_mesh(i=2).devices.flat)
    step = jax.pmap(
        lambda x, n: lax.psum(x[:n], "i"), "i", static_broadcasted_argnums=1, devices=devices
    )
    assert summed(jr.explain(step, normal((2, 8)), 3)) == expected("lax", "3")
    assert summed(jr.explain(jr.swap_psum(step), normal((2, 8)), 3)) == expected("native", "3")


def test_a_plain_functions_numbers_are_traced():
    def step(x, scale):
        return on_ranks(lambda x: jr.psum(x, "i"), make_mesh(i=2))(x * scale.astype(x.dtype))

    assert summed(jr.explain(step, normal((2, 8)), 2.0)) == expected("native", "8")


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3"])
def test_sums_inside_hijax_primitives(flag):
    def step(x):
        reduce = functools.partial(jr.psum, axis_name="i")
        custom = jax.custom_vjp(lambda x: reduce(x))
        custom.defvjp(lambda x: (reduce(x), None), lambda _, ct: (ct,))
        return jax.checkpoint(custom)(x)

    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        rows = jr.explain(on_ranks(step, make_mesh(i=2), check_vma=False), normal((2, 8)))
    finally:
        jax.config.update(flag, before)
    assert summed(rows) == expected("native", "8")
