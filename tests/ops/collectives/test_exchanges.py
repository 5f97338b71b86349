"""`all_to_all` and `ppermute`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    DTYPES,
    NATIVE,
    any_bits,
    assert_same_bits,
    every_implementation,
    make_mesh,
    native_calls,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
    shard_rows,
)
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.kernels


def both(x, perm, **options):
    return jr.all_to_all(x, "i", 0, 0, **options), jr.ppermute(x, "i", perm, **options)


def ring(ranks):
    return [(r, (r + 1) % ranks) for r in range(ranks)]


@pytest.mark.parametrize(
    ("ranks", "length", "dtype", "algorithm"),
    [
        (2, 1, np.int8, None),
        (3, 1001, jnp.bfloat16, None),
        (8, 100, np.complex64, None),
        (4, 70_000, np.uint32, None),
        (2, 300_001, np.float32, "two_shot"),
        (5, 3000, jnp.float8_e4m3fn, "direct"),
        (4, 9000, np.float16, "pairwise"),
    ],
)
def test_every_bit_arrives(ranks, length, dtype, algorithm):
    xs = any_bits((ranks, ranks, length), dtype)
    xs.view(np.uint8)[..., :64] |= 0xFE  # the patterns that the low-latency protocol reserves
    exchanged, permuted = run(lambda x: both(x, ring(ranks), algorithm=algorithm, **NATIVE), xs)
    assert exchanged.tobytes() == xs.swapaxes(0, 1).tobytes()
    assert permuted.tobytes() == np.roll(xs, 1, 0).tobytes()


@pytest.mark.parametrize("length", [8, 300_000])
def test_a_rank_that_is_no_destination_gets_zeros(length):
    xs, perms = normal((4, length)), [[(0, 1), (1, 2), (2, 3)], [(2, 2), (-1, 0)], []]
    ys = run(lambda x: [jr.ppermute(x, "i", perm) for perm in perms], xs)
    for y, perm in zip(ys, perms, strict=True):
        assert_same_bits(y, oracle.ppermute(xs, np.array(perm) % 4))


@every_implementation
@pytest.mark.x64
def test_a_permute_counts_ranks_in_the_order_of_its_own_axes(options):
    function = lambda x: jr.ppermute(x, ("j", "i"), [(0, 1), (3, 2)], **options)  # noqa: E731
    xs = np.float32([1, 2, 3, 4, 5, 6])
    ys = run(function, xs, mesh=make_mesh(i=2, j=3), native=options == NATIVE)
    assert ys.tolist() == [0, 5, 0, 1, 0, 0]


@every_implementation
@pytest.mark.usefixtures("roomy")
@pytest.mark.parametrize(
    ("dtype", "compression"),
    [*zip(DTYPES * 2, ["q8", "q6", "q4", "fp8", "q4x", "lossless"], strict=True)],
)
def test_every_part_is_quantized_once(dtype, compression, options):
    xs, perm = normal((3, 3, 5001), dtype), [(0, 1), (2, 2)]
    function = lambda x: both(x, perm, compression=compression, **options)  # noqa: E731
    exchanged, permuted = run(function, xs, native=options == NATIVE)
    assert_same_bits(exchanged, oracle.decoded(xs, compression).swapaxes(0, 1))
    whole = oracle.decoded(xs.reshape(3, -1), compression).reshape(xs.shape)
    assert_same_bits(permuted, oracle.ppermute(whole, perm))


@needs_xla_collectives
@pytest.mark.x64
@pytest.mark.parametrize("check_vma", [True, False])
def test_shapes_types_batching_and_gradients_are_those_of_lax(check_vma):
    def calls(module, x):
        groups = [[3, 0], [1, 2]]
        return [
            module.all_to_all(x, "j", 0, 0),
            # lax fails to transpose some of these.
            *(
                module.all_to_all(lax.stop_gradient(x), "j", s, c)
                for s, c in [(0, 2), (2, 0), (-1 if module is jr else 2, 1)]
            ),
            module.all_to_all(x, ("j", "i"), 1, 2, tiled=True),
            module.all_to_all(x, ("i", "j"), 1, 0, axis_index_groups=groups, tiled=True),
            module.ppermute({"a": x, "b": x[0]}, ("i", "j"), [(0, 3), (3, 1)]),
            jax.vmap(lambda y: module.all_to_all(y, "i", 0, 1, tiled=True), 1)(x),
            jax.vmap(lambda y: module.ppermute(y, "i", ring(2)), 2)(x),
        ]

    def results(module, x):
        ys, pullback = jax.vjp(lambda x: calls(module, x), x)
        types.append([jax.typeof(y) for y in jax.tree.leaves(ys)])
        return ys, pullback(jax.tree.map(jnp.square, ys))

    xs, mesh, types = np.round(normal((4, 2, 4, 2)) * 8), make_mesh(i=2, j=2), []
    ours, theirs = (
        run(
            lambda x, m=module: results(m, x),
            xs,
            mesh=mesh,
            native=module is jr,
            check_vma=check_vma,
        )
        for module in (jr, lax)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert types[0] == types[1]


def test_a_pipeline_under_scan_and_remat():
    def loss(w):
        step = jax.checkpoint(lambda h, _: (jr.ppermute(h * w, "i", ring(4)), None))
        return jr.psum(lax.scan(step, jnp.ones_like(w), length=4)[0].sum(), "i")

    ws = np.float32([[1, 2], [3, 4], [5, 6], [7, 8]])
    np.testing.assert_array_equal(run(jax.grad(loss), ws), 4 * ws.prod(0) / ws)


def test_small_leaves_share_a_launch_and_any_dtype_travels():
    def function(x):
        keys = jax.random.wrap_key_data(x.astype(jnp.uint32))
        leaves = [x * i for i in range(20)], x > 4, x.astype(jnp.int4), keys
        *ys, moved = jr.ppermute(leaves, "i", ring(2))
        return *ys, jax.random.key_data(moved)

    mesh, xs = make_mesh(i=2), np.float32([[1, 2], [5, 6]])
    compiled = jax.jit(on_ranks(function, mesh)).lower(shard_rows(xs, mesh)).compile()
    assert native_calls(compiled) == ["collective_permute"] * 4
    many, flags, nibbles, keys = jax.device_get(compiled(shard_rows(xs, mesh)))
    np.testing.assert_array_equal(many, [xs[::-1] * i for i in range(20)])
    assert flags.tolist() == [[True] * 2, [False] * 2]
    assert nibbles.astype(int).tolist() == keys.tolist() == [[5, 6], [1, 2]]


def test_a_batch_is_quantized_as_in_a_loop():
    xs = normal((2, 3, 2, 40))
    ys = run(jax.vmap(lambda x: jr.all_to_all(x, "i", 0, 0, compression="q4")), xs)
    assert_same_bits(ys, oracle.decoded(xs, "q4").swapaxes(0, 2))


def test_along_an_axis_of_vmap_and_on_one_rank():
    xs = normal((3, 3, 2))
    exchanged, permuted = jax.vmap(lambda x: both(x, ring(3)), axis_name="i")(xs)
    np.testing.assert_array_equal([exchanged, permuted], [xs.swapaxes(0, 1), np.roll(xs, 1, 0)])
    alone = run(lambda x: (*both(x, ring(1)), jr.ppermute(x, "i", [])), xs[:1, :1], native=None)
    np.testing.assert_array_equal(alone, [xs[:1, :1], xs[:1, :1], 0 * xs[:1, :1]])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda x: jr.all_to_all(x, "i", 0, 0), "must be equal to the group's size, 2"),
        (lambda x: jr.all_to_all(x, "i", 0, 0, tiled=True), "must be divisible by"),
        (lambda x: jr.all_to_all(x, "i", 1, 2), "concat_axis=2 is out of bounds"),
        (lambda x: jr.ppermute(x, "i", [(0, 1), (1, 1)]), "must be unique"),
        (lambda x: jr.ppermute(x, "i", [(0, 1), (0, 0)]), "must be unique"),
        (lambda x: jr.ppermute(x, "i", [(0, 1), (1, 2)]), "has the ranks 0 to 1"),
        (lambda x: jr.ppermute(x, "i", [], algorithm="one_shot"), "has no one-shot algorithm"),
    ],
)
def test_bad_arguments(call, words):
    with pytest.raises(ValueError, match=words):
        run(call, normal((2, 3, 2)))


def test_a_permute_does_not_mix_the_axes_of_vmap_and_of_a_mesh():
    with pytest.raises(ValueError, match="takes an axis of vmap only alone"):
        run(jax.vmap(lambda x: jr.ppermute(x, ("i", "v"), ring(6)), axis_name="v"), normal((2, 3)))
