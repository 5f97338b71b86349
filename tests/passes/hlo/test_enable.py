"""`enable` takes the collectives of every kind of program, and says why it leaves the others."""

import functools
import re
import threading

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from enabling import assert_all_taken, compile_enabled, place, run_enabled
from harness import (
    HAS_XLA_COLLECTIVES,
    any_bits,
    assert_same_bits,
    integers,
    make_mesh,
    native_calls,
    needs_gpu,
    needs_xla_collectives,
    normal,
    on_ranks,
    shard_rows,
)
from jax import lax
from jax.sharding import AxisType, Mesh
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.ir import shapes

X, W = integers((8, 16), np.float32), integers((16, 12), np.float32, seed=1)


def product_of_shards(mesh):
    return jax.jit(lambda x, w: x @ w), place(X, mesh, None, "i"), place(W, mesh, "i")


def is_ours(function, *args):
    return bool(native_calls(function.lower(*args).compile()))


@pytest.mark.x64
@pytest.mark.kernels
def test_automatic_sharding():
    product, x, w = product_of_shards(make_mesh(i=4))
    compiled = compile_enabled(product, x, w)
    assert_all_taken(compiled)
    assert_same_bits(np.asarray(compiled(x, w)), X @ W)


def test_explicit_sharding():
    mesh = make_mesh(i=2, j=2).update(axis_types=(AxisType.Explicit,) * 2)
    x, w = place(X, mesh, "j", "i"), place(W, mesh, "i")
    with jax.set_mesh(mesh):
        compiled = compile_enabled(lambda x, w: jnp.dot(x, w, out_sharding=P()), x, w)
    assert_all_taken(compiled)
    assert_same_bits(np.asarray(compiled(x, w)), X @ W)


def test_pmap():
    devices, xs = list(make_mesh(i=3).devices), normal((3, 100))
    total = jax.pmap(lambda x: lax.psum(x, "i"), "i", devices=devices)
    assert_all_taken(compile_enabled(total, xs))
    with jr.enable():
        assert_same_bits(np.asarray(total(xs)), oracle.psum(xs))


@pytest.mark.kernels
def test_subgroups_of_a_permuted_mesh_add_in_their_own_order():
    devices = make_mesh(i=6).devices[[4, 0, 5, 2, 1, 3]]
    groups, xs = [[5, 0, 2], [1, 4, 3]], normal((6, 100))
    ys, _ = run_enabled(
        lambda x: lax.psum(x, "i", axis_index_groups=groups), xs, mesh=Mesh(devices, ("i",))
    )
    assert_same_bits(ys, oracle.in_groups(oracle.psum, xs, groups))


@pytest.mark.kernels
def test_loops_and_branches_beside_api_calls():
    def program(x):
        def turn(y, n):
            y = lax.cond(n % 2, lambda: lax.psum(y, "i"), lambda: lax.all_gather(y, "i")[1])
            return (jr.psum(y, "i") + lax.psum(x, "i") + x) % 5, None

        return lax.scan(turn, x, jnp.arange(4))[0]

    expected = xs = integers((4, 64), np.float32)
    for n in range(4):
        expected = (4 * (expected.sum(0) if n % 2 else expected[1]) + xs.sum(0) + xs) % 5
    assert_same_bits(run_enabled(program, xs)[0] + 0, expected + 0)


@pytest.mark.parametrize("psum", [jr.psum, lax.psum])
def test_a_branch_in_a_loop_loads_nothing_while_a_peer_waits(psum):
    def program(x):
        def turn(_, y):
            total = psum(lax.psum(y, "i") % 7 + y, "i") % 5
            return lax.cond(total[0] > 2, lambda: total + x, lambda: total[::-1] - x)

        return lax.fori_loop(0, 4, turn, x)

    expected = xs = integers((4, 64), np.float32)
    for _ in range(4):
        total = (expected.sum(0) % 7 + expected).sum(0) % 5
        expected = total + xs if total[0] > 2 else total[::-1] - xs
    ys, compiled = run_enabled(program, xs)
    for y in (ys, compiled(shard_rows(xs, make_mesh(i=4)))):
        assert_same_bits(np.asarray(y) + 0, expected + 0)


@pytest.mark.kernels
def test_many_independent_calls_of_both_kinds():
    def chain(x):
        return lax.psum(lax.all_gather(x * 2, "i").sum(0) + jr.psum(x, "i"), "i")

    xs = [integers((4, 5000 + 8 * i), np.float32, seed=i) for i in range(8)]
    _, compiled = run_enabled(lambda xs: [*map(chain, xs)], xs)
    for _ in range(10):
        for x, y in zip(xs, compiled(shard_rows(xs, make_mesh(i=4))), strict=True):
            assert_same_bits(np.asarray(y), 12 * oracle.psum(x))


def test_an_api_call_keeps_its_options():
    xs = normal((2, 64))
    ys, _ = run_enabled(lambda x: [jr.psum(x, "i", compression="q4"), lax.psum(x, "i")], xs)
    assert_same_bits(ys[0], oracle.compressed_psum(xs, "q4"))
    assert_same_bits(ys[1], oracle.psum(xs))


