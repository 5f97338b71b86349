"""Which ranks are summed, and in what order."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    assert_same_bits,
    compile_checked,
    every_implementation,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    run_with,
    shard_rows,
    xla_collectives,
)
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.x64


@every_implementation
def test_second_axis_of_two(options):
    xs = np.arange(4, dtype=np.float32)
    assert run_with(options, jr.psum, xs, axis="j", mesh=make_mesh(i=2, j=2)).tolist() == [
        1,
        1,
        5,
        5,
    ]


@every_implementation
@pytest.mark.parametrize(
    ("axes", "groups"),
    [
        (("a", "b", "c"), [range(8)]),
        (("c", "a"), [[0, 4, 1, 5], [2, 6, 3, 7]]),
        (["b", "c"], [[0, 1, 2, 3], [4, 5, 6, 7]]),
    ],
)
def test_tuples_of_axes_are_ranked_as_axis_index_counts(axes, groups, options):
    xs = normal((8, 1000))
    result = run_with(options, jr.psum, xs, axis=axes, mesh=make_mesh(a=2, b=2, c=2))
    assert_same_bits(result, oracle.in_groups(oracle.psum, xs, groups))


def test_two_axes_in_one_program():
    xs = normal((8, 50_000))
    rows, columns = [range(4), range(4, 8)], [[r, r + 4] for r in range(4)]
    over_i, over_j, over_both = run(
        lambda x: (jr.psum(x, "i"), jr.psum(x, "j"), jr.psum(jr.psum(x, "j"), "i")),
        xs,
        mesh=make_mesh(i=2, j=4),
    )
    assert_same_bits(over_i, oracle.in_groups(oracle.psum, xs, columns))
    assert_same_bits(over_j, oracle.in_groups(oracle.psum, xs, rows))
    assert_same_bits(over_both, oracle.in_groups(oracle.psum, over_j, columns))


@every_implementation
@pytest.mark.parametrize("order", [[3, 1], [2, 0, 3, 1]])
def test_devices_in_any_order(order, options):
    mesh = Mesh(make_mesh(i=4).devices[order], ("i",))
    xs = normal((len(order), 1000))
    assert_same_bits(run_with(options, jr.psum, xs, mesh=mesh), oracle.psum(xs))


def test_a_permuted_ambient_mesh_gets_its_own_lowering():
    reduce = jax.jit(
        jax.shard_map(
            lambda x: jr.psum(x, "i", implementation="native"), in_specs=P("i"), out_specs=P("i")
        )
    )
    xs = normal((4, 1000))
    for order in ([0, 1, 2, 3], [2, 0, 3, 1]):
        mesh = Mesh(make_mesh(i=4).devices[order], ("i",))
        with jax.set_mesh(mesh):
            assert_same_bits(np.asarray(reduce(shard_rows(xs, mesh))), oracle.psum(xs))


def test_two_meshes_in_one_program():
    flat, square, xs = make_mesh(i=4), make_mesh(a=2, b=2), normal((4, 100))

    def both(x):
        pairs = on_ranks(lambda x: jr.psum(x, "a"), square)(x)
        return on_ranks(lambda x: jr.psum(x, "i"), flat)(pairs)

    compiled = compile_checked(both, xs)
    assert native_calls(compiled) == ["all_reduce"] * 2
    pairs = oracle.in_groups(oracle.psum, xs, [[0, 2], [1, 3]])
    assert_same_bits(np.asarray(compiled(xs)), oracle.psum(pairs))


@pytest.mark.parametrize("ambient", [False, True])
def test_an_argument_that_is_sharded_on_another_mesh(ambient):
    flat, xs = make_mesh(i=4), normal((4, 100))
    x = shard_rows(xs, make_mesh(a=2, b=2))
    reduce = on_ranks(lambda x: jr.psum(x, "i"), flat.abstract_mesh if ambient else flat)
    with jax.set_mesh(flat) if ambient else contextlib.nullcontext():
        compiled = compile_checked(lambda x: (reduce(x), jr.quantize_fp8(x, scale=1.0)[0]), x)
        total, codes = jax.device_get(compiled(x))
    assert sorted(native_calls(compiled)) == ["all_reduce", "quantize_fp8"]
    assert_same_bits(total, oracle.psum(xs))
    assert_same_bits(codes, xs.astype(codes.dtype))


def test_an_export_for_an_abstract_mesh_falls_back():
    mesh = make_mesh(i=4).abstract_mesh
    x = jax.ShapeDtypeStruct((4, 8), np.float32, sharding=jax.NamedSharding(mesh, P("i")))
    reduce = jax.jit(on_ranks(lambda x: jr.psum(x, "i"), mesh))
    assert "all_reduce" in reduce.trace(x).lower(lowering_platforms=("cpu",)).as_text()


@every_implementation
@pytest.mark.parametrize(
    "groups", [[[0, 1, 2], [3, 4, 5]], [[4, 0, 2], [5, 3, 1]], [[5, 0], [4, 1, 3, 2]]]
)
@pytest.mark.parametrize("check_vma", [True, False])
def test_axis_index_groups(groups, check_vma, options):
    def reduce(x, axis, **options):
        options["axis_index_groups"] = groups
        return jr.psum(x, axis, algorithm="two_shot", **options), jr.pmean(x, axis, **options)

    xs = normal((6, 1000))
    sums, means = run_with(options, reduce, xs, check_vma=check_vma)
    assert_same_bits(sums, oracle.in_groups(oracle.psum, xs, groups))
    assert_same_bits(means, oracle.in_groups(oracle.pmean, xs, groups))


def test_an_axis_of_size_one_needs_no_collective():
    mesh, xs = make_mesh(i=2, j=1), normal((2, 10))
    reduce = on_ranks(lambda x: jr.barrier(jr.pmean(x, "j", implementation="native"), "j"), mesh)
    compiled = compile_checked(reduce, xs, native=None)
    assert native_calls(compiled) + xla_collectives(compiled) == []
    assert_same_bits(np.asarray(compiled(xs)), xs)


def test_an_explicit_mesh():
    mesh = Mesh(make_mesh(i=4).devices, ("i",), axis_types=(AxisType.Explicit,))
    xs = normal((4, 100))
    with jax.set_mesh(mesh):
        assert_same_bits(run(lambda x: jr.psum(x, "i"), xs, mesh=mesh), oracle.psum(xs))


def test_groups_may_take_different_branches():
    def reduce_in_first_row(x):
        first = lax.axis_index("i") == 0
        return lax.cond(first, lambda x: jr.pvary(jr.psum(x, "j"), "j"), jnp.negative, x)

    xs = normal((4, 100))
    result = run(reduce_in_first_row, xs, mesh=make_mesh(i=2, j=2))
    assert_same_bits(result[:2], oracle.psum(xs[:2]))
    assert_same_bits(result[2:], -xs[2:])


@needs_xla_collectives
def test_an_abstract_mesh_falls_back():
    mesh, xs = make_mesh(i=4), normal((4, 100))
    reduce = on_ranks(lambda x: jr.psum(x, "i", deterministic=True), mesh.abstract_mesh)
    result = compile_checked(reduce, shard_rows(xs, mesh), native=False)(shard_rows(xs, mesh))
    assert_same_bits(np.asarray(result), oracle.psum(xs))
