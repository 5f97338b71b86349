"""A swapped function is called as the original was, and says when the swap was in vain."""

import contextlib
import functools
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import NATIVE, make_mesh, native_calls, normal, on_ranks, shard_rows
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

pytestmark = [pytest.mark.filterwarnings("error:jaxreduce"), pytest.mark.x64]
swap = functools.partial(jr.swap_psum, **NATIVE)


@pytest.fixture
def mesh():
    return make_mesh(i=2)


@pytest.fixture
def total(mesh):
    return on_ranks(lambda x: lax.psum(x, "i"), mesh)


@pytest.fixture
def x(mesh):
    return shard_rows(np.float32([[1, 2], [3, 4]]), mesh)


@contextlib.contextmanager
def compilations():
    events = []

    def listen(event, *_, **__):
        if "backend_compile" in event:
            events.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def test_decorators(total, x):
    @jr.swap_psum
    def bare(x):
        """Kept."""
        return total(x)

    @jr.swap_psum(deterministic=True)
    def with_options(x):
        return total(x)

    assert (bare.__name__, bare.__doc__) == ("bare", "Kept.")
    assert "jaxreduce_psum" in str(jax.make_jaxpr(bare)(x))
    assert "deterministic=True" in str(jax.make_jaxpr(with_options)(x))


def test_keywords_pytrees_and_static_values(total, x):
    @swap
    def function(tree, repeats, *, mode, extra):
        y = total(tree["x"]) * tree["scale"]
        return {"ys": [y] * repeats, "mode": mode.upper(), "none": None, "extra": sorted(extra)}

    extra = {2}
    for repeats in (1, 2, 2):
        result = function({"x": x, "scale": np.float32([[1, 2]])}, repeats, mode="a", extra=extra)
        np.testing.assert_array_equal(result.pop("ys"), [[[4, 12]] * 2] * repeats)
        assert result == {"mode": "A", "none": None, "extra": sorted(extra)}
        extra.add(len(extra) + 5)


def test_equal_values_of_different_types_are_told_apart(total, x):
    function = swap(lambda x, value: (total(x), repr(value)))
    values = [1, 1.0, True, 0.0, -0.0]
    assert [function(x, value)[1] for value in values] == list(map(repr, values))


def test_a_closure_over_tracers(total, x):
    def scaled(scale):
        return swap(lambda: total(x * scale))()

    _, tangent = jax.jit(lambda scale: jax.jvp(scaled, (scale,), (1.0,)))(2.0)
    np.testing.assert_array_equal(tangent, [[4, 6]] * 2)


def test_inside_an_eager_shard_map(mesh, x):
    function = on_ranks(swap(lambda x: lax.psum((x, 2 * x), "i")[1]), mesh)
    np.testing.assert_array_equal(function(x), [[8, 12]] * 2)


@pytest.mark.parametrize("kind", ["eager", "jitted", "calls a jit"])
def test_repeated_calls_compile_nothing(mesh, x, kind):
    def function(x, scale):
        def body(x):
            return lax.fori_loop(0, 2, lambda _, y: lax.psum(jax.nn.relu(y), "i") * x, x)

        return on_ranks(body, mesh)(x * scale)

    kinds = {"eager": function, "jitted": jax.jit(function)}
    swapped = swap(kinds.get(kind, functools.partial(kinds["jitted"])))
    with compilations() as first:
        swapped(x, 1.0)
    with compilations() as later:
        swapped(x, 1.0)
        swapped(x, 2.0)
    assert first and not later


@pytest.mark.parametrize("wrap", [lambda f: f, functools.partial], ids=["jitted", "calls a jit"])
def test_a_jit_keeps_its_shardings_and_donation(mesh, total, x, wrap):
    sharding = NamedSharding(mesh, P("i", None))
    jitted = jax.jit(
        lambda x, y, power: (total(x) ** power, y + 1),
        out_shardings=(sharding, sharding),
        donate_argnums=0,
        static_argnames="power",
    )
    y, z = swap(wrap(jitted))(x, np.zeros((2, 2)), power=2)
    np.testing.assert_array_equal(y, [[16, 36]] * 2)
    assert x.is_deleted()
    assert z.sharding.is_equivalent_to(sharding, 2)


