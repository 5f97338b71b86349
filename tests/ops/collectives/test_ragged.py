import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from exchanging import expect_failure, needs_xlas_ragged, ragged_tables
from harness import NATIVE, XLA, any_bits, assert_same_bits, make_mesh, normal, on_ranks, run
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.kernels

every_implementation = pytest.mark.parametrize(
    "options",
    [pytest.param(NATIVE, id="native"), pytest.param(XLA, id="xla", marks=needs_xlas_ragged)],
)


def exchange(*args, **options):
    return jr.ragged_all_to_all(*args, axis_name="i", **options)


def arguments(sizes, row, dtype=np.float32, fill=normal, seed=0):
    rows, tables = ragged_tables(sizes, seed)
    return [fill((len(sizes), n, *row), dtype, seed + i) for i, n in enumerate(rows)] + tables


def random_sizes(ranks, slices, longest):
    return np.random.default_rng(0).integers(0, longest + 1, (ranks, ranks, slices))


SKEWED = random_sizes(4, 3, 2) * np.array([1, 0, 300, 1])[:, None]


@pytest.mark.parametrize(
    ("sizes", "row", "dtype", "algorithm"),
    [
        (random_sizes(2, 1, 5), (), np.int32, None),
        (random_sizes(3, 4, 3000), (3,), np.int8, None),
        (random_sizes(8, 2, 3), (2, 1100), jnp.bfloat16, None),
        (random_sizes(2, 300, 2), (8,), np.float16, None),  # more slices than one launch takes
        (random_sizes(3, 2, 0), (4,), np.float32, None),
        (SKEWED, (128,), np.float32, "direct"),
        (SKEWED, (128,), np.float32, "two_shot"),
        (SKEWED, (33,), np.float32, "pairwise"),
    ],
)
def test_every_bit_arrives_and_other_rows_stay(sizes, row, dtype, algorithm):
    args = arguments(sizes, row, dtype, any_bits)
    ys = run(lambda *xs: exchange(*xs, algorithm=algorithm, **NATIVE), *args)
    assert ys.tobytes() == oracle.ragged_all_to_all(*args).tobytes()


@every_implementation
@pytest.mark.parametrize("compression", [None, "q6"])
def test_only_the_rows_that_are_sent_are_quantized(options, compression):
    xs, *rest = arguments(random_sizes(4, 2, 9), (300,), jnp.bfloat16)
    function = lambda *ys: exchange(*ys, compression=compression, **options)  # noqa: E731
    ys = run(function, xs, *rest, native=options == NATIVE)
    assert_same_bits(ys, oracle.ragged_all_to_all(oracle.decoded(xs, compression), *rest))


@every_implementation
def test_index_groups_with_narrow_tables_and_rows_that_go_to_several_ranks(options):
    def function(x):
        sizes, rank = jnp.int8([2, 2]), lax.axis_index("i") // 2
        tables = jnp.uint8([1, 1]), sizes, jnp.stack([2 - 2 * rank] * 2), sizes
        return exchange(
            x, jnp.zeros(5, x.dtype), *tables, axis_index_groups=[[2, 0], [3, 1]], **options
        )

    ys = run(function, np.arange(12.0, dtype=np.float32).reshape(4, 3), native=options == NATIVE)
    assert ys.tolist() == [[7, 8, 1, 2, 0], [10, 11, 4, 5, 0]] * 2


