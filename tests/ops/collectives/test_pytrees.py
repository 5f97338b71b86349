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
    xla_collectives,
)

import jaxreduce as jr
from jaxreduce._src.core import packing

pytestmark = pytest.mark.x64


def reduce_tree(tree, native=True):
    """Checks every leaf, and returns the compiled program."""
    reduce = on_ranks(lambda tree: jr.psum(tree, "i"), make_mesh(i=2))
    compiled = compile_checked(reduce, tree, native=native)
    results = jax.device_get(compiled(tree))
    jax.tree.map(assert_same_bits, results, jax.tree.map(oracle.psum, tree))
    return compiled


def test_small_leaves_share_one_launch():
    tree = {f"leaf{n}": normal((2, n % 7 + 1, n), seed=n) for n in range(1, 60)}
    assert native_calls(reduce_tree({"nested": [tree, None], "scalar": normal(2)})) == [
        "all_reduce"
    ]


@pytest.mark.kernels
@pytest.mark.parametrize(
    ("function", "dtype", "options"),
    [
        ("psum", jnp.bfloat16, {}),
        ("psum", jnp.float32, {"compression": "q6"}),
        ("psum_scatter", jnp.float32, {}),
        ("all_gather", jnp.int8, {}),
    ],
)
def test_the_call_unpacks_many_leaves_itself(function, dtype, options):
    lengths = [1, 2, 3, 16, 33] * 27 + [20_001, 16_384]
    tree = [(normal((2, 2, n), seed=i) * 9).astype(dtype) for i, n in enumerate(lengths)]
    collective = on_ranks(lambda x: getattr(jr, function)(x, "i", **options), make_mesh(i=2))
    compiled, alone = compile_checked(collective, tree), jax.jit(collective)
    assert len(native_calls(compiled)) == 1
    assert " slice(" not in compiled.as_text()
    for result, x in zip(jax.device_get(compiled(tree)), tree, strict=True):
        assert_same_bits(result, np.asarray(alone(x)))


def test_each_dtype_and_each_large_leaf_has_its_own_launch():
    large = normal((2, packing.SMALL_BYTES // 4 + 1))
    tree = [normal((2, 3)), normal((2, 5), jnp.bfloat16), large, normal((2, 9))]
    assert len(native_calls(reduce_tree(tree))) == 3


def test_a_full_bucket_starts_another(monkeypatch):
    monkeypatch.setattr(packing, "BUCKET_BYTES", 100)
    assert len(native_calls(reduce_tree([normal((2, 11), seed=n) for n in range(5)]))) == 3


@needs_xla_collectives
def test_only_the_leaves_of_other_dtypes_fall_back():
    compiled = reduce_tree(
        [np.array([[1, 2], [3, 4]], jnp.float8_e4m3fn), normal((2, 3))], native=None
    )
    assert (native_calls(compiled), xla_collectives(compiled)) == (["all_reduce"], ["all-reduce"])


def test_an_unused_leaf_is_not_sent():
    first = on_ranks(lambda *xs: jr.psum(xs, "i")[0], make_mesh(i=2))
    compiled = compile_checked(first, normal((2, 3)), normal((2, 3), jnp.float16))
    assert native_calls(compiled) == ["all_reduce"]