@needs_xla_collectives
def test_what_the_kernels_cannot_do_stays_xlas():
    xs = place(integers((2, 8), np.int32), make_mesh(i=2), "i")
    compiled = compile_enabled(lambda x: x.prod(0), xs, implementation="native")
    (row,) = jr.explain(compiled)
    assert (row.implementation, row.reason) == ("xla", "there is no kernel for its reduction")
    np.testing.assert_array_equal(compiled(xs), np.prod(np.asarray(xs), 0))


@pytest.mark.kernels
def test_every_dtype_has_the_bits_of_the_contract():
    def program(summed, compared):
        scattered = lax.psum_scatter(summed, "i")
        return lax.psum(summed, "i"), scattered, lax.pmax(compared, "i"), lax.pmin(compared, "i")

    wide = np.random.default_rng(0).standard_normal((3, 3, 10))
    whole = [any_bits((3, 3, 5), dtype) for dtype in (np.int8, np.uint16, np.int64)]
    summed = [wide, wide.view(np.complex128), wide.astype(np.float32).view(np.complex64), *whole]
    compared = [wide, wide > 0, *whole]
    with jax.enable_x64():
        (sums, scattered, largest, least), _ = run_enabled(program, summed, compared)
    for x, total, part in zip(summed, sums, scattered, strict=True):
        assert_same_bits(total, oracle.psum(x))
        assert_same_bits(part, oracle.psum(x))
    for x, high, low in zip(compared, largest, least, strict=True):
        assert_same_bits(high, oracle.extremum(x, largest=True))
        assert_same_bits(low, oracle.extremum(x, largest=False))


@pytest.mark.kernels
@pytest.mark.parametrize("spec", [P(), P("i")], ids=["whole", "scattered"])
def test_any_and_all_of_a_sharded_array(spec):
    def program(x):
        results = (x > 0).any(0), (x > 0).all(0), x.max(0), x.min(0)
        return lax.with_sharding_constraint(results, jax.NamedSharding(mesh, spec))

    mesh, xs = make_mesh(i=4), normal((4, 4100))
    compiled = compile_enabled(program, place(xs, mesh, "i"))
    assert_all_taken(compiled)
    expected = (xs > 0).any(0), (xs > 0).all(0), xs.max(0), xs.min(0)
    for actual, right in zip(compiled(place(xs, mesh, "i")), expected, strict=True):
        assert_same_bits(np.asarray(actual), right)


def test_a_codec_leaves_other_floats_exact_and_says_so():
    xs = normal((2, 1 << 19)).view(np.complex64)
    with pytest.warns(UserWarning, match="sends complex64 values without compression='q8'"):
        total, _ = run_enabled(lambda x: lax.psum(x, "i"), xs, compression="q8", where="all")
    assert_same_bits(total, oracle.psum(xs))


def test_options_that_xla_would_drop_are_reported():
    mesh = make_mesh(i=12)
    program, xs = on_ranks(lambda x: lax.psum(x, "i"), mesh), shard_rows(normal((12, 8)), mesh)
    with pytest.raises(ValueError, match=r"implementation='native' can't be used.*2 to 8 ranks"):
        compile_enabled(program, xs, implementation="native")
    with pytest.warns(RuntimeWarning, match=r"without deterministic=True, because.*2 to 8 ranks"):
        compile_enabled(program, xs, deterministic=True)


def test_so_are_those_of_a_sum_in_an_unknown_form(monkeypatch):
    monkeypatch.setattr(shapes, "why_not_plain", lambda _: "its shape is new")
    program = product_of_shards(make_mesh(i=2))
    with pytest.raises(ValueError, match="can't be used here, because its shape is new"):
        compile_enabled(*program, implementation="native")
    with pytest.warns(RuntimeWarning, match="without deterministic=True, because its shape is new"):
        (row,) = jr.explain(compile_enabled(*program, deterministic=True))
    assert (row.implementation, row.reason) == ("xla", "its shape is new")


def test_xla_can_be_asked_for():
    (row,) = jr.explain(compile_enabled(*product_of_shards(make_mesh(i=2)), implementation="xla"))
    assert (row.implementation, row.reason) == ("xla", "implementation='xla' was given")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression": "q9"}, "compression='q9' is not accepted"),
        ({"compression": "q8", "where": "grads"}, "where='grads' is not accepted"),
        ({"compression": "q8", "implementation": "xla"}, "take no options"),
    ],
)
def test_bad_options_change_nothing(options, message):
    with pytest.raises(ValueError, match=message):
        jr.enable(**options)
    assert not is_ours(*product_of_shards(make_mesh(i=2)))


