"""Every kind of lax collective becomes ours, wherever it is, and keeps its value and gradient."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    NATIVE,
    assert_same_bits,
    compile_checked,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    shard_rows,
    xla_collectives,
)
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from swapping import assert_like_lax, calls, equations, on_cpus, swap

import jaxreduce as jr
from jaxreduce._src.passes.jaxpr.lax_collectives import SPECS, why_left

pytestmark = [pytest.mark.filterwarnings("error:jaxreduce"), pytest.mark.x64]
either_check = pytest.mark.parametrize("check_vma", [True, False])


def with_gradient(function):
    def loss(x):
        y = function(x)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(y)), y

    return jax.grad(loss, has_aux=True)


def plain_collectives(x, axes):
    return (
        lax.psum(x, axes) * x,
        lax.pmean(x, axes) * x,
        lax.psum_scatter(x, axes),
        lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True),
        lax.all_gather(x, axes, axis=2),
        lax.all_gather(x, axes, axis=1, tiled=True),
        lax.all_gather(x, axes, axis=1, to="invarying") * x[:, None],
    )


def reduced_collectives(x, axes):
    partial = lax.pcast(x, axes, to="unreduced")
    gathered = lax.all_gather(x, axes, axis=1, tiled=True, to="reduced")
    reduced = lax.pcast(jnp.cos(lax.psum(partial, axes)), axes, to="reduced")
    return (
        lax.psum_scatter(partial, axes),
        lax.pcast(gathered, axes, to="varying"),
        lax.pcast(reduced, axes, to="varying") * x,
    )


@pytest.mark.parametrize(
    ("collectives", "check_vma"),
    [(plain_collectives, True), (plain_collectives, False), (reduced_collectives, True)],
)
@pytest.mark.parametrize("where", ["outside", "under grad", "an axis at a time"])
def test_every_collective_and_its_gradient(collectives, check_vma, where):
    body = functools.partial(collectives, axes=("j", "i"))
    swapped_body = {
        "outside": None,
        "under grad": with_gradient(swap(body)),
        "an axis at a time": swap(with_gradient(swap(body, axes="i"))),
    }[where]
    assert_like_lax(
        lambda mesh: on_ranks(with_gradient(body), mesh, check_vma),
        make_mesh(i=2, j=2),
        normal((4, 4, 8)),
        swapped=swapped_body and (lambda mesh: on_ranks(swapped_body, mesh, check_vma)),
    )


def test_index_groups():
    def body(x):
        groups = {"axis_name": "i", "axis_index_groups": [[3, 0], [1, 2]]}
        return lax.psum(x, **groups), lax.psum_scatter(x, **groups), lax.all_gather(x, **groups)

    program = functools.partial(on_ranks, with_gradient(body), check_vma=False)
    assert_like_lax(program, make_mesh(i=4), normal((4, 2, 3)))


def test_gathers_of_integers_and_keys():
    def body(x):
        keys = lax.all_gather(jax.vmap(jax.random.key)(x), "i", tiled=True)
        return lax.all_gather(x, "i"), jax.random.key_data(keys)

    swapped = swap(body, compression="q8", where="all")
    assert_like_lax(
        functools.partial(on_ranks, body),
        make_mesh(i=2),
        np.arange(128, dtype=np.int32).reshape(2, 64),
        swapped=functools.partial(on_ranks, swapped),
    )


@jax.custom_jvp
def with_jvp_rule(x):
    return lax.psum(x, "i")


@with_jvp_rule.defjvp
def _(primals, tangents):
    return lax.psum(primals[0], "i"), 3 * lax.psum(tangents[0], "i")


@jax.custom_vjp
def with_vjp_rule(x):
    return lax.psum(x, "i")


with_vjp_rule.defvjp(
    lambda x: (lax.psum(x, "i"), lax.all_gather(x, "i")),
    lambda rows, ct: (lax.psum(rows[0] * ct, "i") * rows[1],),
)


def nested_loss(w, x):
    def layer(y, _):
        return jnp.sin(lax.psum(y * w, "i")) * x, None

    y, _ = lax.scan(jax.checkpoint(layer), x, length=2)
    y = lax.cond(w[0] > 0, jax.jit(lambda v: lax.pmean(v * w, "i")), lambda v: w, y) * x
    y = jax.checkpoint(lambda v: jnp.sin(with_jvp_rule(v)))(y) * x
    y = jax.jit(lambda v: with_vjp_rule(v) * jnp.where(v > 0, w, v))(y)
    _, constant = lax.while_loop(
        lambda carry: carry[0] < lax.pmean(jnp.sum(x * 0 + 0.25), "i"),
        lambda carry: (carry[0] + 1, lax.pmean(carry[1], "i") * x),
        (0.0, lax.stop_gradient(y)),
    )
    return lax.psum(jnp.sum(y * constant), "i")


@pytest.mark.parametrize(
    ("order", "check_vma"),
    [("swap(grad)", True), ("swap(grad)", False), ("grad(swap)", True), ("grad(swap(jit))", False)],
)
def test_control_flow_and_custom_rules(check_vma, order):
    def loss(mesh):
        specs = {"in_specs": (P(), P("i")), "out_specs": P()}
        return jax.shard_map(nested_loss, mesh=mesh, check_vma=check_vma, **specs)

    swapped = {
        "swap(grad)": None,
        "grad(swap)": lambda mesh: jax.value_and_grad(swap(loss(mesh))),
        "grad(swap(jit))": lambda mesh: jax.value_and_grad(swap(jax.jit(loss(mesh)))),
    }[order]
    w, x = np.abs(normal(8)), normal(16, seed=1)
    assert_like_lax(lambda m: jax.value_and_grad(loss(m)), make_mesh(i=2), w, x, swapped=swapped)


@pytest.mark.parametrize("option", ["symbolic_zeros", "optimize_remat"])
def test_options_of_custom_vjp(option):
    def forward(x, y):
        x, y = (getattr(operand, "value", operand) for operand in (x, y))
        return lax.psum(x, "i") * y, y

    function = jax.custom_vjp(lambda x, y: lax.psum(x, "i") * y)
    function.defvjp(forward, lambda y, ct: (lax.psum(ct, "i") * y, None), **{option: True})
    body = jax.checkpoint(lambda x: function(x, x))
    assert_like_lax(
        functools.partial(on_ranks, with_gradient(body)),
        make_mesh(i=2),
        normal((2, 4)),
        swapped=functools.partial(on_ranks, with_gradient(swap(body))),
    )


@either_check
def test_second_derivatives_and_batches_of_a_swapped_function(check_vma):
    def program(wrap, mesh):
        @jax.shard_map(mesh=mesh, in_specs=P(), out_specs=P(), check_vma=check_vma)
        def loss(w):
            return lax.psum(jnp.sin(w * lax.axis_index("i").astype(w.dtype)).sum() ** 2, "i")

        return jax.vmap(jax.hessian(wrap(loss)))

    plain, swapped = functools.partial(program, lambda f: f), functools.partial(program, swap)
    assert_like_lax(plain, make_mesh(i=3), normal((2, 4)), swapped=swapped)


@either_check
def test_an_explicit_mesh(check_vma):
    def program(wrap, mesh):
        @jax.shard_map(mesh=mesh, in_specs=(P("j"), P("i")), out_specs=P(), check_vma=check_vma)
        def loss(w, x):
            return lax.psum(jnp.sin(lax.all_gather(w, "j", tiled=True) * x).sum(), ("i", "j"))

        def gradient(w, x):
            w, x = jax.reshard((w, x), (NamedSharding(mesh, P("j")), NamedSharding(mesh, P("i"))))
            return jax.grad(wrap(loss))(w, x)

        return gradient

    mesh = make_mesh(i=2, j=2).update(axis_types=(AxisType.Explicit,) * 2)
    w, x = normal(4), normal(8)
    with jax.set_mesh(mesh):
        actual = compile_checked(program(swap, mesh), w, x)(w, x)
    with jax.set_mesh(on_cpus(mesh)):
        expected = jax.jit(program(lambda f: f, on_cpus(mesh)))(w, x)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_sum_has_our_bits(dtype):
    x = normal((5, 100), dtype)
    assert_same_bits(run(swap(lambda x: lax.psum(x, "i")), x), oracle.psum(x))


def test_compression_spares_scalars_and_our_own_calls():
    def body(x):
        return lax.psum((x, x[:31], x[0]), "i"), jr.psum(x, "i", **NATIVE)

    x = normal((4, 64))
    (large, short, scalar), own = run(swap(body, compression="q4", where="all"), x)
    assert_same_bits(large, run(lambda x: jr.psum(x, "i", compression="q4", **NATIVE), x))
    assert_same_bits(short, oracle.psum(x)[:31])
    assert_same_bits(scalar, oracle.psum(x)[0])
    assert_same_bits(own, oracle.psum(x))


def test_a_dtype_that_cant_be_compressed_warns():
    function = on_ranks(lambda x: lax.psum(x, "i"), make_mesh(i=2))
    with pytest.warns(UserWarning, match="sends complex64 values without compression='q8'"):
        found = calls(
            jr.swap_psum(function, compression="q8", where="all"), np.ones((2, 64), np.complex64)
        )
    assert found == [(("i",), None)]


@pytest.mark.parametrize(
    ("collective", "expected"),
    [
        (lambda x: lax.psum(x, "data"), [(("data",), "q8")]),
        (lambda x: lax.psum(x, ("data", "model")), [(("model",), None), (("data",), "q8")]),
        (
            lambda x: lax.psum_scatter(x, ("data", "model")),
            [(("data",), "q8"), (("model",), None)],
        ),
    ],
)
def test_nested_swaps_compress_only_the_chosen_axis(collective, expected):
    body = on_ranks(
        lambda x: (collective(x), lax.all_gather(x, "model")), make_mesh(data=2, model=2)
    )
    inner = jr.swap_psum(body, axes="data", compression="q8", where="all")
    x = normal((4, 4, 32))
    assert calls(inner, x) == [call for call in expected if call[1]]
    assert calls(jr.swap_psum(inner), x) == expected


@either_check
def test_nested_swaps_under_grad(check_vma):
    @jax.shard_map(
        mesh=make_mesh(data=2, model=2), in_specs=P(), out_specs=P("data"), check_vma=check_vma
    )
    def scaled(w):
        return lax.psum((w * lax.axis_index(("data", "model")).astype(w.dtype))[:1], "model")

    nested = jr.swap_psum(jr.swap_psum(scaled, axes="data", compression="q8"))
    gradient = jax.grad(lambda w: nested(w)[0])
    found = calls(gradient, normal(64))
    assert (("data",), "q8") in found
    assert all(axes == ("data",) for axes, compression in found if compression)
    assert not re.search(r"= psum", str(jax.make_jaxpr(gradient)(normal(64))))


def test_index_groups_cant_be_parted_by_axis():
    def body(x):
        return lax.psum(x, ("i", "j"), axis_index_groups=[[0, 3], [1, 2]])

    with pytest.raises(ValueError, match="Choose all of those axes, or none"):
        calls(swap(on_ranks(body, make_mesh(i=2, j=2), False), axes="i"), normal((4, 2)))


def test_a_sum_over_a_mesh_axis_and_a_vmap_axis():
    def body(x):
        return lax.psum(x, ("v", "i"))

    def program(inner, mesh):
        return on_ranks(jax.vmap(inner, axis_name="v"), mesh, check_vma=False)

    plain, mesh, x = functools.partial(program, body), make_mesh(i=2), normal((2, 3, 4))
    assert_like_lax(plain, mesh, x)
    assert_like_lax(plain, mesh, x, swapped=functools.partial(program, swap(body)))


def test_compression_reaches_unreduced_sums():
    def body(x):
        return lax.psum(lax.pcast(x, "i", to="unreduced"), "i")

    x = normal((2, 64))
    expected = run(lambda x: jr.psum(x, "i", compression="q8", **NATIVE), x)
    assert_same_bits(run(swap(body, compression="q8", where="all"), x), expected)


def test_small_integers_and_vmap_axes_stay_and_say_why():
    def body(x):
        over_vmap = jax.vmap(lambda y: lax.psum(y, "v"), axis_name="v")(x)
        return lax.psum(x, "i"), lax.psum(x.astype(jnp.int4), "i"), over_vmap

    def reasons(function):
        jaxpr = jax.make_jaxpr(on_ranks(function, make_mesh(i=2), False))(normal((2, 3))).jaxpr
        return [why_left(eqn) for eqn in equations(jaxpr) if eqn.primitive.name in SPECS]

    over_vmap, swapped, integers = reasons(body)
    assert "vmap" in over_vmap and swapped is None and "not sum int4" in integers
    assert reasons(swap(body)) == [over_vmap, integers]


@needs_xla_collectives
def test_the_original_is_unaffected():
    mesh = make_mesh(i=2)
    function, x = (
        jax.jit(on_ranks(lambda x: lax.psum(x, "i"), mesh)),
        shard_rows(normal((2, 3)), mesh),
    )
    for candidate in (function, swap(function), function):
        compiled = candidate.lower(x).compile()
        assert bool(xla_collectives(compiled)) == (candidate is function)
        assert bool(native_calls(compiled)) != (candidate is function)


def test_equations_keep_their_source():
    def body(x):
        with jax.named_scope("here"):
            x = lax.psum_scatter(x, "i")
        return lax.psum(x, "i")

    def sources(function):
        jaxpr = jax.make_jaxpr(function)(normal((2, 2))).jaxpr
        return [
            (str(eqn.source_info.name_stack), frame.line_num)
            for eqn in equations(jaxpr)
            if "psum" in eqn.primitive.name or "scatter" in eqn.primitive.name
            for frame in eqn.source_info.traceback.frames
            if frame.function_name.endswith("test_equations_keep_their_source.<locals>.body")
        ]

    function = on_ranks(body, make_mesh(i=2))
    assert len(sources(function)) == 2
    assert sources(swap(function)) == sources(function)
