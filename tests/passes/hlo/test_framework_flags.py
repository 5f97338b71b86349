"""The flags that the guide for frameworks allows leave the collectives to the kernels."""

import re
from pathlib import Path

import absent_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import assert_all_taken, place
from harness import make_mesh, needs_gpu, needs_xla_collectives, normal
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

GUIDE = (Path(__file__).parents[3] / "docs/guides/frameworks.md").read_text()
GROUPS = [
    {
        name: {"true": True, "false": False}.get(value, int(value) if value.isdigit() else value)
        for name, value in re.findall(r"`--(\w+)=(\w*)`", row)
    }
    for row in re.findall(r"^\| (`--.*) \| Yes", GUIDE, re.MULTILINE)
]
every_group = pytest.mark.parametrize("flags", GROUPS, ids=lambda flags: next(iter(flags)))
SPECS = P(None, "i"), P("i")
VALUES = normal((3, 256, 256)) / 16, normal((64, 256))


def gradient(mesh):
    """Of scanned layers under FSDP."""

    def loss(weights, x):
        def layer(x, w):
            w = jax.lax.with_sharding_constraint(w, NamedSharding(mesh, P()))
            return jnp.tanh(jnp.dot(x, w, precision="highest")), None

        return jnp.sum(jax.lax.scan(layer, x, weights)[0] ** 2)

    return jax.jit(jax.grad(loss), out_shardings=NamedSharding(mesh, SPECS[0]))


def compile_with(flags, mesh, args):
    with jr.enable():
        compiled = gradient(mesh).lower(*args).compile(flags)
    assert_all_taken(compiled)
    return compiled


@absent_gpus.needs_plugin
@every_group
def test_the_kernels_take_every_collective(flags, monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch)
    types = [
        jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=NamedSharding(mesh, spec))
        for x, spec in zip(VALUES, SPECS, strict=True)
    ]
    compile_with(flags, mesh, types)


@needs_gpu
@needs_xla_collectives
@every_group
def test_the_result_is_xlas(flags):
    mesh = make_mesh(i=4)
    args = [place(x, mesh, *spec) for x, spec in zip(VALUES, SPECS, strict=True)]
    compiled, expected = compile_with(flags, mesh, args), gradient(mesh)(*args)
    for _ in range(4):
        np.testing.assert_allclose(compiled(*args), expected, atol=1e-4)
