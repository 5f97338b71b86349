"""`swap_psum` and `enable` take over exchanges, extrema and sums of integers."""

import contextlib

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from enabling import assert_all_taken, compile_enabled, place, run_enabled
from exchanging import ragged_tables
from harness import (
    NATIVE,
    assert_same_bits,
    make_mesh,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    shard_rows,
)
from jax import lax
from swapping import assert_like_lax, on_cpus

import jaxreduce as jr

pytestmark = pytest.mark.kernels


def with_swap(function, *stacked, mesh=None, **options):
    return run(jr.swap_psum(function, **options), *stacked, mesh=mesh)


def with_enable(function, *stacked, mesh=None, **options):
    return run_enabled(function, *stacked, mesh=mesh, **options)[0]


both_passes = pytest.mark.parametrize("run_in_pass", [with_swap, with_enable])


def everything(x):
    counts = (x * 100).astype(jnp.int32)
    return [
        lax.all_to_all(x, "i", 0, 1, tiled=True),
        lax.all_to_all(counts, ("j", "i"), 0, 0),
        lax.all_to_all(x[:2], ("i", "j"), 0, 1, axis_index_groups=[[3, 0], [1, 2]]),
        lax.ppermute([x, counts[0, :3]], "j", [(0, 1), (1, 0)]),
        *(
            lax.ppermute(x, ("i", "j"), perm)
            for perm in ([(3, 1)], [(0, 2), (2, 3)], [(0, 0), (1, 2)])
        ),
        *(f(y, ("i", "j")) for f in (lax.pmax, lax.pmin) for y in (x, counts)),
        lax.psum(counts, "i"),
    ]


@both_passes
@pytest.mark.parametrize("length", [5, 40_000])
@pytest.mark.x64
def test_the_results_are_those_of_lax(run_in_pass, length):
    mesh, xs = make_mesh(i=2, j=2), normal((4, 4, length))
    expected = jax.jit(on_ranks(everything, on_cpus(mesh)))(xs)
    jax.tree.map(np.testing.assert_array_equal, run_in_pass(everything, xs, mesh=mesh), expected)


@both_passes
def test_a_ragged_exchange_and_its_gradient(run_in_pass):
    def function(x, output, *tables):
        y, pullback = jax.vjp(lambda x: lax.ragged_all_to_all(x, output, *tables, axis_name="i"), x)
        return y, *pullback(y), output

    rows, tables = ragged_tables(np.random.default_rng(0).integers(1, 5, (3, 3, 2)))
    xs, outputs = (normal((3, n, 6)) for n in rows)
    ys, gradients, kept = run_in_pass(function, xs, outputs, *tables)
    assert_same_bits(ys, oracle.ragged_all_to_all(xs, outputs, *tables))
    assert_same_bits(kept, outputs)
    assert ((gradients == xs) | (gradients == 0)).all()
    assert np.count_nonzero(gradients[..., 0]) == tables[1].sum()


@both_passes
@pytest.mark.parametrize("perm", [[(3, 0)], [(0, 1), (1, 2)]])
@pytest.mark.parametrize("axes", [{"data": 2, "i": 4}, {"i": 4, "data": 2}])
def test_an_idle_stage_does_not_wait_for_another_pipeline(run_in_pass, perm, axes):
    def pipeline(x):
        steps = 2 + lax.axis_index("data")
        return lax.fori_loop(0, steps, lambda _, x: x + lax.ppermute(x, "i", perm), x)

    moves = np.eye(4, dtype=np.float32)
    for source, target in perm:
        moves[target, source] = 1
    xs = np.arange(8, dtype=np.float32).reshape(2, 4)
    expected = np.stack([np.linalg.matrix_power(moves, 2 + d) @ xs[d] for d in range(2)])
    order = "C" if next(iter(axes)) == "data" else "F"
    ys = run_in_pass(pipeline, xs.ravel(order), mesh=make_mesh(**axes))
    assert_same_bits(ys, expected.ravel(order))


@pytest.mark.x64
def test_the_swap_reaches_the_gradient_of_a_pipeline():
    def program(mesh):
        def loss(x):
            def step(h, _):
                h = lax.all_to_all(jnp.tanh(h), "i", 0, 1, tiled=True).reshape(h.shape)
                return lax.ppermute(h, "i", [(0, 1), (1, 2), (2, 3)]) + x, None

            y = lax.scan(jax.checkpoint(step), x, length=3)[0]
            return ((y - lax.pmax(lax.stop_gradient(y), "i")) ** 2).sum()

        return on_ranks(jax.grad(loss), mesh)

    assert_like_lax(program, make_mesh(i=4), normal((4, 4, 3)))


@both_passes
@pytest.mark.parametrize(
    ("where", "compressed"),
    [(None, ()), ("gradients", ()), ("all", (0, 1)), (lambda t: t.operation == "ppermute", (1,))],
)
@pytest.mark.filterwarnings("ignore:jaxreduce.swap_psum compresses nothing")
def test_an_exchange_is_compressed_only_if_where_asks(run_in_pass, where, compressed):
    def function(x):
        return (
            lax.all_to_all(x, "i", 0, 0),
            lax.ppermute(x, "i", [(0, 1), (1, 0)]),
            lax.pmax(x, "i"),
        )

    xs = normal((2, 2, 1 << 17))
    sent = [oracle.decoded(xs, "q8" if i in compressed else None) for i in range(2)]
    expected = sent[0].swapaxes(0, 1), sent[1][::-1], xs.max(0)
    jax.tree.map(
        assert_same_bits, run_in_pass(function, xs, compression="q8", where=where), expected
    )


