"""The fallbacks' checks, in programs that are compiled for GPUs."""

import absent_gpus
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding

import jaxreduce as jr


@pytest.mark.for_gpus
@absent_gpus.needs_plugin
def test_xla_keeps_the_assertions_of_a_loop(monkeypatch):
    mesh = Mesh(absent_gpus.pretend(monkeypatch).devices.reshape(4, 1), ("i", "j"))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P("i"))
    def layers(x, experts):
        def layer(_, x):
            rows, r = jr.moe_dispatch(x, experts, "i", num_experts=4, implementation="xla")
            return jr.moe_combine(rows, jnp.ones(experts.shape), r, "i", implementation="xla")

        return lax.fori_loop(0, 3, layer, x)

    split = NamedSharding(mesh, jax.P("i"))
    args = (jax.ShapeDtypeStruct((8, 2), dtype, sharding=split) for dtype in ("float32", "int32"))
    text = jax.jit(layers).lower(*args).compile().as_text()
    assert "__xla_gpu_assert" in text
    assert "callback" not in text
