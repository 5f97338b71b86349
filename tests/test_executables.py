"""A kept executable must never hide a change in the code under test."""

import executables
import jax
import numpy as np
import pytest
from harness import ON_CUDA, make_mesh, on_ranks
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.skipif(ON_CUDA, reason="needs CPU devices")


@pytest.fixture
def kept(tmp_path, monkeypatch):
    """Compiles a function anew, and counts the executables."""
    monkeypatch.setattr(executables, "FOLDER", tmp_path)

    def after_compiling(function, x):
        jax.jit(lambda x: function(x)).lower(x).compile()
        return len(list(tmp_path.iterdir()))

    return after_compiling


def test_a_program_is_kept_once(kept):
    x = np.ones(3, np.float32)
    assert [kept(function, x) for function in (lax.neg, lax.neg, lax.abs)] == [1, 1, 2]


def test_a_program_that_our_code_helps_to_compile_is_not_kept(kept):
    mesh, x = make_mesh(i=2), np.ones((2, 128), np.float32)
    with jr.enable():
        assert kept(on_ranks(lambda x: lax.psum(x, "i"), mesh), x) == 0
    sharded = jax.device_put(x, jax.NamedSharding(mesh, jax.P("i")))
    assert kept(jr.quantize_fp8, sharded) == 0
