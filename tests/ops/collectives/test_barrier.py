import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits, make_mesh, needs_xla_collectives, normal, run
from jax import lax
from jax.experimental import io_callback

import jaxreduce as jr
from jaxreduce._src.planning import placing

pytestmark = pytest.mark.x64


@pytest.fixture(params=[True, pytest.param(False, marks=needs_xla_collectives)])
def native(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(placing, "MAX_RANKS", 1)
    return request.param


def test_any_pytree_passes_unchanged(native):
    tree = [normal((3, 5), jnp.bfloat16), np.int32([7, 8, 9]), normal((3, 2)) > 0]
    tree += [np.float32([-0.0, np.nan, 1]), tree[0]]
    jax.tree.map(assert_same_bits, run(lambda xs: jr.barrier(xs, "i"), tree, native=native), tree)


def test_an_empty_array_passes(native):
    xs = normal((2, 3))
    assert_same_bits(run(lambda x: jnp.hstack(jr.barrier((x[:0], x), "i")), xs, native=native), xs)


def test_random_keys_pass(native):
    def draw(seed):
        key = jax.random.key(seed)
        return jax.random.bits(key), jax.random.bits(jr.barrier(key, "i"))

    assert_same_bits(*run(draw, np.arange(2), native=native))


def test_no_rank_passes_before_the_last_arrives(native):
    events = []

    def note(event):
        def callback(rank):
            if event == "arrived" and rank == 2:
                time.sleep(0.3)
            events.append(event)
            return rank

        return lambda rank: io_callback(callback, jax.ShapeDtypeStruct((), rank.dtype), rank)

    def program(_):
        return note("passed")(jr.barrier(note("arrived")(lax.axis_index("i")), "i"))

    run(program, np.zeros(3), mesh=make_mesh(i=3), native=native, check_vma=False)
    assert events == ["arrived"] * 3 + ["passed"] * 3
