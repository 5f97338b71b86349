"""`explain` of a compiled program lists every collective, whoever put it there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import compile_enabled, place
from flax import nnx
from harness import make_mesh, normal, on_ranks, shard_rows
from jax import lax

import jaxreduce as jr
from jaxreduce._src.planning import dtypes


def nested(x):
    def inner(y, _):
        return lax.psum(jnp.sin(y), "i"), None

    def outer(y, _):
        return lax.scan(
            inner, lax.pmax(y.astype(np.int8).repeat(4), "i")[::4].astype(x.dtype) + x, length=5
        )[0], None

    x = lax.scan(outer, x, length=3)[0]
    turns = jnp.floor(lax.optimization_barrier(jnp.float32(2))).astype(int)  # unknown to XLA
    x = lax.fori_loop(0, turns, lambda _, y: lax.all_gather(y, "i").prod(0), x)
    return jr.psum(x, "i", compression="q8")


@pytest.fixture
def program():
    mesh = make_mesh(i=2)
    return jax.jit(on_ranks(nested, mesh, check_vma=False)), shard_rows(normal((2, 256)), mesh)


@pytest.mark.x64
def test_counts_bytes_and_share(program, monkeypatch):
    monkeypatch.setattr(dtypes, "_COMPARED", ())  # so that one call stays XLA's
    explanation = jr.explain(compile_enabled(*program))
    assert [
        (r.operation, r.implementation, r.codec, r.bytes_sent, r.count) for r in explanation
    ] == [
        ("pmax", "xla", None, 1024, 3),
        ("psum", "native", None, 1024, 15),
        ("all_gather", "native", None, 1024, None),
        ("psum", "native", "q8", 272, 1),
    ]
    assert explanation.total_bytes == 19 * 1024 + 272
    assert explanation.share == (16 * 1024 + 272) / explanation.total_bytes
    assert str(explanation).endswith("native kernels send 84.4% of a rank's 19,728 bytes.")
    assert {(row.group, row.source.partition(":")[0]) for row in explanation} == {
        ("1 x 2", "test_explain_compiled.py")
    }


def test_a_traced_program_has_counts_too(program):
    assert [row.count for row in jr.explain(*program)] == [3, 15, None, 1]
    with jr.enable():
        assert "explain the compiled program" in jr.explain(*program)[0].reason


def test_without_enable_it_says_so(program):
    step, xs = program
    rows = jr.explain(step.lower(xs))
    assert [row.implementation for row in rows] == ["xla", "xla", "xla", "native"]
    assert rows[1].reason == "the program was not compiled under jaxreduce.enable"
    with pytest.raises(TypeError, match="no arguments for a compiled program"):
        jr.explain(step.lower(xs).compile(), xs)


def test_nothing_is_sent():
    explanation = jr.explain(jax.jit(jnp.sin).lower(1.0).compile())
    assert (explanation, explanation.total_bytes, explanation.share) == ((), 0, 0)


def test_the_stages_of_nnx_and_equinox():
    import equinox as eqx

    x = place(normal((2, 8)), make_mesh(i=2), "i")
    for jit in (nnx.jit, eqx.filter_jit):
        assert jr.explain(compile_enabled(jit(lambda x: x.sum(0)), x)).share == 1


@pytest.mark.parametrize("permute", [lax.ppermute, jr.ppermute])
@pytest.mark.parametrize(("pairs", "sent"), [([], 0), ([(1, 1)], 0), ([(0, 1)], 32)])
def test_a_permute_sends_only_between_two_devices(permute, pairs, sent):
    mesh = make_mesh(i=2, j=2)
    step = jax.jit(on_ranks(lambda x: permute(x, "i", pairs), mesh))
    x = shard_rows(normal((4, 8)), mesh)
    for program in ((step, x), (step.lower(x),), (compile_enabled(step, x),)):
        rows = jr.explain(*program)
        assert [(row.operation, row.bytes_sent) for row in rows] == [("ppermute", sent)], rows
