"""Compares a swapped program with its original, and looks into jaxprs."""

import functools

import jax
import numpy as np
from harness import (
    NATIVE,
    compile_checked,
)
from jax.extend.core import check_jaxpr, jaxprs_in_params
from jax.sharding import Mesh

import jaxreduce as jr

swap = functools.partial(jr.swap_psum, **NATIVE)


def on_cpus(mesh):
    """For the reference, because NCCL refuses ranks that share a GPU."""
    devices = np.array(jax.devices("cpu")[: mesh.size]).reshape(mesh.devices.shape)
    return Mesh(devices, mesh.axis_names, axis_types=mesh.axis_types)


def assert_like_lax(program, mesh, *args, swapped=None):
    """`program` and `swapped` make a function from a mesh."""
    function = swapped(mesh) if swapped else swap(program(mesh))
    check_jaxpr(jax.make_jaxpr(function)(*args).jaxpr)
    compiled = compile_checked(function, *args)
    expected = jax.jit(program(on_cpus(mesh)))(*args)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5, strict=True)
    jax.tree.map(close, *jax.device_get((compiled(*args), expected)))
    return compiled


def equations(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in jaxprs_in_params(eqn.params):
            yield from equations(inner)


def calls(function, *args):
    """The axes and compression of each of our sums."""
    return [
        (eqn.params["groups"].axes, eqn.params["options"].compression)
        for eqn in equations(jax.make_jaxpr(function)(*args).jaxpr)
        if eqn.primitive.name in ("jaxreduce_psum", "jaxreduce_psum_scatter")
    ]
