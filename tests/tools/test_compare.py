"""`compare` runs both versions, checks them, and leaves its arguments as they were."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from cluster import run_processes
from enabling import place
from flax import nnx
from harness import ON_CUDA, assert_same_bits, make_mesh, needs_xla_collectives, normal, on_ranks

import jaxreduce as jr
from jaxreduce._src.passes.hlo import settings
from jaxreduce._src.tools import compare

pytestmark = needs_xla_collectives


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(compare, "_SECONDS", 0)


@pytest.fixture
def promoting():
    with jax.numpy_dtype_promotion("standard"):
        yield


def test_it_prints_both_and_measures_the_codecs_error(capsys):
    x = place(normal((2, 1 << 18)), make_mesh(i=2), "i")
    step = jax.jit(lambda x: x.sum(0))
    with jr.enable(compression="q4", where="all"):  # which must not reach either version
        exact, coded = jr.compare(step, x), jr.compare(step, x, compression="q8", where="all")
    assert exact.error == 0 and 1e-3 < coded.error < 0.02 and coded.agrees
    assert coded.speedup == coded.xla_seconds / coded.seconds
    assert capsys.readouterr().out == f"{exact}\n{coded}\n"
    assert [line.split()[0] for line in str(coded).splitlines()] == [
        "collectives",
        "xla",
        "jaxreduce",
    ]


@pytest.mark.x64
@pytest.mark.parametrize(
    "wrap", [lambda f: f, lambda f: lambda *args: f(*args)], ids=["jit", "plain"]
)
def test_donated_arguments_survive(wrap):
    values = normal((2, 64))
    x, key = place(values, make_mesh(i=2), "i"), jax.random.key(0)
    step = jax.jit(lambda x, key: (x * x.sum(), jax.random.split(key)[0]), donate_argnums=(0, 1))
    assert jr.compare(wrap(step), x, key).error == 0
    assert_same_bits(np.asarray(x), values)
    assert not key.is_deleted()


def scale():
    """Makes the two versions differ, as a faulty kernel would."""
    return 1.5 if settings.current.value else 1.0


def test_what_changes_in_an_nnx_object_is_compared_and_not_kept():
    model = nnx.Dict(total=nnx.Variable(jnp.zeros(4)), rngs=nnx.Rngs(0))

    @nnx.jit
    def step(model):
        model.total[...] += scale()

    with pytest.warns(RuntimeWarning, match=r"differ by 5.0e-01 in args\[0\].total\.$"):
        assert "DISAGREES" in str(jr.compare(step, model))
    assert not model.total[...].any()


@pytest.mark.filterwarnings("ignore:jaxreduce.compare")
@pytest.mark.parametrize(
    ("results", "error"),
    [
        (lambda s: [np.array([np.nan, -np.inf, 2 * s]), "text"], 0.5),
        (lambda s: [np.array([np.nan if s > 1 else 1.0])], np.inf),
        (lambda s: [np.array([2**32 - 1]), np.float32(s)], 0.5),
        (lambda s: [np.array([int(2 * s)]), np.float32(1e9)], 0.5),
    ],
)
def test_no_value_hides_a_difference(results, error):
    assert jr.compare(lambda: results(scale())).error == error


def sharded(shape, seed=0):
    return place(np.random.default_rng(seed).normal(size=shape).astype("f4"), make_mesh(i=2), "i")


@pytest.mark.parametrize("holder", ["argument", "closure", "nested"])
def test_a_ref_is_compared_and_not_stepped(holder):
    x = sharded((2, 8))
    total = jax.new_ref(place(np.full(8, 1e3, np.float32), make_mesh(i=2)))

    def add(ref, x):
        ref[...] += x.sum(0) * scale()

    closing = jax.jit(lambda x: add(total, x))
    call = {
        "argument": (jax.jit(add), total, x),
        "closure": (closing, x),
        "nested": (lambda: closing(x),),
    }[holder]
    with pytest.warns(RuntimeWarning, match="differ by 5.0e-01"):
        assert jr.compare(*call).leaf == ("args[0]" if holder == "argument" else "total")
    assert (np.asarray(total[...]) == 1e3).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda step, state: (step, state),
        lambda step, state: (lambda: step(state),),
        lambda step, state: (functools.partial(step, state),),
    ],
    ids=["argument", "closure", "partial"],
)
def test_python_objects_stay_as_they_were(call):
    weights = sharded((2, 8))
    state = types.SimpleNamespace(weights=(weights,), steps=0)
    state.model = nnx.Dict(a=(tied := nnx.Param(jnp.ones(2))), b=tied)
    update = jax.jit(lambda w: w - w.sum() / 1e3, donate_argnums=0)

    def step(state):
        assert state.steps == 0 and state.model.a is state.model.b
        state.weights = (update(*state.weights),)
        state.model.a[...] += 1
        state.steps += 1

    assert jr.compare(*call(step, state)).agrees
    assert state.weights[0] is weights and not weights.is_deleted()
    assert state.steps == 0 and (tied[...] == 1).all()


def test_numpy_arguments_survive_a_step_that_raises():
    counts, log = np.zeros(3), []

    def step(counts, log):
        counts += 1
        log.append(1 / (scale() - 1.5))

    with pytest.raises(ZeroDivisionError):
        jr.compare(step, counts, log)
    assert not counts.any() and not log


def test_a_step_that_can_not_differ_is_refused(monkeypatch):
    x, step = sharded((2, 8)), jax.jit(lambda x: x.sum(0))
    compiled = step.lower(x).compile()
    for same in (compiled, lambda x: compiled(x) + x.sum()):
        with pytest.raises(ValueError, match="already compiled"):
            jr.compare(same, x)
    with pytest.raises(ValueError, match="no collective"):
        jr.compare(step, np.ones((2, 8)))
    with pytest.raises(ValueError, match="no collective of XLA's"):
        jr.compare(jax.jit(on_ranks(lambda y: jr.psum(y, "i"), make_mesh(i=2))), x)
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="JAX has one device"):
        patch.setattr(jax, "device_count", lambda: 1)
        assert jr.compare(step, np.ones((2, 8))).agrees
    with jr.enable():
        step(x)  # JAX's cache now hides this program's compilation
    assert jr.compare(step, x).agrees


def loss(params, x):
    """The gradient of `shift` is zero but for rounding."""
    y = jnp.tanh(x @ params["w"].astype(x.dtype)) + params["shift"][None]
    return jnp.mean(jnp.sin(y - y.mean(0)[None]) * x[:, :1])


def parameters(dtype=np.float32, width=32):
    rng = np.random.default_rng(1)
    values = {"w": rng.normal(size=(width, width)) / width**0.5, "shift": rng.normal(size=width)}
    return {name: place(x.astype(dtype), make_mesh(i=4)) for name, x in values.items()}


def batch(width=32):
    return place(normal((64, width)), make_mesh(i=4), "i")


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("side", [1.0, 1.5], ids=["xla", "ours"])
@pytest.mark.usefixtures("promoting")
def test_a_small_update_without_its_gradient_disagrees(dtype, side):
    @jax.jit
    def step(params, x):
        w, gradient = params["w"], jax.grad(loss)(params, x)["w"]
        rate = 1e-3 * jnp.linalg.norm(w) / jnp.linalg.norm(gradient) * (scale() != side)
        return params | {"w": w - rate * gradient}, loss(params, x)

    with pytest.warns(RuntimeWarning, match=r"in result\[0\]\['w'\]"):
        assert not jr.compare(step, parameters(dtype), batch()).agrees


@pytest.mark.parametrize(("compression", "width"), [(None, 32), ("q8", 512), ("q4", 512)])
@pytest.mark.usefixtures("promoting")
def test_an_honest_step_of_adam_agrees(compression, width):
    adam = optax.adam(1e-3)

    @jax.jit
    def step(params, state, x):
        x *= 1 + 2**-20 * scale()  # as if the sums had another order
        updates, state = adam.update(jax.grad(loss)(params, x), state)
        return optax.apply_updates(params, updates), state

    params = parameters(width=width)
    options = {"compression": compression, "where": "all"} if compression else {}
    comparison = jr.compare(step, params, adam.init(params), batch(width), **options)
    assert comparison.agrees and comparison.error > (1e-3 if compression else 0)


@pytest.mark.slow
@pytest.mark.skipif(ON_CUDA, reason="does not depend on the devices")
def test_all_processes_hear_of_a_difference_in_one():
    code = """
        from jaxreduce._src.passes.hlo import settings

        mesh = make_mesh(i=2)
        wrong = lambda: np.float32([[1], [2 if settings.current.value else 1]])
        step = jax.jit(lambda x: x + x.sum(0)[None] * wrong(), out_shardings=P("i"))
        with jax.set_mesh(mesh), pytest.warns(RuntimeWarning, match="in result"):
            assert not jr.compare(step, shard_rows(normal((2, 8)), mesh)).agrees
    """
    run_processes(code, [1, 1])
