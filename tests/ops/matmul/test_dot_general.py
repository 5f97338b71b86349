import subprocess
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from harness import (
    assert_same_bits,
    compile_checked,
    integers,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    xla_collectives,
)
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

RANKS = 4
MATMUL = ((1,), (0,)), ((), ())
ROW = jr.psum_dot_general("i")
COLUMN = jr.all_gather_dot_general("i", axis=1)
FACTORIES = [jr.psum_dot_general, jr.all_gather_dot_general]


@pytest.fixture(autouse=True)
def float32_products():
    with jax.default_matmul_precision("float32"):
        yield


def with_gradients(function):
    def both(*args):
        y, backward = jax.vjp(function, *args)
        return y, backward(jnp.cos(y))

    return both


def assert_like_one_device(sharded, whole, args, in_specs, out_specs, mesh=None, check_vma=True):
    """Forward and backward, with none of XLA's collectives. Returns ours."""
    mesh = mesh or make_mesh(i=RANKS)
    mapped = jax.shard_map(
        sharded, mesh=mesh, in_specs=in_specs, out_specs=out_specs, check_vma=check_vma
    )
    placed = jax.device_put(args, jax.tree.map(lambda spec: NamedSharding(mesh, spec), in_specs))
    compiled = compile_checked(with_gradients(mapped), *placed)
    actual, expected = compiled(*placed), jax.jit(with_gradients(whole))(*args)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-4), actual, expected)
    return native_calls(compiled)


def applier(layer):
    if isinstance(layer, nn.Module):
        return lambda params, x: layer.apply({"params": params}, x)
    return lambda params, x: nnx.merge(nnx.graphdef(layer), params)(x)


def random_parameters(layer, x):
    """Flax starts a bias at zero, which would hide one that is added on every rank."""
    if isinstance(layer, nn.Module):
        shapes = jax.eval_shape(layer.init, jax.random.key(0), x)["params"]
    else:
        shapes = nnx.to_pure_dict(nnx.state(layer))
    leaves, tree = jax.tree.flatten(shapes)
    return tree.unflatten(0.3 * normal(leaf.shape, seed=i + 1) for i, leaf in enumerate(leaves))


def assert_layer_like_one_device(sharded, whole, shape, specs, x_spec, y_spec):
    x = normal(shape)
    args = random_parameters(whole, x), x
    return assert_like_one_device(applier(sharded), applier(whole), args, (specs, x_spec), y_spec)


def linen_dense(inputs, outputs, **kwargs):
    return nn.Dense(*outputs, **kwargs)


def linen_general(inputs, outputs, **kwargs):
    return nn.DenseGeneral(outputs, axis=tuple(range(-len(inputs), 0)), **kwargs)


def nnx_linear(inputs, outputs, **kwargs):
    return nnx.Linear(*inputs, *outputs, rngs=nnx.Rngs(0), **kwargs)


def nnx_general(inputs, outputs, **kwargs):
    axis = tuple(range(-len(inputs), 0))
    return nnx.LinearGeneral(inputs, outputs, axis=axis, rngs=nnx.Rngs(0), **kwargs)


every_layer = pytest.mark.parametrize(
    ("make", "inputs", "outputs"),
    [
        (linen_dense, (8,), (12,)),
        (linen_general, (8, 3), (12, 5)),
        (nnx_linear, (8,), (12,)),
        (nnx_general, (8, 3), (12, 5)),
    ],
)


