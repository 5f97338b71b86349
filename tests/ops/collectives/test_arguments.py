"""Bad input and broken machines."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import make_mesh, needs_cuda, normal, on_ranks

import jaxreduce as jr
from jaxreduce._src.runtime import backends

pytestmark = pytest.mark.x64

WITH_OPTIONS = [jr.psum, jr.pmean, jr.pvary, jr.psum_scatter, jr.all_gather]


def lower(function, x=None, mesh=None, **kwargs):
    mesh = mesh or make_mesh(i=2)
    x = normal((mesh.size, 4)) if x is None else x
    return jax.jit(on_ranks(function, mesh, **kwargs)).lower(x)


@pytest.mark.parametrize("function", [*WITH_OPTIONS, jr.barrier])
def test_an_unbound_axis(function):
    with pytest.raises(NameError, match=r"unbound axis name: j.*bound here are \('i',\)"):
        lower(lambda x: function(x, "j"))
    with pytest.raises(NameError, match=r"under `jax\.shard_map`"):
        function(jnp.ones(3), "i")


@pytest.mark.parametrize("function", WITH_OPTIONS)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"algorithm": "oneshot"}, ValueError, "None, 'one_shot', 'two_shot'"),
        ({"compression": "int8"}, ValueError, "None, 'q8', 'q6', 'q4'"),
        ({"compression": "q8", "algorithm": "one_shot"}, ValueError, "always two-shot"),
        ({"compression": "q8", "algorithm": "direct"}, ValueError, "always two-shot"),
        ({"implementation": "cuda"}, ValueError, "None, 'native', 'xla'"),
        ({"deterministic": "no"}, ValueError, "False, True"),
        ({"determinstic": True}, TypeError, "determinstic"),
    ],
)
def test_a_misspelled_option(function, options, error, message):
    with pytest.raises(error, match=message):
        lower(lambda x: function(x, "i", **options))


@pytest.mark.parametrize("function", WITH_OPTIONS)
@pytest.mark.parametrize("dtype", [np.int32, bool, np.complex64])
def test_compression_of_another_dtype(function, dtype):
    with pytest.raises(TypeError, match=f"float32, float16 or bfloat16, not {np.dtype(dtype)}"):
        lower(
            lambda x: function([np.ones(2, np.float32), x], "i", compression="q8"),
            np.ones((2, 2), dtype),
        )


def test_an_ordered_sum_of_a_symbolic_shape():
    reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i", deterministic=True), make_mesh(i=2)))
    with pytest.raises(ValueError, match="needs static shapes"):
        jax.export.export(reduce)(
            jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), "float32")
        )


def test_compression_along_a_vmap_axis():
    with pytest.raises(ValueError, match="needs mesh axes"):
        jax.vmap(lambda x: jr.psum(x, "v", compression="q8"), axis_name="v")(normal(4))


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (jr.psum_scatter, {}, r"shape \(6,\) must be equal to the group's size, 4"),
        (jr.psum_scatter, {"tiled": True}, "must be divisible by the group's size, 4"),
        (jr.psum_scatter, {"scatter_dimension": 1}, "scatter_dimension=1 is out of bounds"),
        (jr.psum_scatter, {"algorithm": "one_shot"}, "no one-shot algorithm"),
        (jr.all_gather, {"axis": 1, "tiled": True}, "axis=1 is out of bounds"),
        (jr.all_gather, {"axis_index_groups": [[0], [1, 2, 3]]}, "the same size"),
        (jr.all_gather, {"to": "invariant"}, "'varying', 'invarying', 'reduced'"),
        (jr.all_gather, {"to": "invarying", "axis_index_groups": [[0, 1], [2, 3]]}, "differ"),
    ],
)
def test_bad_arguments_to_scatter_and_gather(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        lower(lambda x: function(x, "i", **arguments), normal((4, 6)), make_mesh(i=4))


@pytest.mark.parametrize("groups", [[[0]], [[0, 1], [1]], [[0, 2]], [[0, 1], []], []])
def test_bad_axis_index_groups(groups):
    with pytest.raises(ValueError, match="exactly once"):
        lower(lambda x: jr.psum(x, "i", axis_index_groups=groups))


def test_an_axis_named_twice():
    with pytest.raises(ValueError, match="each axis once"):
        lower(lambda x: jr.psum(x, ("i", "i")))


def test_pvary_of_a_varying_value():
    with pytest.raises(ValueError, match="not invariant"):
        lower(lambda x: jr.pvary(x, "i"))


def test_pvary_says_when_its_options_do_nothing():
    with pytest.warns(UserWarning, match="deterministic=True has no effect"):
        lower(lambda x: jr.pvary(x, "i", deterministic=True), check_vma=False)


def native_psum(x, axis="i"):
    return jr.psum(x, axis, implementation="native")


def test_native_says_why_it_cannot_run():
    with pytest.raises(ValueError, match=r"not sum float8_e4m3fn.*implementation=None"):
        lower(native_psum, np.ones((2, 4), jnp.float8_e4m3fn))
    with pytest.raises(ValueError, match="the mesh is abstract"):
        abstract = jax.jit(on_ranks(native_psum, make_mesh(i=2).abstract_mesh))
        abstract.trace(normal((2, 4))).lower(lowering_platforms=("cpu",))
    with pytest.raises(ValueError, match="an axis of vmap"):
        jax.vmap(native_psum, axis_name="i")(normal(4))
    with pytest.raises(ValueError, match="2 to 8 ranks, not 9"):
        lower(native_psum, mesh=jax.sharding.Mesh(jax.devices("cpu")[:9], ("i",)))


@pytest.mark.parametrize("value", ["soon", "0", "-1", "nan", "5s"])
def test_a_bad_timeout(value, monkeypatch):
    monkeypatch.setenv("JAXREDUCE_TIMEOUT", value)
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"JAXREDUCE_TIMEOUT is '{value}'"):
        lower(lambda x: jr.psum(x + len(value), "i")).compile()


@needs_cuda
@pytest.mark.parametrize("value", ["64MiB", "1024", "1e8"])
def test_a_bad_workspace_size(value, monkeypatch):
    monkeypatch.setenv("JAXREDUCE_WORKSPACE_BYTES", value)
    with pytest.raises(RuntimeError, match="whole number of bytes"):
        lower(lambda x: jr.psum(x + len(value), "i")).compile()


def test_a_missing_extension_is_reported(monkeypatch):
    monkeypatch.setattr(backends, "_loaded", {})
    monkeypatch.setattr(backends.importlib.util, "find_spec", lambda _: None)
    with pytest.warns(RuntimeWarning, match="was not built"):
        assert "jaxreduce_" not in lower(lambda x: jr.psum(x, "i")).as_text()
