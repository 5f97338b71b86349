"""`quantization_error`, `psum_with_feedback` and `error_feedback`."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import oracle
import pytest
from flax import linen, nnx
from formats import FORMATS
from harness import assert_same_bits, compile_checked, every_implementation, make_mesh, normal, run
from jax import lax
from jax.sharding import PartitionSpec as P

import jaxreduce as jr


@pytest.mark.parametrize("codec", [*FORMATS, "lossless", None])
def test_the_error_is_what_a_peer_would_miss(codec):
    x = normal((7, 50))
    errors = jax.jit(jr.quantization_error, static_argnums=1)({"x": x, "empty": x[:0]}, codec)
    assert_same_bits(np.asarray(errors["x"]), x - oracle.decoded(x.ravel(), codec).reshape(x.shape))
    assert errors["empty"].shape == (0, 50)


@pytest.mark.kernels
@every_implementation
@pytest.mark.parametrize("codec", ["q4", "fp8"])
def test_totals_and_residuals_add_up_to_the_exact_sum(codec, options):
    def steps(xs):
        def step(residual, x):
            return jr.psum_with_feedback(x, residual, "i", compression=codec, **options)[::-1]

        return lax.scan(step, jnp.zeros_like(xs[0]), xs)

    xs = normal((3, 1, 5, 100)).repeat(20, 1)  # without feedback, each step has the same error
    residuals, totals = run(steps, xs, native=options["implementation"] == "native")
    assert_same_bits(totals[:, 0], oracle.compressed_psum(xs[:, 0], codec))
    np.testing.assert_allclose(totals[0].sum(0) + residuals.sum(0), xs.sum((0, 1)), atol=1e-4)
    assert abs(residuals).max() < 1.5


@pytest.mark.parametrize(("dtype", "value"), [(np.float32, np.nan), (np.float16, 60000)])
def test_a_step_that_is_not_finite_leaves_every_residual(dtype, value):
    xs, olds = [normal((2, 64), dtype), normal((2, 9), dtype)], [normal((2, 64)), normal((2, 9))]
    xs[0][:, 3] = value
    totals, news = run(lambda x, r: jr.psum_with_feedback(x, r, "i", compression="q4x"), xs, olds)
    assert not np.isfinite(totals[0][:, 3]).any()
    jax.tree.map(assert_same_bits, news, olds)


def fed_back(x, residual, compression="q4"):
    return jr.psum_with_feedback(x, residual, "i", compression=compression)


def in_steps(xs, compression="q4"):
    """The totals and the last residuals of `xs[rank, step]`."""

    def steps(xs):
        start = jnp.zeros_like(xs[0], jnp.float32)
        return lax.scan(lambda r, x: fed_back(x, r, compression)[::-1], start, xs)

    residuals, totals = run(steps, xs)
    return totals[0], residuals


@pytest.mark.parametrize(
    ("codec", "dtype"), [("q4", np.float32), ("q8", np.float32), (None, jnp.bfloat16)]
)
def test_the_step_after_a_spike_is_that_of_a_fresh_start(codec, dtype):
    spikes = [1e7, 1e30, 20, 1e7, 1e7, 1e7, 1e7]
    xs = normal((4, len(spikes), 3, 200))
    xs[:, :, :2] *= np.float32(spikes)[:, None, None]
    xs[1:, 3, :2] /= 1e7  # on one rank
    xs[0, 4, 1, 7], xs[0, 5, 1, 7], xs[:, 6, 1] = np.nan, np.inf, 0  # with a step in between
    xs = xs.astype(dtype)
    totals = in_steps(xs.reshape(4, -1, 200), codec)[0].reshape(xs.shape[1:])
    for after, x in zip(totals[:, 2], xs[:, :, 2].swapaxes(0, 1), strict=True):
        assert_same_bits(after, oracle.compressed_psum(x, codec) if codec else oracle.psum(x))


@pytest.mark.parametrize("codec", ["q4", "q8"])
def test_no_residual_is_dropped_without_a_spike(codec):
    outliers = np.where(np.arange(512) % 32, np.float32(0.01), 1) * normal(512)
    same_on_all = np.broadcast_to(outliers, (4, 40, 512))
    on_one_rank = normal((4, 40, 512)) * np.float32([1, 0, 0, 0])[:, None, None]
    at_times = normal((4, 40, 512)) * (np.arange(40) % 3 == 0)[:, None]
    xs = np.stack([same_on_all, on_one_rank, at_times], 2)

    def steps(xs):
        xs = list(xs.swapaxes(0, 1))
        return lax.scan(lambda r, x: fed_back(x, r, codec)[::-1], [0 * x[0] for x in xs], xs)

    residuals, totals = (np.stack(leaves, -2) for leaves in run(steps, xs))
    np.testing.assert_allclose(totals[0].sum(0) + residuals.sum(0), xs.sum((0, 1)), atol=1e-3)


def test_clipped_updates_recover_from_a_spike_at_once():
    chain = optax.chain(jr.error_feedback("i", compression="q8"), optax.clip_by_global_norm(1))

    def steps(gradients):
        start = chain.init(gradients[0])
        return lax.scan(lambda state, g: chain.update(g, state)[::-1], start, gradients)[1]

    gradients = normal((4, 5, 200)) * np.float32([1, 1e7, 1, 1, 1])[:, None]
    right = gradients.sum(0) / np.linalg.norm(gradients.sum(0), axis=1, keepdims=True)
    assert np.linalg.norm(run(steps, gradients)[0] - right, axis=1).max() < 0.015


@pytest.mark.parametrize("codec", ["q4", "fp8"])
def test_quantization_alone_does_not_overflow_a_float16_total(codec):
    part = np.random.default_rng(0).integers(900, 1147, (6, 256)) * 32
    totals, _ = in_steps(np.float16([part, 65504 - part]), codec)
    np.testing.assert_allclose(totals.astype(np.float32), 65504, rtol=0.5)


def test_q4x_alone_turns_zero_gradients_into_steps_of_adam():
    def step(gradient, codec):
        mean, adam = jr.pmean(gradient, "i", compression=codec), optax.adam(1.0)
        return adam.update(mean, adam.init(mean))[0][::7]

    gradients = normal((2, 256))
    gradients[:, ::7] = 0
    with jax.numpy_dtype_promotion("standard"):
        steps = run(lambda g: {codec: step(g, codec) for codec in FORMATS}, gradients)
    assert np.median(abs(steps.pop("q4x"))) > 0.99
    assert not any(step.any() for step in steps.values())


def test_one_rank_loses_nothing():
    xs, olds = normal((1, 100)), normal((1, 100), seed=1)
    totals, news = run(fed_back, xs, olds, native=None)
    assert_same_bits(totals, xs + olds)
    assert not news.any()


def test_the_rounding_of_a_narrow_total_is_fed_back_too():
    xs = normal((4, 100), jnp.bfloat16)
    totals, news = run(lambda x, r: fed_back(x, r, "q8"), xs, np.zeros(xs.shape, np.float32))
    exact = xs.sum(0, np.float32)
    np.testing.assert_allclose(totals[0].astype(np.float32) + news.sum(0), exact, atol=1e-5)


def test_the_gradient_passes_straight_through():
    xs, ct = normal((2, 64)), normal(64, seed=1)
    gradients = run(jax.grad(lambda x: (fed_back(x, 0 * x)[0] * ct).sum()), xs, native=None)
    assert_same_bits(gradients, ct)


@pytest.mark.parametrize("check_vma", [True, False])
def test_a_step_that_is_not_finite_on_one_shard_leaves_the_residuals_of_all(check_vma):
    xs, olds = normal((4, 64)), normal((4, 64), seed=1)
    xs[0, 5] = np.inf
    _, news = run(fed_back, xs, olds, mesh=make_mesh(i=2, j=2), check_vma=check_vma)
    assert_same_bits(news, olds)


def test_finite_values_stay_finite_in_float16():
    feedback = jr.error_feedback("i", compression="q8")
    means = run(
        lambda g: feedback.update(g, feedback.init(g))[0], np.full((4, 64), 65504, np.float16)
    )
    assert (means == 65504).all()
    _, news = run(fed_back, normal((2, 64)) * 1e7, np.zeros((2, 64), np.float16))
    assert abs(news).max() == 65504


def test_the_error_of_an_explicitly_sharded_array():
    x = normal((8, 20))
    mesh = jax.make_mesh((2,), ("i",), devices=make_mesh(i=2).devices)
    error = jr.quantization_error(jax.device_put(x, jax.NamedSharding(mesh, P(None, "i"))), "q4x")
    assert error.sharding.spec == P(None, "i")
    assert_same_bits(np.asarray(error), x - oracle.decoded(x.ravel(), "q4x").reshape(x.shape))


def test_the_state_has_the_type_of_a_parameter_that_varies_along_another_axis():
    def steps(x):
        feedback = jr.error_feedback("i", compression="q8")
        return lax.scan(lambda s, _: feedback.update(x, s)[::-1], feedback.init(x), length=9)[
            1
        ].mean(0)

    xs = normal((2, 2, 64))
    means = run(steps, xs.reshape(4, 64), mesh=make_mesh(i=2, j=2))
    np.testing.assert_allclose(means[:2], xs.mean(0), atol=3e-3)


def test_a_residual_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"shapes \(8,\), and the residual has \(\)"):
        run(lambda x: jr.psum_with_feedback(x, 0.0, "i", compression="q4"), normal((2, 8)))


def descend(optimizer, targets, state_spec):
    """Minimizes the mean distance to the ranks' targets, by small steps."""

    @jax.shard_map(in_specs=(P(), state_spec, P("i")), out_specs=(P(), state_spec))
    def train(weights, state, target):
        def step(carry, _):
            weights, state = carry
            updates, state = optimizer.update(weights - target[0], state, weights)
            return (optax.apply_updates(weights, updates), state), None

        return lax.scan(step, (weights, state), length=400)[0]

    with jax.set_mesh(make_mesh(i=len(targets))):
        weights = jnp.zeros(targets.shape[1:], np.float32)
        args = weights, optimizer.init(weights), jax.device_put(targets, P("i"))
        return np.asarray(compile_checked(train, *args)(*args)[0])