def share(lengths):
    return (lengths[0] // RANKS, *lengths[1:])


@every_layer
@pytest.mark.x64
def test_row_parallel_layer(make, inputs, outputs):
    calls = assert_layer_like_one_device(
        make(share(inputs), outputs, dot_general=ROW),
        make(inputs, outputs),
        (2, 4, *inputs),
        specs={"kernel": P("i"), "bias": P()},
        x_spec=P(None, None, "i"),
        y_spec=P(),
    )
    assert calls == ["all_reduce"]


@every_layer
def test_column_parallel_layer(make, inputs, outputs):
    calls = assert_layer_like_one_device(
        make(inputs, share(outputs), dot_general=COLUMN),
        make(inputs, outputs),
        (2, 8, *inputs),
        specs={"kernel": P(*[None] * len(inputs), "i"), "bias": P("i")},
        x_spec=P(None, "i"),
        y_spec=P(None, None, "i"),
    )
    assert sorted(calls) == ["all_gather", "reduce_scatter"]


def linen_attention(heads, **kwargs):
    return nn.MultiHeadDotProductAttention(heads, qkv_features=4 * heads, **kwargs)


def nnx_attention(heads, **kwargs):
    return nnx.MultiHeadAttention(heads, 12, 4 * heads, decode=False, rngs=nnx.Rngs(0), **kwargs)


@pytest.mark.parametrize("make", [linen_attention, nnx_attention])
def test_attention(make):
    specs = {name: {"kernel": P(None, "i"), "bias": P("i")} for name in ("query", "key", "value")}
    assert_layer_like_one_device(
        make(8 // RANKS, qkv_dot_general=COLUMN, out_dot_general=ROW),
        make(8),
        (2, 8, 12),
        specs=specs | {"out": {"kernel": P("i"), "bias": P()}},
        x_spec=P(None, "i"),
        y_spec=P(),
    )


def test_row_parallel_layer_with_batch_dimensions():
    assert_layer_like_one_device(
        nn.DenseGeneral(5, batch_dims=(0,), dot_general=ROW),
        nn.DenseGeneral(5, batch_dims=(0,)),
        (2, 3, 8),
        specs={"kernel": P(None, "i"), "bias": P()},
        x_spec=P(None, None, "i"),
        y_spec=P(),
    )


@pytest.mark.parametrize("axis", [2, -2])
def test_gather_with_dimensions_in_any_order(axis):
    dimensions = ((3, 0), (1, 3)), ((), ())
    assert_like_one_device(
        lambda x, w: jr.all_gather_dot_general("i", axis=axis)(x, w, dimensions),
        lambda x, w: lax.dot_general(x, w, dimensions),
        (normal((2, 5, 8, 3)), normal((6, 3, 4, 2), seed=1)),
        (P(None, None, "i"), P(None, None, "i")),
        P(None, None, None, "i"),
    )


@pytest.mark.parametrize(
    ("factory", "in_specs", "out_specs"),
    [
        (jr.psum_dot_general, (P("data", "i"), P("i")), P("data")),
        (jr.all_gather_dot_general, (P(("data", "i")), P(None, "i")), P("data", "i")),
    ],
)
def test_the_kernels_gradient_sum_over_another_axis_is_ours(factory, in_specs, out_specs):
    args = normal((8, 6)), normal((6, 4), seed=1)
    dot, mesh = factory("i"), make_mesh(data=2, i=2)
    assert_like_one_device(
        lambda x, w: dot(x, w, MATMUL), jnp.matmul, args, in_specs, out_specs, mesh
    )


def test_the_gradient_sum_of_a_replicated_operand_is_ours():
    calls = assert_like_one_device(
        lambda x, w: ROW(x, w, MATMUL),
        lambda x, w: jnp.tile(x, RANKS) @ w,
        (normal((3, 2)), normal((8, 5), seed=1)),
        (P(), P("i")),
        P(),
    )
    assert calls == ["all_reduce"] * 2


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    ("factory", "in_specs", "out_specs"),
    [
        (jr.psum_dot_general, (P(None, ("i", "j")), P(("i", "j"))), P()),
        (jr.all_gather_dot_general, (P(("i", "j")), P(None, ("i", "j"))), P(None, ("i", "j"))),
    ],
)
def test_several_axes(factory, in_specs, out_specs, check_vma):
    args = normal((8, 4)), normal((4, 8), seed=1)
    dot, mesh = factory(["i", "j"]), make_mesh(i=2, j=2)
    assert_like_one_device(
        lambda x, w: dot(x, w, MATMUL), jnp.matmul, args, in_specs, out_specs, mesh, check_vma
    )


def trace(function, *shapes, dtype=np.float32):
    args = [np.zeros((RANKS, *shape), dtype) for shape in shapes]
    return jax.jit(on_ranks(function, make_mesh(i=RANKS))).trace(*args)


def test_the_gather_can_overlap_with_the_product():
    dimensions = ((2, 3), (0, 1)), ((), ())
    traced = trace(lambda x, w: COLUMN(x, w, dimensions), (2, 3, 4, 5), (4, 5, 6, 7))
    assert "jaxreduce_all_gather_matmul" in str(traced.jaxpr)


@pytest.mark.parametrize("factory", FACTORIES)
def test_precision_reaches_every_product(factory):
    layer = nn.Dense(4, use_bias=False, precision="high", dot_general=factory("i"))
    function = with_gradients(lambda x, w: layer.apply({"params": {"kernel": w}}, x))
    lines = trace(function, (2, 3), (3, 4)).lower().as_text().splitlines()
    products = [line for line in lines if "stablehlo.dot_general" in line]
    assert len(products) == 3
    assert all("precision = [HIGH, HIGH]" in line for line in products)


def expected_of(factory, x, w):
    x, w = x.astype(np.float32), w.astype(np.float32)
    return (x @ w).sum(0) if factory is jr.psum_dot_general else np.concatenate(x) @ w


@pytest.mark.parametrize("factory", FACTORIES)
def test_preferred_element_type(factory):
    x, w = integers((RANKS, 2, 8)) * 37, integers((RANKS, 8, 4), seed=1)
    x = x.astype(jnp.bfloat16)
    layer = nnx_linear(
        (8,), (4,), use_bias=False, preferred_element_type=jnp.float32, dot_general=factory("i")
    )
    y = run(lambda x, w: applier(layer)({"kernel": w}, x), x, w)
    assert y.dtype == np.float32
    assert (y == expected_of(factory, x, w)).all()


@pytest.mark.parametrize("factory", FACTORIES)
def test_operands_of_two_dtypes(factory):
    x, w = integers((RANKS, 2, 8)), integers((RANKS, 8, 4), np.float32, seed=1)
    y = run(lambda x, w: factory("i")(x, w, MATMUL), x, w)
    assert y.dtype == np.float32
    assert (y == expected_of(factory, x, w)).all()


@needs_xla_collectives
@pytest.mark.parametrize(
    ("factory", "in_specs", "out_specs"),
    [
        (jr.psum_dot_general, (P(None, "i"), P("i")), P()),
        (jr.all_gather_dot_general, (P("i"), P(None, "i")), P(None, "i")),
    ],
)
def test_out_sharding_over_an_explicit_axis(factory, in_specs, out_specs):
    mesh = Mesh(make_mesh(e=2, i=2).devices, ("e", "i"), axis_types=(AxisType.Explicit,) * 2)
    layer = nnx_linear((8,), (8,), use_bias=False, dot_general=factory("i"))

    @jax.jit
    @jax.shard_map(in_specs=in_specs, out_specs=out_specs, axis_names={"i"})
    def apply(x, w):
        y = nnx.merge(nnx.graphdef(layer), {"kernel": w})(x, out_sharding=P("e", None))
        assert jax.typeof(y).sharding.spec == P("e", None)
        return y

    x, w = integers((8, 8), np.float32), integers((8, 8), np.float32, seed=1)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(apply(*jax.device_put((x, w), in_specs)), x @ w)


@pytest.mark.parametrize("factory", FACTORIES)
def test_no_argument_is_ignored(factory):
    def call(**kwargs):
        trace(lambda x, w: factory("i")(x, w, MATMUL, **kwargs), (4, 4), (4, 4))

    call(out_sharding=P())
    with pytest.raises(ValueError, match="elsewhere"):
        call(out_sharding=P("elsewhere"))
    with pytest.raises(TypeError, match="unheard_of"):
        call(unheard_of=True)


def test_compression_of_the_sum():
    x, w = integers((RANKS, 4, 8), np.float32), integers((RANKS, 8, 32), np.float32, seed=1)
    y = run(lambda x, w: jr.psum_dot_general("i", compression="q4")(x, w, MATMUL), x, w)
    assert_same_bits(y, run(lambda p: jr.psum(p, "i", compression="q4"), x @ w))
    assert (y != (x @ w).sum(0)).any()


def test_compression_of_the_gathered_inputs_gradient():
    def results(compression):
        dot = jr.all_gather_dot_general("i", compression=compression)
        function = with_gradients(lambda x, w: dot(x, w, MATMUL))
        return run(function, normal((RANKS, 4, 32)), normal((RANKS, 32, 8), seed=1))

    (y, (dx, dw)), (exact_y, (exact_dx, exact_dw)) = results("q8"), results(None)
    assert_same_bits(y, exact_y)
    assert_same_bits(dw, exact_dw)
    assert 0 < np.linalg.norm(dx - exact_dx) < 0.01 * np.linalg.norm(exact_dx)


@needs_xla_collectives
@pytest.mark.parametrize("factory", FACTORIES)
def test_implementation(factory):
    dot = factory("i", implementation="xla")
    compiled = trace(lambda x, w: dot(x, w, MATMUL), (4, 4), (4, 4)).lower().compile()
    assert xla_collectives(compiled)
    assert not native_calls(compiled)


@pytest.mark.parametrize("factory", FACTORIES)
def test_layers_with_equal_arguments_are_equal(factory):
    def graph(**options):
        return nnx.graphdef(nnx_linear((2,), (2,), dot_general=factory(["i"], **options)))

    assert len({graph(), graph(), graph(compression="q8")}) == 2


@pytest.mark.parametrize(
    ("factory", "arguments", "error", "message"),
    [
        (jr.psum_dot_general, {"compression": "q3"}, ValueError, "'q3' is not accepted"),
        (jr.psum_dot_general, {"compression": "q8", "algorithm": "one_shot"}, ValueError, "always"),
        (jr.all_gather_dot_general, {"implementation": "nccl"}, ValueError, "'nccl' is not"),
        (jr.all_gather_dot_general, {"algorithm": "one_shot"}, ValueError, "no one-shot algorithm"),
        (jr.all_gather_dot_general, {"axis": "i"}, TypeError, "axis='i' is not accepted"),
    ],
)
def test_the_factory_checks_its_arguments(factory, arguments, error, message):
    with pytest.raises(error, match=message):
        factory("i", **arguments)


@pytest.mark.parametrize(
    ("dot", "contracted", "batch", "message"),
    [
        (ROW, ((), ()), ((), ()), "no dimension is contracted"),
        (ROW, ((3,), (0,)), ((), ()), "a contracted dimension is out of bounds"),
        (ROW, ((2,), (0,)), ((), ()), "the lengths (4,) and (2,)"),
        (COLUMN, ((0, 2), (2, 0)), ((), ()), "the lengths (2, 4) and (4, 2)"),
        (COLUMN, ((2,), (2,)), ((0,), (0,)), "no batch dimensions"),
        (COLUMN, ((1,), (1,)), ((), ()), "axis=1 is contracted"),
        (jr.all_gather_dot_general("i", axis=-4), ((1,), (1,)), ((), ()), "axis=-4 is out of"),
    ],
)
def test_dimensions_that_do_not_fit_are_named(dot, contracted, batch, message):
    with pytest.raises(ValueError, match="_dot_general: ") as error:
        trace(lambda x, w: dot(x, w, (contracted, batch)), (2, 3, 4), (2, 3, 4))
    assert message in str(error.value)
    assert "shapes (2, 3, 4) and (2, 3, 4)" in str(error.value)
    assert f"contracted dimensions {contracted[0]} and {contracted[1]}" in str(error.value)


@pytest.mark.parametrize("factory", FACTORIES)
def test_compression_of_integers(factory):
    dot = factory("i", compression="q8")
    with pytest.raises(TypeError, match=f"{factory.__name__}: compression='q8' takes float32"):
        trace(lambda x, w: dot(x, w, MATMUL), (4, 4), (4, 4), dtype=np.int32)


@pytest.mark.parametrize("factory", FACTORIES)
def test_outside_shard_map(factory):
    with pytest.raises(NameError, match=f"Call jaxreduce.{factory.__name__} under"):
        nn.Dense(2, dot_general=factory("i")).init(jax.random.key(0), normal((2, 2)))


def test_the_package_does_not_import_flax():
    code = "import sys, jaxreduce; assert 'flax' not in sys.modules"
    subprocess.run([sys.executable, "-P", "-c", code], check=True, timeout=120)
