"""`jax.checkpoint` saves and recomputes our calls as it does `lax`'s."""

import collections
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import compile_checked, make_mesh, native_calls, normal, on_ranks
from jax import lax
from jax.interpreters import partial_eval as pe
from jax.sharding import PartitionSpec as P
from swapping import assert_like_lax, equations, on_cpus, swap

import jaxreduce as jr

stock = jax.checkpoint_policies


def all_but_gathers(primitive, *_, **__):
    return str(primitive) != "all_gather"


def collectives(primitive, *_, **__):
    return primitive.name in ("all_gather", "reduce_scatter", "psum", "psum_invariant")


POLICIES = {
    "none": None,
    "everything": stock.everything_saveable,
    "dots": stock.dots_saveable,
    "unbatched dots": stock.dots_with_no_batch_dims_saveable,
    "offloaded dots": stock.offload_dot_with_no_batch_dims("device", "pinned_host"),
    "all but gathers": all_but_gathers,
    "collectives": collectives,
}

# Ours, and the same in lax.
LAYERS = {
    "psum": [lambda x, w, m=m: m.psum(x @ w, "i") * x for m in (jr, lax)],
    "psum_scatter": [lambda x, w, m=m: m.psum_scatter(x @ w, "i", tiled=True) for m in (jr, lax)],
    "all_gather": [lambda x, w, m=m: m.all_gather(x, "i", tiled=True) @ w for m in (jr, lax)],
    "stacked gather": [lambda x, w, m=m: m.all_gather(x, "i", axis=1) @ w for m in (jr, lax)],
    "all_gather_matmul": [
        lambda x, w: jr.all_gather_matmul(x, w, "i"),
        lambda x, w: lax.all_gather(x, "i", tiled=True) @ w,
    ],
    "matmul_psum_scatter": [
        lambda x, w: jr.matmul_psum_scatter(x, w, "i"),
        lambda x, w: lax.psum_scatter(x @ w, "i", tiled=True),
    ],
    "all_gather_matmul of columns": [
        lambda x, w: jr.all_gather_matmul(x[:, :4], w, "i", axis=1),
        lambda x, w: lax.all_gather(x[:, :4], "i", axis=1, tiled=True) @ w,
    ],
    "matmul_psum_scatter of columns": [
        lambda x, w: jr.matmul_psum_scatter(x, w, "i", scatter_dimension=1),
        lambda x, w: lax.psum_scatter(x @ w, "i", scatter_dimension=1, tiled=True),
    ],
}

WORK = {
    "dot_general": ["matmul"],
    "psum_invariant": ["sum"],
    "reduce_scatter": ["scatter"],
    "all_gather": ["gather"],
    "jaxreduce_psum": ["sum"],
    "jaxreduce_psum_scatter": ["scatter"],
    "jaxreduce_all_gather": ["gather"],
    "jaxreduce_all_gather_matmul": ["gather", "matmul"],
    "jaxreduce_matmul_psum_scatter": ["matmul", "scatter"],
    "device_put": ["copy"],
}


def step(layer, policy, mesh, activation=jnp.sin):
    loss = jax.checkpoint(lambda x, w: activation(layer(x, w)).sum(), policy=policy)
    return on_ranks(jax.value_and_grad(loss, (0, 1)), mesh)


def work(function, *args):
    jaxpr = jax.make_jaxpr(function)(*args).jaxpr
    used, _ = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
    names = [eqn.primitive.name for eqn in equations(used)]
    return collections.Counter(kind for name in names for kind in WORK.get(name, []))


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", LAYERS)
def test_the_same_work_is_repeated(name, policy):
    mesh, args = make_mesh(i=2), (normal((2, 4, 8)), normal((2, 8, 8), seed=1))
    ours, theirs = (work(step(layer, POLICIES[policy], mesh), *args) for layer in LAYERS[name])
    if "matmul_psum_scatter" in name and "dots" in policy:  # the sum is kept, and not the product
        theirs["scatter"] -= 1
    assert ours == theirs


@pytest.mark.parametrize("policy", ["dots", "offloaded dots", "collectives"])
@pytest.mark.parametrize("name", [name for name in LAYERS if "matmul" in name])
def test_a_partly_kept_matmul_has_the_right_gradients(name, policy):
    mesh, args = make_mesh(i=2), (normal((2, 4, 8)), normal((2, 8, 8), seed=1))
    ours, theirs = LAYERS[name]
    with jax.default_matmul_precision("highest"):
        actual = compile_checked(step(ours, POLICIES[policy], mesh), *args)(*args)
    expected = jax.jit(step(theirs, None, on_cpus(mesh)))(*args)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    jax.tree.map(close, actual, expected)


