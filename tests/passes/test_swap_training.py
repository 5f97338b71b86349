"""Flax and Optax steps that were written without jaxreduce, on 8 ranks."""

import functools
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from harness import NATIVE, compile_checked, make_mesh, normal
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = [pytest.mark.filterwarnings("error:jaxreduce"), pytest.mark.x64]
swap = functools.partial(jr.swap_psum, **NATIVE)
OPTIMIZER = optax.sgd(0.1, momentum=0.9)


@pytest.fixture(autouse=True)
def full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def assert_close(actual, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)
    jax.tree.map(close, *jax.device_get((actual, expected)))


class Model(nn.Module):
    layers: int

    @nn.compact
    def __call__(self, x):
        for _ in range(self.layers):
            x = jnp.tanh(nn.Dense(16)(x))
        return x


def problem(layers, style):
    """The step on 8 ranks, the same on one device, and their arguments."""
    model, batch = Model(layers), normal((16, 16))
    params = {
        f"Dense_{i}": {"kernel": normal((16, 16), seed=i) / 4, "bias": normal(16, seed=i)}
        for i in range(layers)
    }
    state = OPTIMIZER.init(params)

    def step(params, state, batch, style=style):
        def loss(params):
            if style == "fsdp":
                params = lax.all_gather(params, "data", tiled=True)
            local = jnp.mean(model.apply({"params": params}, batch) ** 2)
            return local if style == "alone" else lax.pmean(local, "data")

        value, gradients = jax.value_and_grad(loss)(params)
        if style == "unchecked":
            gradients = lax.pmean(gradients, "data")
        updates, state = OPTIMIZER.update(gradients, state)
        return optax.apply_updates(params, updates), state, value

    spec = P("data") if style == "fsdp" else P()
    parallel = jax.shard_map(
        step,
        mesh=make_mesh(data=8),
        in_specs=(spec, spec, P("data")),
        out_specs=(spec, spec, P()),
        check_vma=style != "unchecked",
    )
    return parallel, functools.partial(step, style="alone"), (params, state, batch)


@pytest.mark.parametrize("style", ["checked", "unchecked", "fsdp"])
def test_a_step_matches_one_device(style):
    parallel, alone, args = problem(2, style)
    assert_close(compile_checked(swap(parallel), *args)(*args), jax.jit(alone)(*args))


@pytest.mark.parametrize(("style", "compression"), [("checked", "q8"), ("fsdp", None)])
def test_200_arrays_take_few_calls(style, compression):
    parallel, _, args = problem(100, style)
    lowered = jax.jit(swap(parallel, compression=compression)).lower(*args).as_text()
    assert 0 < len(re.findall(r"custom_call @jaxreduce_(?!prologue)", lowered)) <= 8
    assert not re.search(r"stablehlo\.(all_reduce|all_gather|reduce_scatter)", lowered)


class Tied(nnx.Module):
    def __init__(self):
        self.first = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        self.second = nnx.Linear(8, 8, rngs=nnx.Rngs(1))
        self.second.kernel = self.first.kernel

    def __call__(self, x):
        return self.second(jnp.tanh(self.first(x)))


def nnx_step(model, optimizer, batch, mean=lambda x: lax.pmean(x, "data")):
    loss, gradients = nnx.value_and_grad(lambda model: mean(jnp.mean(model(batch) ** 2)))(model)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize("where", ["inside shard_map", "under jit", "around jit"])
def test_an_nnx_step_updates_its_arguments(where):
    def train(step):
        model = Tied()
        optimizer = nnx.Optimizer(model, OPTIMIZER, wrt=nnx.Param)
        losses = [step(model, optimizer, normal((16, 8), seed=i)) for i in range(2)]
        assert model.first.kernel is model.second.kernel
        return losses, jax.tree.leaves(nnx.state((model, optimizer)))

    specs = {"in_specs": (P(), P(), P("data")), "out_specs": P()}
    sharded = functools.partial(nnx.shard_map, mesh=make_mesh(data=8), **specs)
    step = {
        "inside shard_map": nnx.jit(sharded(swap(nnx_step))),
        "under jit": nnx.jit(swap(sharded(nnx_step))),
        "around jit": swap(nnx.jit(sharded(nnx_step), donate_argnums=(0, 1))),
    }[where]
    assert_close(train(step), train(nnx.jit(functools.partial(nnx_step, mean=lambda x: x))))


def test_a_change_that_would_be_lost_raises():
    def step(model):
        model.note = "changed"

    with pytest.raises(ValueError, match="changed the attributes of an NNX argument"):
        swap(step)(Tied())