@pytest.mark.parametrize("compresses_gradient", [True, False])
def test_a_function_decides_apart_on_the_gradient_of_an_exchange(compresses_gradient):
    def there_and_back(x):
        swapped = jr.swap_psum(
            lambda y: lax.all_to_all(y, "i", 0, 0),
            compression="q4",
            where=lambda transfer: transfer.is_gradient == compresses_gradient,
        )
        y, pullback = jax.vjp(swapped, x)
        return y, *pullback(x)

    xs = normal((2, 2, 64))
    expected = [xs, oracle.decoded(xs, "q4")][:: 1 if compresses_gradient else -1]
    for actual, sent in zip(run(there_and_back, xs), expected, strict=True):
        assert_same_bits(actual, sent.swapaxes(0, 1))


def ragged_by_rank(x, output):
    sizes = jnp.full(2, len(x) // 2, jnp.int32)
    tables = sizes * np.int32([0, 1]), sizes, sizes * lax.axis_index("i"), sizes
    return lax.ragged_all_to_all(x, output, *tables, axis_name="i")


def test_the_swap_does_not_pad_short_pieces_to_compress_them():
    def function(x):
        return ragged_by_rank(x, x), lax.all_to_all(x[:32], "i", 0, 0, tiled=True)

    swapped = jr.swap_psum(on_ranks(function, make_mesh(i=2)), compression="q8", where="all")
    reasons = [row.reason for row in jr.explain(swapped, normal((2, 256)))]
    assert reasons == ["not compressed: it has fewer than 32 values"] * 2


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (
            jax.vmap(lambda y: lax.pmax(y, ("v", "i")), axis_name="v"),
            "also runs along an axis of vmap",
        ),
        (lambda x: lax.ppermute(x, ("j", "i"), [(0, 1)]), "its axes are not in the mesh's order"),
    ],
)
def test_what_the_swap_leaves(function, reason):
    program = on_ranks(function, make_mesh(i=2, j=2), check_vma=False)
    with pytest.warns(UserWarning, match=reason):
        assert "jaxreduce" not in str(jax.make_jaxpr(jr.swap_psum(program))(normal((4, 3))))


def test_enable_takes_what_xla_inserts_to_reshard():
    mesh, x = make_mesh(i=4), normal((8, 12))
    by_rows, by_columns = (jax.NamedSharding(mesh, jax.P(*s)) for s in (["i"], [None, "i"]))
    function = jax.jit(
        lambda x: (x, jnp.roll(x, 1, 0), x.max()), out_shardings=(by_columns, by_rows, None)
    )
    compiled = compile_enabled(function, place(x, mesh, "i"))
    assert_all_taken(compiled)
    assert {row.operation for row in jr.explain(compiled)} == {"all_to_all", "ppermute", "pmax"}
    jax.tree.map(
        np.testing.assert_array_equal, compiled(place(x, mesh, "i")), (x, np.roll(x, 1, 0), x.max())
    )


@needs_xla_collectives
@pytest.mark.parametrize("swaps", [True, False])
def test_a_demand_for_native_sums_lets_an_exchange_fall_back(swaps):
    mesh, xs = make_mesh(i=12), normal((12, 12))
    function = on_ranks(lambda x: (lax.all_to_all(x, "i", 0, 0), lax.pmax(x, "i")), mesh)
    with contextlib.nullcontext() if swaps else jr.enable(**NATIVE):
        exchanged, largest = jax.jit(jr.swap_psum(function, **NATIVE) if swaps else function)(xs)
    assert_same_bits(np.asarray(exchanged), xs.T)
    assert_same_bits(np.asarray(largest), xs.max(0))


def test_explain_gives_the_same_rows_before_and_after_compiling():
    def function(x, experts):
        tokens, routing = jr.moe_dispatch(x, experts, "i", num_experts=4, compression="q8")
        y = jr.moe_combine(tokens, jnp.ones(experts.shape), routing, "i")
        y = jr.ragged_all_to_all(y, x, *[experts[:, 0]] * 4, axis_name="i")
        return jr.pmin(jr.ppermute(jr.all_to_all(y, "i", 0, 0), "i", [(0, 1)]), "i")

    mesh = make_mesh(i=4)
    args = shard_rows((normal((4, 4, 64)), np.zeros((4, 4, 2), np.int32)), mesh)
    program = jax.jit(on_ranks(function, mesh))
    traced, compiled = (
        [
            (row.operation, row.implementation, row.algorithm, row.codec, row.bytes_sent)
            for row in rows
            if row.group
        ]
        for rows in (jr.explain(program, *args), jr.explain(program.lower(*args)))
    )
    assert traced == compiled
    assert [(row[0], row[-1]) for row in traced] == [
        *(("all_gather", 96), ("moe_dispatch", 357), ("moe_combine", 1536)),
        *(
            ("ragged_all_to_all", 768),
            ("all_to_all", 768),
            ("ppermute", 1024),
            ("pmin", 3072 if traced[-1][2] == "one_shot" else 1536),
        ),
    ]