def test_with_the_optax_transformation_four_bits_reach_the_minimum():
    def plain(updates, _):
        return jr.pmean(updates, "i", compression="q4")

    targets, sgd = normal((4, 200)), optax.sgd(0.02)
    fed_back = optax.chain(jr.error_feedback("i", compression="q4"), sgd)
    with_feedback = descend(fed_back, targets, (P("i"), P()))
    without = descend(optax.chain(optax.stateless(plain), sgd), targets, P())
    errors = [np.linalg.norm(weights - targets.mean(0)) for weights in (with_feedback, without)]
    assert errors[0] < errors[1] / 10


@pytest.mark.parametrize("spec", [("j", None), (None, "j")])
def test_an_nnx_optimizer_shards_the_residual_of_a_partitioned_parameter(spec):
    chain = optax.chain(jr.error_feedback("i", compression="q4"), optax.sgd(1))
    gradients = normal((2, 8, 8))
    with jax.set_mesh(jax.make_mesh((2, 2), ("i", "j"), devices=make_mesh(i=4).devices)):
        zeros = nnx.with_partitioning(nnx.initializers.zeros, spec)
        model = nnx.Linear(8, 8, use_bias=False, kernel_init=zeros, rngs=nnx.Rngs(0))
        graph, state = nnx.split((model, nnx.Optimizer(model, chain, wrt=nnx.Param)))
        specs = jax.tree.map(lambda x: x.sharding.spec, state)

        @jax.shard_map(in_specs=(specs, P("i", *spec)), out_specs=specs)
        def step(state, own):
            model, optimizer = nnx.merge(graph, state)
            optimizer.update(model, jax.tree.map(lambda _: own[0], nnx.state(model)))
            return nnx.state((model, optimizer))

        args = state, jax.device_put(gradients, P("i", *spec))
        model, optimizer = nnx.merge(graph, compile_checked(step, *args)(*args))
    kernel, residual = jax.device_get((model.kernel[...], *jax.tree.leaves(optimizer.opt_state)))
    assert residual.any()
    np.testing.assert_allclose(residual.mean(0) - kernel, gradients.mean(0), atol=1e-6)