@pytest.mark.parametrize("to", ["invarying", "reduced"])
def test_a_gathered_weight_of_any_type_is_gathered_again(to):
    def gradients(module, mesh):
        def layer(x, w):
            return x @ module.all_gather(w, "i", tiled=True, to=to)

        return step(layer, None, mesh)

    mesh, args = make_mesh(i=2, j=2), (normal((4, 4, 8)), normal((4, 4, 8), seed=1))
    assert work(gradients(jr, mesh), *args)["gather"] == 2
    with jax.default_matmul_precision("highest"):
        assert_like_lax(functools.partial(gradients, lax), mesh, *args)


def test_a_gather_along_an_axis_of_vmap_is_gathered_again():
    loss = jax.checkpoint(lambda x: jnp.sin(jr.all_gather(x, "v", tiled=True)).sum())
    xs = normal((4, 3))
    gradients = jax.vmap(jax.grad(loss), axis_name="v")(xs)
    np.testing.assert_allclose(gradients, 4 * np.cos(xs), rtol=1e-5)


@pytest.mark.parametrize("name", ["all_gather_matmul", "all_gather_matmul of columns"])
def test_a_gather_with_an_unused_product_multiplies_nothing(name):
    mesh, args = make_mesh(i=2), (normal((2, 4, 8)), normal((2, 8, 8)))
    ours, theirs = LAYERS[name]
    function = step(ours, None, mesh, activation=lambda y: y)
    assert work(function, *args) == {"matmul": 3, "gather": 2, "scatter": 1}
    with jax.default_matmul_precision("highest"):
        actual = compile_checked(function, *args)(*args)
    expected = jax.jit(step(theirs, None, on_cpus(mesh), activation=lambda y: y))(*args)
    close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)
    jax.tree.map(close, actual, expected)


def test_a_policy_can_save_the_fused_norms_sum():
    def layer(x, w):
        return jr.psum_rms_norm(x @ w, x, w[0], "i")[0]

    def norms(policy):
        function = step(layer, policy, make_mesh(i=2))
        rows = jr.explain(function, normal((2, 4, 8)), normal((2, 8, 8)))
        return [row.operation for row in rows].count("psum_rms_norm")

    assert (norms(None), norms(collectives)) == (2, 1)


def test_a_policy_that_looks_at_sizes_divides_a_call():
    def large(primitive, *avals, **_):
        return primitive.name == "psum_invariant" and avals[0].size > 8

    def layer(x, w):
        total, first = jr.psum((x, w[0]), "i")
        return total * first[None] * x

    rows = jr.explain(step(layer, large, make_mesh(i=2)), normal((2, 4, 8)), normal((2, 8, 8)))
    assert [row.shape for row in rows[:2]] == ["float32[4,8], float32[8]", "float32[8]"]


def temporary_bytes(function, mesh, *specs):
    args = [
        jax.ShapeDtypeStruct(shape, np.float32, sharding=jax.NamedSharding(mesh, spec))
        for shape, spec in specs
    ]
    compiled = jax.jit(function).lower(*args).compile()
    return compiled.memory_analysis().temp_size_in_bytes, native_calls(compiled)


def test_scanned_fsdp_layers_need_the_memory_of_lax():
    mesh, specs = make_mesh(i=4), (P(None, "i"), P("i"))

    def loss(gather):
        @functools.partial(jax.checkpoint, policy=all_but_gathers)
        def layer(x, w):
            return jnp.tanh(x @ gather(w, "i", tiled=True)), None

        def total(ws, x):
            return lax.psum(lax.scan(layer, x, ws)[0].sum(), "i")

        return jax.shard_map(total, mesh=mesh, in_specs=specs, out_specs=P())

    shapes = list(zip([(32, 1024, 1024), (64, 1024)], specs, strict=True))
    limit = 1.1 * temporary_bytes(jax.grad(loss(lax.all_gather)), mesh, *shapes)[0]
    for function in (loss(jr.all_gather), swap(loss(lax.all_gather))):
        size, calls = temporary_bytes(jax.grad(function), mesh, *shapes)
        assert size <= limit
        assert calls.count("all_gather") == 2