def test_a_jit_can_still_be_lowered(total, x):
    jitted = jax.jit(total, compiler_options={"xla_embed_ir_in_executable": False})
    assert native_calls(swap(jitted).lower(x).compile()) == ["all_reduce"]


def test_a_wrapper_of_a_swapped_jit_is_lowered_as_itself(total, x):
    gradient = jax.jit(jax.grad(swap(jax.jit(lambda x: total(x)[0, 0]))))
    assert gradient.lower(x).out_info.shape == x.shape


def test_a_jitted_method(total, x):
    class Model:
        @swap
        @functools.partial(jax.jit, static_argnums=0)
        def apply(self, x):
            return total(x)

    np.testing.assert_array_equal(Model().apply(x), [[4, 6]] * 2)


def test_a_wrapper_of_a_jit_is_not_taken_for_it(total, x):
    jitted = jax.jit(total)
    wrapper = functools.wraps(jitted)(lambda x: -jitted(x))
    np.testing.assert_array_equal(swap(wrapper)(x), [[-4, -6]] * 2)


def test_constants_are_freed_with_the_function(total, x):
    def call():
        constant = jnp.ones((1, 2), x.dtype)
        jax.make_jaxpr(swap(lambda x: total(x) * constant))(x)
        return weakref.ref(constant)

    reference = call()
    gc.collect()
    assert reference() is None


def test_automatic_sharding_warns(x):
    with pytest.warns(UserWarning, match="nothing to swap in sum.*automatic sharding") as caught:
        jax.eval_shape(jr.swap_psum(jnp.sum), x)
    assert len(caught) == 1


def test_the_warning_says_why_collectives_stay(mesh):
    function = on_ranks(lambda x: (lax.psum(x, "i"), x.astype(np.float32)), mesh)
    with pytest.warns(UserWarning, match="nothing to swap.*exact already.*not sum int4"):
        jax.eval_shape(jr.swap_psum(function), np.ones((2, 2), jnp.int4))


def test_a_collective_that_stays_without_its_options_warns():
    def body(x):
        return lax.psum(x, "i"), lax.ppermute(x, ("j", "i"), [(0, 1)])

    function, xs = on_ranks(body, make_mesh(i=2, j=2), check_vma=False), normal((4, 64))
    jax.eval_shape(jr.swap_psum(function, deterministic=True), xs)
    with pytest.warns(UserWarning, match="can't follow compression='q8'.*One ppermute stays"):
        jax.eval_shape(jr.swap_psum(function, compression="q8", where="all"), xs)


def test_an_axis_without_collectives_warns():
    function = on_ranks(lambda x: lax.psum(x, "i"), make_mesh(i=2, j=2), check_vma=False)
    with pytest.warns(UserWarning, match=r"nothing to swap.*axes=\('j',\)"):
        jax.eval_shape(jr.swap_psum(function, axes="j"), normal((4, 2)))


@pytest.mark.parametrize("axes", ["ii", ("i", "ii")])
def test_a_misspelled_axis_raises(mesh, total, x, axes):
    inside = on_ranks(jr.swap_psum(lambda x: lax.psum(x, "i"), axes=axes), mesh)
    for function in (jr.swap_psum(total, axes=axes), inside):
        with pytest.raises(ValueError, match=r"'ii' in axes=.* Use some of \['i'\]"):
            jax.eval_shape(function, x)


@pytest.mark.parametrize("flag", ["jax_remat3", "jax_custom_vjp3"])
def test_collectives_out_of_reach_warn(total, x, flag):
    def function(x):
        custom = jax.custom_vjp(total)
        custom.defvjp(lambda x: (total(x), None), lambda _, ct: (total(ct),))
        return jax.checkpoint(custom)(total(x))

    before = getattr(jax.config, flag)
    jax.config.update(flag, True)
    try:
        with pytest.warns(UserWarning, match="can't rewrite a hijax primitive"):
            jax.eval_shape(swap(function), x)
    finally:
        jax.config.update(flag, before)


def test_bad_arguments_raise_at_once(total):
    with pytest.raises(TypeError, match="takes a function, not 'data'"):
        jr.swap_psum("data")
    with pytest.raises(ValueError, match="names no axis"):
        jr.swap_psum(total, axes=())
    with pytest.raises(ValueError, match="compression='q5'"):
        jr.swap_psum(compression="q5")