def test_gradients_keep_their_boxes_and_the_state_has_none():
    feedback = jr.error_feedback("i", compression="lossless")

    def step(x):
        boxed = {"w": linen.Partitioned(x, (None,))}
        return feedback.update(boxed, feedback.init(boxed))

    xs = normal((2, 64))
    means, state = run(step, xs)
    assert_same_bits(means["w"].value, oracle.pmean(xs))
    assert_same_bits(state.residual["w"], np.zeros((1, 64), np.float32))


def test_multi_steps_goes_after_the_transformation():
    feedback, sgd = jr.error_feedback("i", compression="q8"), optax.sgd(0.05)
    targets, inside = normal((2, 64)), optax.MultiSteps(optax.chain(feedback, sgd), 2)
    after = optax.chain(feedback, optax.MultiSteps(sgd, 2).gradient_transformation())
    with jax.numpy_dtype_promotion("standard"):
        weights = descend(after, targets, (P("i"), P()))
        with pytest.raises(ValueError, match=r"cannot be inside optax\.MultiSteps"):
            descend(inside, targets, optax.MultiStepsState(P(), P(), (P("i"), P()), P(), P()))
    np.testing.assert_allclose(weights, targets.mean(0), atol=1e-2)


def test_the_transformation_names_a_misuse():
    feedback = jr.error_feedback("i", compression="q4")
    with pytest.raises(ValueError, match="init needs a mesh"):
        feedback.init(np.ones(3))
    with pytest.raises(ValueError, match=r"Give this state the spec P\('i'\)"):
        descend(feedback, normal((4, 200)), P())
    with (
        jax.set_mesh(jax.make_mesh((2,), ("i",), devices=make_mesh(i=2).devices)),
        pytest.raises(ValueError, match="no parameter can be sharded along it"),
    ):
        feedback.init(jnp.ones(4, out_sharding=P("i")))
    with pytest.raises(ValueError, match=r"and the residual has \{'b'"):
        run(lambda x: feedback.update({"a": x}, feedback.init({"b": x}))[0], normal((2, 64)))
    with pytest.warns(UserWarning, match="summed already"):
        run(lambda x: feedback.update(jr.psum(x, "i"), feedback.init(x))[0], normal((2, 64)))


def test_a_state_that_was_pickled_with_version_0_3_loads():
    module = b"jaxreduce._src.ops.collectives.feedback"
    state = pickle.loads(b"\x80\x02c" + module + b"\nFeedbackState\nK\x07\x85\x81.")
    assert type(state) is jr.FeedbackState and state.residual == 7