@pytest.mark.x64
def test_blocks_nest_and_a_plain_call_lasts():
    program, seen = product_of_shards(make_mesh(i=2)), []
    with jr.enable():
        with jr.disable():
            assert not is_ours(*program)
        assert is_ours(*program)
    assert not is_ours(*program)
    try:
        jr.enable()
        thread = threading.Thread(target=lambda: seen.append(is_ours(*program)))
        thread.start()
        thread.join()
    finally:
        jr.disable()
    assert seen == [True] and not is_ours(*program)


def test_a_jax_without_the_hook_gets_an_error_from_enable_alone(monkeypatch):
    monkeypatch.delattr(jax.extend.xla, "register_hlo_module_transformation")
    with pytest.raises(RuntimeError, match=r"needs jax 0\.1\d\.\d or later"):
        jr.enable()
    mesh, xs = make_mesh(i=2), normal((2, 8))
    direct = jax.jit(on_ranks(lambda x: jr.psum(x, "i", implementation="native"), mesh))
    assert_same_bits(np.asarray(direct(xs)), oracle.psum(xs))


def test_gpus_need_a_later_jax_than_cpus(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    monkeypatch.setattr("jaxreduce._src.passes.hlo.api._may_use_gpus", lambda: True)
    with pytest.raises(RuntimeError, match=r"needs jax 0\.11\.0 or later for GPU"):
        jr.enable()


def test_a_call_keeps_the_users_source_line(fresh_executables):
    product, x, w = product_of_shards(make_mesh(i=2))
    (theirs,), (ours,) = jr.explain(product.lower(x, w)), jr.explain(compile_enabled(product, x, w))
    assert (
        ours.source
        == theirs.source
        == f"test_enable.py:{product_of_shards.__code__.co_firstlineno + 1}"
    )


@needs_gpu
def test_gradients_that_queue_for_a_slow_link_train_as_on_a_fast_one(on_host, monkeypatch):
    mesh = make_mesh(i=2)
    x, first = place(normal((256, 1024)), mesh, "i"), normal((6, 1024, 1024)) / 32

    def loss(weights, x):
        return jnp.mean(functools.reduce(lambda y, w: jnp.tanh(y @ w), weights, x) ** 2)

    def step(weights, x):
        return jax.tree.map(jnp.subtract, weights, jax.grad(loss)(weights, x))

    def train():
        weights = [place(w, mesh) for w in first]
        compiled = compile_enabled(jax.jit(step, donate_argnums=0), weights, x)
        assert_all_taken(compiled)
        for _ in range(4):
            weights = compiled(weights, x)
        return np.stack(weights) - first, "".join(
            re.findall(r"call-(s|d)\w+\(", compiled.as_text())
        )

    slow, starts_and_dones = train()
    assert "sss" in starts_and_dones
    monkeypatch.setenv("JAXREDUCE_TRANSPORT", "peer")
    jax.clear_caches()
    assert np.linalg.norm(slow - train()[0]) < 0.01 * np.linalg.norm(slow)


@pytest.mark.parametrize("has_sum", [False, True])
def test_arrays_in_host_memory_stay_there(has_sum):
    rows = jax.NamedSharding(make_mesh(i=2), P("i"))
    host = rows.with_memory_kind("pinned_host")

    def program(x, kept):
        y = x * x.sum() if has_sum else x * 2
        return y, jax.device_put(y + jax.device_put(kept, rows), jax.memory.Space.Host), kept

    args = jax.device_put(X, rows), jax.device_put(X, host)
    function = jax.jit(program, out_shardings=(host, None, host))
    compiled = compile_enabled(function, *args)
    assert bool(native_calls(compiled)) == has_sum
    y = X * X.sum() if has_sum else X * 2
    for result, expected in zip(compiled(*args), [y, y + X, X], strict=True):
        assert result.sharding.memory_kind == "pinned_host"
        np.testing.assert_array_equal(result, expected)


def test_a_jitted_function_cannot_change_the_settings():
    def program(x):
        with jr.disable():
            return x.sum(0)

    assert jax.jit(program)(X).shape == (16,)
    with jr.enable(), pytest.raises(RuntimeError, match="inside a jitted function"):
        jax.jit(program)(X)


@pytest.mark.parametrize("fault", ["did not run", "failed with KeyError"])
def test_without_the_pass_a_program_is_xlas_and_says_so(fault, monkeypatch):
    if fault == "did not run":
        monkeypatch.setattr(compiling, "_with_attributes", lambda module, _: module)
    else:
        monkeypatch.setattr(shapes, "why_not_plain", lambda shape: {}[shape.element_type])
    product, x, w = product_of_shards(make_mesh(i=2))
    with pytest.raises(ValueError, match=f"implementation='native' can't be used.*{fault}"):
        compile_enabled(product, x, w, implementation="native")
    with pytest.warns(RuntimeWarning, match=f"without deterministic=True, because.*{fault}"):
        compiled = compile_enabled(product, x, w, deterministic=True)
    assert not native_calls(compiled)
    if HAS_XLA_COLLECTIVES:
        assert_same_bits(np.asarray(compiled(x, w)), X @ W)
