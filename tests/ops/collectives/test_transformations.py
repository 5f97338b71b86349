"""Our collectives under JAX's transformations. `lax` on CPU devices is the reference."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_same_bits,
    compile_checked,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
)
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.x64

LAX = types.SimpleNamespace(
    psum=lax.psum,
    pmean=lax.pmean,
    psum_scatter=lax.psum_scatter,
    all_gather=lax.all_gather,
    pvary=lambda x, axes: lax.pcast(x, axes, to="varying"),
    barrier=lambda x, axes: x,
)


def layer(ops, x):
    return jnp.sin(ops.pvary(ops.psum(jnp.cos(x), "i"), "i") * x)


def loss(ops, x):
    return ops.pmean(layer(ops, x).sum(), ("i", "j"))


def scanned(ops, x):
    return lax.scan(lambda carry, _: (layer(ops, carry), None), x, length=3)[0]


def with_custom_jvp(ops, x):
    """One call carries both a primal and its tangent."""
    square = jax.custom_jvp(lambda x: ops.psum(x * x, "i"))
    square.defjvp(lambda xs, ts: ops.psum((xs[0] * xs[0], 2 * xs[0] * ts[0]), "i"))
    return jnp.sin(square(x))


def with_custom_vjp(ops, x):
    mixed = jax.custom_vjp(jnp.sin)
    mixed.defvjp(lambda x: (jnp.sin(x), x), lambda x, ct: (layer(ops, x * ct),))
    return mixed(x)


def gather_scatter(ops, x):
    gathered = ops.all_gather(jnp.cos(x), "i", axis=1, tiled=True)
    return jnp.sin(ops.psum_scatter(gathered * x[:, :1], "j", scatter_dimension=1, tiled=True))


def gradient(function):
    return lambda ops, x: jax.grad(lambda x: function(ops, x).sum())(x)


PROGRAMS = {
    "plain": layer,
    "invariant_input": gradient(lambda ops, x: jnp.sin(ops.psum(ops.psum(x, "i"), "i"))),
    "jvp": lambda ops, x: jax.jvp(functools.partial(layer, ops), (x,), (x * x,)),
    "grad": gradient(loss),
    "second_order": gradient(gradient(loss)),
    "jacfwd": lambda ops, x: jax.jacfwd(functools.partial(layer, ops))(x[0]),
    "unused_leaf": gradient(lambda ops, x: jnp.sin(ops.psum({"a": x, "b": x * x}, "i")["b"])),
    "constant_leaf": gradient(
        lambda ops, x: jnp.multiply(*ops.psum((x, lax.stop_gradient(x)), "i"))
    ),
    "vmap": lambda ops, x: jax.vmap(functools.partial(layer, ops), in_axes=1)(x),
    "vmap_of_some_leaves": lambda ops, x: jax.vmap(lambda row: ops.psum((row, x), "j"))(x),
    "vmap_of_grad": lambda ops, x: jax.vmap(functools.partial(gradient(loss), ops))(x),
    "scan": gradient(scanned),
    "while": lambda ops, x: lax.while_loop(
        lambda c: c[0] < 3, lambda c: (c[0] + 1, layer(ops, c[1])), (0, x)
    )[1],
    "cond": gradient(
        lambda ops, x: lax.cond(ops.psum(x.sum(), "i") > 0, lambda: layer(ops, x), lambda: x)
    ),
    "remat": gradient(lambda ops, x: jax.checkpoint(functools.partial(scanned, ops))(x)),
    "inner_jit": gradient(lambda ops, x: jax.jit(functools.partial(layer, ops))(x)),
    "custom_jvp": gradient(with_custom_jvp),
    "custom_vjp": gradient(with_custom_vjp),
    "gather_scatter": gradient(gradient(gather_scatter)),
    "gather_scatter_jvp": lambda ops, x: jax.jvp(
        functools.partial(gather_scatter, ops), (x,), (x * x,)
    ),
    "gather_scatter_vmap": lambda ops, x: jax.vmap(functools.partial(gather_scatter, ops), 1)(
        jnp.stack([x, -x], 1)
    ),
    "gather_invarying": gradient(lambda ops, x: ops.all_gather(x, "i", to="invarying") ** 2),
    "barrier": gradient(lambda ops, x: jnp.multiply(*ops.barrier((layer(ops, x), x), "j"))),
}


def cpu_mesh():
    return Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("i", "j"))


def assert_close(actual, expected):
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4, strict=True)
    jax.tree.map(close, jax.device_get(actual), jax.device_get(expected))


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", PROGRAMS)
def test_values_and_types_are_those_of_lax(name, check_vma):
    def results_and_types(ops, mesh):
        seen = []

        def program(x):
            results = PROGRAMS[name](ops, x)
            seen.extend(str(jax.typeof(y)) for y in jax.tree.leaves(results))
            return results

        # The predicate of the cond varies along j, so JAX marks its operands with its own pvary.
        native = ops is jr if name != "cond" else None
        return run(program, normal((4, 3, 5)), mesh=mesh, native=native, check_vma=check_vma), seen

    actual, our_types = results_and_types(jr, make_mesh(i=2, j=2))
    expected, their_types = results_and_types(LAX, cpu_mesh())
    assert our_types == their_types
    assert_close(actual, expected)


@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize("name", ["plain", "gather_scatter_jvp", "barrier"])
def test_eager(name, check_vma, caplog):
    xs = normal((4, 3, 5))
    expected = on_ranks(functools.partial(PROGRAMS[name], LAX), cpu_mesh(), check_vma)(xs)
    caplog.set_level("DEBUG", "jaxreduce")
    jax.clear_caches()
    mesh = make_mesh(i=2, j=2)
    assert_close(on_ranks(functools.partial(PROGRAMS[name], jr), mesh, check_vma)(xs), expected)
    plans = [record.args[-1] for record in caplog.records if record.name == "jaxreduce"]
    assert {plan.implementation(x) for plan in plans for x in plan.launches} == {"native"}


def data_parallel_loss(mesh, check_vma=True, **options):
    def local(weights, x):
        w, b = jr.pvary(weights, "i", **options)
        return jr.pmean(jnp.tanh(x[0] * w + b).sum(), "i")

    specs = {"in_specs": (P(), P("i")), "out_specs": P()}
    return jax.shard_map(local, mesh=mesh, check_vma=check_vma, **specs)


@pytest.mark.parametrize("check_vma", [True, pytest.param(False, marks=needs_xla_collectives)])
def test_gradient_from_outside_the_shard_map(check_vma):
    weights, xs = (normal(5, seed=1), normal(5, seed=2)), normal((4, 5))
    expected = jax.grad(lambda ws: jnp.tanh(xs * ws[0][None] + ws[1][None]).sum() / 4)(weights)
    gradients = jax.grad(data_parallel_loss(make_mesh(i=4), check_vma))
    compiled = compile_checked(gradients, weights, xs, native=check_vma or None)
    assert_close(compiled(weights, xs), expected)
    if check_vma:
        assert native_calls(compiled) == ["all_reduce"]  # for both weights


def test_the_options_of_pvary_reach_its_gradient():
    gradients = jax.grad(data_parallel_loss(make_mesh(i=2), algorithm="two_shot"))
    lowered = jax.jit(gradients).lower((normal(5), normal(5)), normal((2, 5)))
    assert 'algorithm = "two_shot"' in lowered.as_text()


def test_the_gradient_within_index_groups():
    groups, xs = [[0, 3], [2, 1]], normal((4, 10))
    reduce = functools.partial(jr.pmean, axis_name="i", axis_index_groups=groups)
    result = run(lambda x: jax.vjp(reduce, x)[1](x)[0], xs)
    assert_same_bits(result, oracle.in_groups(oracle.pmean, xs, groups))


@pytest.mark.parametrize("algorithm", [None, "one_shot", "two_shot"])
def test_an_axis_of_vmap(algorithm):
    xs = normal((5, 100), jnp.bfloat16)
    options = {"deterministic": True, "algorithm": algorithm}
    both = jax.vmap(lambda x: jr.barrier(jr.pmean((x, xs[0]), "v", **options), "v"), axis_name="v")
    mapped, unmapped = jax.device_get(both(xs))
    assert_same_bits(mapped, oracle.pmean(xs))
    assert_same_bits(unmapped, xs[0])


def test_gradients_over_an_axis_of_vmap():
    def gradients(ops, **options):
        def total(x):
            return jnp.sin(ops.pmean(x * x, "v", **options))

        outer = jax.grad(lambda xs: jax.vmap(total, axis_name="v")(xs).sum())
        return outer(normal(5)), jax.vmap(jax.grad(total), axis_name="v")(normal(5))

    assert_close(gradients(jr, deterministic=True), gradients(LAX))


@needs_xla_collectives
@pytest.mark.parametrize("algorithm", ["one_shot", "two_shot"])
def test_a_mesh_axis_and_a_vmap_axis_together(algorithm):
    def reduce(x):
        total, pull = jax.vjp(lambda x: jr.psum(x, ("i", "v"), algorithm=algorithm), x)
        return total, pull(x)[0]

    xs = normal((2, 3, 10))
    results = run(jax.vmap(reduce, axis_name="v"), xs, native=False, check_vma=False)
    assert_same_bits(np.stack(results), oracle.psum(xs.reshape(6, 10)))


def test_a_vmap_axis_that_shadows_a_mesh_axis():
    xs = normal((2, 3, 4))
    inner = jax.vmap(lambda x: jr.psum(x, "i"), axis_name="i", out_axes=None)
    assert_close(run(inner, xs, native=None, check_vma=False), xs.sum(1))


def test_constants_stay_static():
    def check(x):
        assert (jr.psum(1, "i"), jr.pmean(3.0, "i")) == (4, 3.0)
        assert jr.psum(1, "i", axis_index_groups=[[0, 1], [2, 3]]) == 2
        assert jr.psum({}, "i") == {}
        assert jr.psum(x, ()) is x
        return jr.pmean(np.float16([1, 30000]), "i")  # not static, so that it doesn't overflow

    assert run(check, normal(4)).tolist() == [[1, 30000]] * 4


@needs_xla_collectives
def test_an_unreduced_value():
    def reduce(x, **options):
        return jr.psum(lax.pcast(x, "i", to="unreduced"), "i", **options)

    mesh = Mesh(make_mesh(i=2).devices, ("i",), axis_types=(jax.sharding.AxisType.Explicit,))
    xs = normal((2, 4))
    assert_same_bits(run(reduce, xs, mesh=mesh, native=False), oracle.psum(xs))
    with pytest.raises(ValueError, match="Remove deterministic=True"):
        run(functools.partial(reduce, deterministic=True), xs, mesh=mesh)


def test_beside_unused_calls_on_empty_arrays():
    """They make XLA lose the handlers of the FFI calls in their function."""

    def program(x):
        for _ in range(2):
            x = jnp.vstack([jr.psum(x, "i"), x[len(x) :]])
        return x

    assert (run(program, np.ones((2, 4, 8), np.float32), check_vma=False) == 4).all()