@every_implementation
@pytest.mark.x64
def test_gradients_under_vmap_scan_and_remat(options):
    def pullback(ct, x, out, *tables):
        def twice(x, out):  # the second call overwrites what the first has written
            step = jax.checkpoint(lambda y, _: (exchange(x, y, *tables, **options), None))
            return lax.scan(step, out, length=2)[0]

        return jax.vjp(twice, x, out)[1](ct)

    xs, outputs, *tables = arguments(random_sizes(3, 2, 4), (5,))
    cts = normal((3, 2, *outputs.shape[1:]), seed=7)
    function = jax.vmap(pullback, (0, *[None] * 6))
    of_operand, of_output = run(function, cts, xs, outputs, *tables, native=options == NATIVE)

    ids = np.arange(xs[..., 0].size).reshape(xs.shape[:2])
    came_from = oracle.ragged_all_to_all(ids, np.full(outputs.shape[:2], -1), *tables)
    for example in range(2):
        expected = np.zeros((ids.size + 1, 5), np.float32)
        expected[came_from] = cts[:, example]
        np.testing.assert_array_equal(of_operand[:, example], expected[:-1].reshape(xs.shape))
        np.testing.assert_array_equal(
            of_output[:, example], cts[:, example] * (came_from < 0)[..., None]
        )


def test_along_an_axis_of_vmap_and_on_one_rank():
    args = arguments(random_sizes(3, 2, 4), (2,))
    assert_same_bits(
        np.asarray(jax.vmap(exchange, axis_name="i")(*args)), oracle.ragged_all_to_all(*args)
    )
    args = arguments(random_sizes(1, 3, 4), (2,))
    assert_same_bits(run(exchange, *args, native=None), oracle.ragged_all_to_all(*args))


@every_implementation
@pytest.mark.parametrize(
    ("table", "value", "words"),
    [
        (0, -1, r"rank 2 .*does not lie within"),
        (0, 2**31 - 1, r"rank 2 .*does not lie within"),
        (1, -2, r"rank 2 .*a negative size"),
        (1, 1, r"rank 2 .*send_sizes that differ from the recv_sizes of rank 1"),
        (2, 5, r"rank 2 .*does not lie within"),
        (2, 3, r"rank 2 .*sent rank 1 a slice .* overlaps"),
        (3, 3, r"rank 1 .*send_sizes that differ from the recv_sizes of rank 2"),
    ],
)
def test_a_wrong_entry_names_its_rank(options, table, value, words):
    starts, sizes = np.int32([[0, 2, 4]] * 3), np.full((3, 3), 2, np.int32)
    tables = [starts, sizes, starts.T.copy(), sizes.copy()]
    tables[table][2, 1] = value
    xs = normal((3, 6, 8))
    expect_failure(words, lambda *ys: exchange(*ys, **options), xs, xs, *tables, options=options)


def test_an_operand_without_rows_takes_only_sizes_of_zero():
    xs, outputs, zeros = normal((2, 0, 3)), normal((2, 4, 3)), np.zeros((2, 2), np.int32)
    assert_same_bits(run(exchange, xs, outputs, *[zeros] * 4, native=None), outputs)
    sizes = np.int32([[0, 0], [2, 0]])
    words = "rank 1 .*an operand without rows"
    expect_failure(words, exchange, xs, outputs, zeros, zeros, zeros, sizes, options=None)


def test_explain_counts_the_padding_of_short_rows():
    args = arguments(np.full((2, 2, 1), 8), ())
    function = on_ranks(lambda *xs: exchange(*xs, compression="q8"), make_mesh(i=2))
    assert jr.explain(function, *args)[0].bytes_sent == args[0].shape[1] / 2 * 34


@pytest.mark.parametrize(
    ("output", "table", "words"),
    [
        (np.zeros((4, 3), np.float32), np.int32([0, 0]), "differ only in their number of rows"),
        (np.zeros((4, 2), np.int32), np.int32([0, 0]), "differ only in their number of rows"),
        (np.zeros((4, 2), np.float32), np.int32([0, 0, 0]), "multiple of the group's size, 2"),
        (np.zeros((4, 2), np.float32), np.float32([0, 0]), "vectors of integers"),
    ],
)
def test_bad_arguments(output, table, words):
    with pytest.raises(ValueError, match=words):
        run(lambda x: exchange(x, output, *[table] * 4), normal((2, 3, 2)), mesh=make_mesh(i=2))
