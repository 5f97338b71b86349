"""`moe_dispatch` and `moe_combine`."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from exchanging import expect_failure, routing
from harness import (
    NATIVE,
    ON_CUDA,
    ON_GPU,
    any_bits,
    assert_same_bits,
    every_implementation,
    integers,
    make_mesh,
    needs_xla_collectives,
    normal,
    on_ranks,
    run,
)
from jax import lax

import jaxreduce as jr

pytestmark = pytest.mark.kernels

KINDS = ["uniform", "repeats and holes", "empty experts", "empty ranks", "one expert", "no expert"]


def check(ranks, tokens, top_k, count, width, dtype, capacity, kinds=KINDS, **options):
    """One program runs all the routings."""
    rows, codec = capacity or ranks * tokens * top_k, options.get("compression")
    xs, weights = normal((ranks, tokens, width), dtype), normal((ranks, tokens, top_k), seed=1)
    outputs = normal((ranks, rows, width + 8), dtype, seed=2)
    chosen = np.stack([routing(kind, ranks, tokens, top_k, count) for kind in kinds], 1)

    def function(x, experts, outputs, weights):
        rows, r = jr.moe_dispatch(x, experts, "i", num_experts=count, capacity=capacity, **options)
        unused = jnp.arange(len(rows))[:, None] >= r.group_sizes.sum()
        y = jr.moe_combine(jnp.where(unused, jnp.nan, outputs), weights, r, "i", **options)
        return rows, r.group_sizes, r.dropped, y

    batched, native = (
        jax.vmap(function, (None, 0, None, None)),
        options["implementation"] == "native",
    )
    results = run(batched, xs, chosen, outputs, weights, native=native)
    for i, experts in enumerate(chosen.swapaxes(0, 1)):
        expected = oracle.moe_dispatch(oracle.decoded(xs, codec), experts, count, rows)
        combined = oracle.moe_combine(oracle.decoded(outputs, codec), weights, experts, count)
        for actual, wanted in zip(results, (*expected, combined), strict=True):
            assert_same_bits(actual[:, i], wanted)


@every_implementation
@pytest.mark.parametrize("capacity", [None, 17])
def test_every_kind_of_routing(options, capacity):
    check(4, 9, 3, 12, 21, jnp.bfloat16, capacity, **options)


@pytest.mark.parametrize(
    ("ranks", "tokens", "top_k", "count", "width", "dtype", "algorithm"),
    [
        (2, 1, 1, 2, 8, np.float16, None),
        (8, 3, 9, 16, 64, np.float32, None),
        (3, 40, 2, 3, 2500, jnp.bfloat16, "direct"),
        (3, 40, 5, 6, 2500, jnp.bfloat16, "two_shot"),
        (4, 700, 3, 8, 4, np.float32, "pairwise"),
    ],
)
def test_sizes_and_algorithms(ranks, tokens, top_k, count, width, dtype, algorithm):
    check(ranks, tokens, top_k, count, width, dtype, None, KINDS[:2], algorithm=algorithm, **NATIVE)


@every_implementation
@pytest.mark.parametrize(("dtype", "compression"), [(jnp.bfloat16, "q8"), (np.float32, "q4")])
def test_each_row_is_quantized_once(options, dtype, compression):
    check(3, 10, 2, 6, 1100, dtype, 25, KINDS[:2], compression=compression, **options)


def test_tokens_of_any_dtype_keep_their_bits():
    xs, experts = any_bits((2, 5, 7), jnp.float8_e4m3fn), routing("uniform", 2, 5, 2, 4)
    ys = run(
        lambda x, e: jr.moe_dispatch(x, e, "i", num_experts=4)[0], xs, experts.astype(np.uint8)
    )
    assert ys.tobytes() == oracle.moe_dispatch(xs, experts, 4, 20)[0].tobytes()


@pytest.mark.parametrize(
    ("ranks", "implementation"),
    [(2, "native"), (1, None), pytest.param(2, "xla", marks=needs_xla_collectives)],
)
def test_a_type_without_zero_is_filled_with_zero_bytes(ranks, implementation):
    def function(x, experts):
        options = {"implementation": implementation}
        tokens, _ = jr.moe_dispatch(x, experts, "i", num_experts=2, capacity=21, **options)
        nothing, _ = jr.moe_dispatch(x[:0], experts[:0], "i", num_experts=2, capacity=3, **options)
        return tokens, nothing, jr.ppermute(x, "i", perm, **options)

    perm = [(0, 1)][: ranks - 1]
    xs, experts = any_bits((ranks, 5, 7), jnp.float8_e8m0fnu), routing("uniform", ranks, 5, 2, 2)
    native = implementation and implementation == "native"
    tokens, nothing, moved = run(function, xs, experts, native=native)
    assert tokens.tobytes() == oracle.moe_dispatch(xs, experts, 2, 21)[0].tobytes()
    assert not any(nothing.tobytes())
    assert moved.tobytes() == oracle.ppermute(xs, perm).tobytes()


@pytest.mark.parametrize(
    ("tokens", "top_k", "width", "capacity"),
    [(0, 2, 8, None), (0, 2, 8, 0), (0, 2, 8, 5), (3, 0, 8, None), (3, 0, 8, 5), (3, 2, 0, None)],
)
@pytest.mark.parametrize("along", ["mesh", "vmap"])
def test_empty_operands_and_their_gradients(along, tokens, top_k, width, capacity):
    def layer(x, weights, experts):
        rows, r = jr.moe_dispatch(x, experts, "i", num_experts=4, capacity=capacity)
        return jr.moe_combine(rows + 1, weights, r, "i"), (rows, r.group_sizes, r.dropped)

    def function(x, weights, experts, unit):  # XLA takes no shard_map whose operands are all empty
        y, pullback, dispatched = jax.vjp(lambda *xs: layer(*xs, experts), x, weights, has_aux=True)
        return y * unit, pullback(y + 1), dispatched

    xs, weights = normal((2, tokens, width)), normal((2, tokens, top_k))
    args = xs, weights, routing("uniform", 2, tokens, top_k, 4), np.ones(2, np.float32)
    if along == "mesh":
        results = run(function, *args, native=None)
    else:
        results = jax.device_get(jax.jit(jax.vmap(function, axis_name="i"))(*args))
    rows = 2 * tokens * top_k if capacity is None else capacity
    expected = 0 * xs, (0 * xs, 0 * weights), oracle.moe_dispatch(xs, args[2], 4, rows)
    jax.tree.map(lambda y, z: np.testing.assert_array_equal(y, z, strict=True), results, expected)


def test_random_keys_are_tokens_too():
    def function(x, experts):
        keys, _ = jr.moe_dispatch(jax.random.wrap_key_data(x), experts, "i", num_experts=4)
        return jax.random.key_data(keys).reshape(20, -1)

    xs, experts = any_bits((2, 5, 3, 2), np.uint32), routing("uniform", 2, 5, 2, 4)
    expected = oracle.moe_dispatch(xs.reshape(2, 5, -1), experts, 4, 20)[0]
    assert_same_bits(run(function, xs, experts), expected)


def layer(x, weights, matrices, experts, axis="i", **options):
    count = len(matrices) * lax.axis_size(axis)
    tokens, r = jr.moe_dispatch(x, experts, axis, num_experts=count, capacity=22, **options)
    return jr.moe_combine(
        lax.ragged_dot(tokens, matrices, r.group_sizes), weights, r, axis, **options
    )


def layer_on_one_device(xs, weights, matrices, experts):
    is_kept = np.zeros(experts.shape, np.float32)
    for rows, _ in oracle.moe_rows(experts, matrices[..., 0, 0].size, 22):
        is_kept[tuple(rows.T)] = 1
    chosen = matrices.reshape(-1, *matrices.shape[2:])[experts]
    return jnp.einsum("rth,rtk,rtkhg->rtg", xs, weights * is_kept, chosen, precision="highest")


def layer_arguments():
    shapes = (4, 9, 8), (4, 9, 3), (4, 2, 8, 5)
    args = [integers(shape, np.float32, seed) for seed, shape in enumerate(shapes)]
    return args, routing("repeats and holes", 4, 9, 3, 8)


@pytest.mark.x64
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.parametrize(
    "implementation", ["native", pytest.param("xla", marks=needs_xla_collectives)]
)
def test_gradients_under_remat_are_those_of_one_device(implementation, check_vma):
    def value_and_gradients(function, args, experts):
        y, pullback = jax.vjp(lambda *xs: function(*xs, experts), *args)
        return y, pullback(y)

    def ours(*args):
        return jax.checkpoint(lambda *xs: layer(*xs, implementation=implementation))(*args)

    args, experts = layer_arguments()
    assert oracle.moe_dispatch(args[0], experts, 8, 22)[2].any()  # some are dropped
    actual = run(
        lambda *xs: value_and_gradients(ours, *xs),
        args,
        experts,
        native=implementation == "native",
        check_vma=check_vma,
    )
    jax.tree.map(
        np.testing.assert_array_equal,
        actual,
        value_and_gradients(layer_on_one_device, args, experts),
    )


@pytest.mark.parametrize("position", [0, 1])
def test_a_combine_transposes_in_its_rows_and_in_its_weights(position):
    def transposed(args, experts):
        def linear(x):
            return layer(*args[:position], x, *args[position + 1 :], experts)

        return jax.linear_transpose(linear, args[position])(linear(args[position]))[0]

    args, experts = layer_arguments()
    y, pullback = jax.vjp(lambda *xs: layer_on_one_device(*xs, experts), *args)
    np.testing.assert_array_equal(run(transposed, args, experts), pullback(y)[position])


def test_a_second_derivative():
    def second(function, args, experts):
        first = jax.grad(lambda xs: (function(*xs, experts) ** 2).sum())
        return jax.jvp(first, [args], [args])[1]

    args, experts = layer_arguments()
    actual = run(lambda *xs: second(layer, *xs), args, experts)
    jax.tree.map(np.testing.assert_array_equal, actual, second(layer_on_one_device, args, experts))


def test_experts_that_are_also_tensor_parallel():
    def function(x, weights, matrices, experts):
        half = lax.dynamic_slice_in_dim(matrices, lax.axis_index("j") * 2, 2, 2)
        return jax.grad(lambda w: jr.psum(layer(x, w, half, experts).sum(), "j"))(weights)

    args, experts = layer_arguments()
    mapped = jax.shard_map(
        lambda *xs: function(*(x[0] for x in xs))[None],
        mesh=make_mesh(i=4, j=2),
        in_specs=jax.P("i"),
        out_specs=jax.P("i"),
    )
    expected = jax.grad(lambda w: layer_on_one_device(args[0], w, args[2][..., :4], experts).sum())
    np.testing.assert_array_equal(jax.jit(mapped)(*args, experts), expected(args[1]))


def test_along_an_axis_of_vmap_and_on_one_rank():
    def function(x, experts):
        tokens, r = jr.moe_dispatch(x, experts, "i", num_experts=4)
        return jr.moe_combine(tokens, jnp.ones(experts.shape), r, "i")

    xs, experts = normal((2, 5, 3)), routing("uniform", 2, 5, 2, 4)
    np.testing.assert_array_equal(jax.vmap(function, axis_name="i")(xs, experts), 2 * xs)
    np.testing.assert_array_equal(run(function, xs[:1], experts[:1], native=None), 2 * xs[:1])


@every_implementation
@pytest.mark.parametrize("expert", [-2, 6])
def test_an_expert_that_is_none_names_the_rank(options, expert):
    experts = routing("uniform", 3, 5, 2, 6)
    experts[1, 4, 0] = expert
    dispatch = lambda x, e: jr.moe_dispatch(x, e, "i", num_experts=6, **options)[0]  # noqa: E731
    words = "rank 1 .*neither -1 nor below num_experts"
    expect_failure(words, dispatch, normal((3, 5, 8)), experts, options=options)


@pytest.mark.skipif(ON_CUDA and not ON_GPU, reason="the emulator replaces the assertion")
def test_a_gpus_fallback_asserts_in_floats_too_and_is_still_exported():
    def dispatch(x, experts):
        return jr.moe_dispatch(x, experts, "i", num_experts=2, implementation="xla")[0]

    function = jax.jit(on_ranks(dispatch, make_mesh(i=2)))
    args = normal((2, 5, 8)), routing("uniform", 2, 5, 2, 2)
    text = function.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    assert re.search("__xla_gpu_assert.*neither -1 nor below num_experts", text)
    jax.export.export(function, platforms=["cuda"])(*args)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"count": 3}, "positive multiple of the group's size, 2"),
        ({"capacity": 12.5}, "capacity=12.5 must be static integers"),
        ({"capacity": 0}, "capacity=0 must be from 1"),
        ({"experts": np.zeros((4, 2), np.int32)}, "Got .5, 3. and .4, 2."),
        ({"experts": np.zeros((5, 2), np.float32)}, "must be integers"),
        ({"weights": np.zeros((5, 1), np.float32)}, "weights of the shape .5, 2."),
        ({"rows": 7}, "outputs of the shape .20, width."),
        ({"axis": "j"}, "routing of a moe_dispatch along .'j',."),
    ],
)
def test_bad_arguments(changes, words):
    def function(x, count=4, capacity=None, experts=None, weights=None, rows=20, axis="i"):
        experts = np.zeros((5, 2), np.int32) if experts is None else experts
        weights = np.zeros((5, 2), np.float32) if weights is None else weights
        tokens, r = jr.moe_dispatch(x, experts, "i", num_experts=count, capacity=capacity)
        return jr.moe_combine(tokens[:rows], weights, r, axis)

    with pytest.raises((ValueError, TypeError), match=words):
        run(lambda x: function(x, **changes), normal((4, 5, 3)), mesh=make_mesh(i=2, j=2))
