"""Fusing keeps the layouts and the memory that a user has chosen for arguments and results."""

import absent_gpus
import jax
import jax.numpy as jnp
import pytest
from jax.experimental.layout import Format, Layout
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = absent_gpus.needs_plugin

COLUMN_MAJOR = Layout((1, 0))


@pytest.fixture
def mesh(monkeypatch):
    return absent_gpus.pretend(monkeypatch)


def compile_both(function, mesh, *, inputs, output, dtype=jnp.bfloat16):
    """`function(x, w)` has an exposed sum. Checks the signature, and returns the sum's row."""
    types = [jax.ShapeDtypeStruct((2048, 2048), x) for x in (jnp.bfloat16, dtype)]

    def compile():
        jitted = jax.jit(lambda x, w: function(x, w), in_shardings=inputs, out_shardings=output)
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            return jitted.lower(*types).compile()

    def signature(compiled):
        return compiled.as_text().split("entry_computation_layout=")[1].split("}, allow")[0]

    plain = compile()
    with jr.enable(implementation="native", tune=False):
        fused = compile()
    assert signature(fused) == signature(plain)
    (row,) = jr.explain(fused)
    return row, signature(fused)


def shardings(mesh):
    return [NamedSharding(mesh, spec) for spec in (P(None, "i"), P("i"), P())]


@pytest.mark.parametrize("is_tuple", [False, True])
@pytest.mark.parametrize("which", range(3))
def test_a_column_major_array_stays_so_and_is_fused(mesh, which, is_tuple):
    formats = shardings(mesh)
    formats[which] = Format(COLUMN_MAJOR, formats[which])
    function = (lambda x, w: (x @ w, x)) if is_tuple else jnp.matmul
    output = (formats[2], formats[0]) if is_tuple else formats[2]
    row, signature = compile_both(function, mesh, inputs=tuple(formats[:2]), output=output)
    assert "{0,1}" in signature and row.fused == ("matmul",)


def test_weights_of_four_bits_stay_packed(mesh):
    x, w, y = shardings(mesh)
    row, signature = compile_both(
        lambda x, w: x @ w.astype(x.dtype), mesh, inputs=(x, w), output=y, dtype=jnp.int4
    )
    assert "E(4)" in signature and row.fused == ("matmul",)


def test_xla_still_chooses_an_automatic_layout(mesh):
    x, w, y = shardings(mesh)
    output = y, Format(Layout.AUTO, w)
    row, signature = compile_both(lambda x, w: (x @ w, x.T), mesh, inputs=(x, w), output=output)
    assert "{0,1}" in signature
    assert "no matmul fused: XLA is to choose the layout" in row.reason


@pytest.mark.parametrize("which", [1, 2])
def test_an_array_in_host_memory_stays_there(mesh, which):
    placed = shardings(mesh)
    # An absent GPU has no kinds of memory, but an abstract mesh takes any.
    placed[which] = NamedSharding(mesh.abstract_mesh, placed[which].spec, memory_kind="pinned_host")
    row, signature = compile_both(
        lambda x, w: x @ jax.device_put(w, jax.memory.Space.Device),
        mesh,
        inputs=tuple(placed[:2]),
        output=placed[2],
    )
    assert "S(5)" in signature
    assert "no matmul fused: the program has an argument or a result in host memory" in row.reason


def test_results_of_several_types_of_floats_keep_their_layouts(mesh):
    """XLA can't copy such a tuple as a whole, and the transposed result needs a copy."""

    @jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    def function(x, w):
        return (w @ w.T).T * 2, w.T, jax.lax.psum(x, "i").astype(jnp.float32)

    x = jax.ShapeDtypeStruct((32, 16), jnp.bfloat16, sharding=NamedSharding(mesh, P("i")))
    with jr.enable():
        compiled = jax.jit(function).lower(x, x).compile()
    assert ")->(bf16[8,8]{1,0}, bf16[16,8]{1,0}, f32[8,16]{1,0})" in compiled.as_text()
