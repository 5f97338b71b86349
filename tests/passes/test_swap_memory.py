"""A swap needs the temporary memory of `lax`, or one bucket more."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import ON_GPU, make_mesh, native_calls
from jax import lax
from jax.sharding import PartitionSpec as P
from swapping import swap

from jaxreduce._src.core.packing import BUCKET_BYTES

LAYERS = 32


def all_but_gathers(primitive, *_, **__):
    return str(primitive) != "all_gather"


def compiled_gradients(layer, spec, width, wrap=lambda f: f):
    """Of lax's program, and of its swap."""
    mesh = make_mesh(i=4)

    def loss(weights, x):
        for w in weights:
            x = layer(w, x)
        return lax.psum(x.sum(), "i")

    def argument(shape, spec):
        return jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.NamedSharding(mesh, spec))

    step = jax.grad(jax.shard_map(wrap(loss), mesh=mesh, in_specs=(spec, P("i")), out_specs=P()))
    args = [argument((width, width), spec)] * LAYERS, argument((32, width), P("i"))
    return [jax.jit(function).lower(*args).compile() for function in (step, swap(step))]


def temporary_bytes(compiled):
    return compiled.memory_analysis().temp_size_in_bytes


def gathering_layer(w, x):
    return jnp.tanh(x @ lax.all_gather(w, "i", tiled=True))


@pytest.mark.parametrize("checkpoint", ["each layer", "the whole loss"])
def test_unrolled_weights_of_1_mib_are_gathered_again(checkpoint):
    def remat(function):
        return jax.checkpoint(function, policy=all_but_gathers)

    if checkpoint == "each layer":
        plain, swapped = compiled_gradients(remat(gathering_layer), P("i"), 512)
    else:
        plain, swapped = compiled_gradients(gathering_layer, P("i"), 512, remat)
    assert temporary_bytes(swapped) <= 1.1 * temporary_bytes(plain)
    assert native_calls(swapped).count("all_gather") == 2 * LAYERS - 1


def test_merged_sums_of_gradients():
    plain, swapped = compiled_gradients(lambda w, x: jnp.tanh(x @ w), P(), 512)
    assert len(native_calls(swapped)) == (LAYERS << 20) // BUCKET_BYTES
    buckets = 1.01 if ON_GPU else 1
    assert temporary_bytes(swapped) <= temporary_bytes(plain) + buckets * BUCKET_BYTES
