"""psum_scatter and all_gather."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from harness import (
    DTYPES,
    NATIVE,
    XLA,
    any_bits,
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
)
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = pytest.mark.kernels


def on_cpu(function, *stacked):
    mesh = Mesh(jax.devices("cpu")[: len(jax.tree.leaves(stacked)[0])], ("i",))
    return run(function, *stacked, mesh=mesh, native=False)


@every_implementation
@pytest.mark.parametrize("ranks", [2, 3, 5, 8])
def test_scatter_then_gather_gives_the_bits_of_psum(ranks, options):
    def both(xs, axis, **options):
        chunks = [jr.psum_scatter(x, axis, **options) for x in xs]
        return chunks, [jr.all_gather(chunk, axis, **options) for chunk in chunks]

    inputs = [normal((ranks, ranks, n), dtype) for n in (1, 1031, 300_001) for dtype in DTYPES]
    chunks, wholes = run_with(options, both, inputs)
    for xs, chunk, whole in zip(inputs, chunks, wholes, strict=True):
        assert_same_bits(chunk, oracle.psum(xs))
        assert_same_bits(whole, oracle.psum(xs))


@every_implementation
@pytest.mark.parametrize("groups", [None, [[0, 3], [2, 1]]])
@pytest.mark.x64
def test_arguments_mean_what_they_do_in_lax(groups, options):
    def variants(ops, x, axis, **options):
        options["axis_index_groups"] = groups
        gather = functools.partial(ops.all_gather, x, axis, **options)
        one_each = x[:, : 2 if groups else 4]
        return [
            *(gather(axis=d) for d in (0, 2, 3, -1)),
            *(gather(axis=d, tiled=True) for d in (0, 1, -1)),
            ops.all_gather({"scalar": x[0, 0, 0]}, axis, **options),
            ops.psum_scatter(one_each, axis, scatter_dimension=1, **options),
            *(
                ops.psum_scatter(x, axis, scatter_dimension=d, tiled=True, **options)
                for d in (0, 2)
            ),
        ]

    xs = np.round(normal((4, 8, 4, 12)) * 9) + 0
    actual = run_with(options, functools.partial(variants, jr), xs)
    jax.tree.map(assert_same_bits, actual, on_cpu(lambda x: variants(lax, x, "i"), xs))


def test_all_gather_moves_any_dtype_untouched():
    dtypes = [np.uint8, np.int16, np.int32, np.float32, np.complex64, jnp.float8_e4m3fnuz]
    tree = [any_bits((3, 1001), dtype) for dtype in dtypes]
    tree += [np.full((3, 64), 255, np.uint8).view(np.float32), normal((3, 5)) > 0]
    for result, xs in zip(run_with(NATIVE, jr.all_gather, tree), tree, strict=True):
        assert result.dtype == xs.dtype
        assert result.tobytes() == xs.tobytes() * 3


def test_all_gather_of_keys_small_integers_and_nothing():
    def gather(seed):
        tree = (
            jax.random.key(seed),
            (seed - jnp.arange(3)).astype(jnp.int4),
            seed * jnp.ones((0, 2), seed.dtype),
        )
        keys, nibbles, empty = jr.all_gather(tree, "i", implementation="native")
        assert (empty.shape, nibbles.dtype) == ((3, 0, 2), jnp.int4)
        return jax.random.key_data(keys)[:, 1], nibbles.astype(jnp.int32)

    seeds, nibbles = run(gather, np.arange(3))
    assert seeds.tolist() == [[0, 1, 2]] * 3
    assert nibbles.tolist() == [[[0, -1, -2], [1, 0, -1], [2, 1, 0]]] * 3


def test_small_leaves_share_a_launch():
    tree = [normal((2, 2, n), seed=n) for n in range(1, 20)]
    both = on_ranks(lambda xs: jr.all_gather(jr.psum_scatter(xs, "i"), "i"), make_mesh(i=2))
    compiled = compile_checked(both, tree)
    assert native_calls(compiled) == ["reduce_scatter", "all_gather"]
    for result, xs in zip(compiled(tree), tree, strict=True):
        assert_same_bits(np.asarray(result), oracle.psum(xs))


@needs_xla_collectives
def test_the_fallback_scatters_small_integers():
    xs = np.arange(18, dtype=np.uint8).reshape(3, 3, 2)
    assert_same_bits(run_with(XLA, jr.psum_scatter, xs), oracle.psum(xs))


@pytest.mark.parametrize("to", ["varying", "invarying", "reduced"])
def test_the_types_and_gradients_of_a_gather(to):
    def gradient(ops, devices):
        types = []

        def local(w, x):
            gathered = ops.all_gather(w, "i", tiled=True, to=to)
            types.append(str(jax.typeof(gathered)))
            return gathered if to == "invarying" else gathered * x

        def program(w, x):
            out_specs = P() if to == "invarying" else P("i")
            y, pull = jax.vjp(jax.shard_map(local, in_specs=P("i"), out_specs=out_specs), w, x)
            return pull(jnp.sin(y))[0]

        with jax.set_mesh(Mesh(devices, ("i",), axis_types=(AxisType.Explicit,))):
            args = jax.device_put((normal(8), normal(16, seed=1)), P("i"))
            return np.asarray(compile_checked(program, *args, native=ops is jr)(*args)), types

    actual, our_types = gradient(jr, make_mesh(i=2).devices)
    expected, their_types = gradient(lax, jax.devices("cpu")[:2])
    assert our_types == their_types
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


@pytest.mark.parametrize("deterministic", [False, True])
def test_along_an_axis_of_vmap(deterministic):
    def both(x):
        return jr.all_gather(jr.psum_scatter(x, "v", deterministic=deterministic), "v")

    xs = np.round(normal((3, 3, 5)) * 9) + 0
    assert_same_bits(np.asarray(jax.vmap(both, axis_name="v")(xs)), oracle.psum(xs))
    unbatched = jax.vmap(lambda _: both(xs[0]), axis_name="v")(xs)
    assert_same_bits(np.asarray(unbatched), 3 * xs[0])
