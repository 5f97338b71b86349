"""Which differences between two steps' results are faults, and which are rounding."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxreduce._src.tools.agreement import judge, nudged


def normal(seed, *shape):
    return np.random.default_rng(seed).normal(size=shape or 4096).astype(np.float32)


W, G, NOISE = normal(0), normal(1), normal(2)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
@pytest.mark.parametrize("rate", [1e-4, 1e-3, 1e-2])
@pytest.mark.parametrize("rule", [np.positive, np.sign], ids=["sgd", "adam"])
def test_an_update_is_judged_even_below_one_ulp(dtype, rate, rule):
    w = W.astype(dtype)

    def step(gradient):
        return [normal(3) * 1e6, (w - rate * rule(gradient)).astype(dtype)]

    assert judge([NOISE, w], step(G), step(G + NOISE / 200)).agrees
    for wrong in (0 * G, -G, np.where(np.arange(G.size) % 4, G, 0)):
        verdict = judge([NOISE, w], step(G), step(wrong))
        assert (verdict.agrees, verdict.leaf) == (False, "result[1]")


def test_one_wild_element_is_not_averaged_away():
    wrong = W - G / 1e3
    wrong[7] += 0.05
    assert not judge(W, W - G / 1e3, wrong).agrees


def test_one_layer_of_a_stack_is_not_averaged_away():
    w, gradient = normal(6, 48, 32, 32), normal(7, 48, 32, 32)
    wrong = np.where((np.arange(48) == 3)[:, None, None], 0, gradient)
    assert judge(w, w - gradient / 1e3, w - gradient * 1.001 / 1e3).agrees
    assert not judge(w, w - gradient / 1e3, w - wrong / 1e3).agrees


def test_results_that_any_rounding_would_change_show_nothing():
    def sample(x):
        return {"tokens": (np.abs(x) * 1e5).astype(int) % 500, "steps": np.int32(64)}

    wrong = sample(W) | {"tokens": np.zeros(W.shape, int)}
    verdict = judge(W, sample(W), wrong, rerun=lambda nudge: sample(nudged(W, nudge)))
    assert (verdict.agrees, verdict.is_conclusive, verdict.leaf) == (False, False, "tokens")


def test_a_small_leaf_does_not_hide_behind_a_large_one():
    verdict = judge((), {"w": W, "loss": 1e-6}, {"w": W, "loss": 2e-6})
    assert (verdict.error, verdict.leaf) == (1, "loss")


def test_a_missing_leaf_or_another_shape_disagrees():
    assert judge((), [W, G], [W]).error == judge((), W, W[1:]).error == np.inf


def test_a_compressed_gather_is_judged_by_its_value():
    assert judge(W, W.copy(), W + NOISE / 100, compression="q8").agrees
    assert not judge(W, W.copy(), W + NOISE / 100).agrees


def test_only_the_tokens_near_a_tie_are_excused():
    logits = normal(4, 256, 16) + 7 * np.eye(16, dtype=np.float32)[np.arange(256) % 16]
    logits[3, [0, 15]] = 9.5, 9.501

    def judged(tokens):
        rerun = lambda nudge: nudged(logits, nudge).argmax(1)  # noqa: E731
        return judge(logits, logits.argmax(1), tokens, rerun=rerun)

    tied = np.where(np.arange(256) == 3, 0, logits.argmax(1))
    assert judged(tied).agrees and not judge(logits, logits.argmax(1), tied).agrees
    logits[3, 15] = 12.5
    assert not judged(tied).agrees


def test_a_steep_step_is_not_taken_for_noise():
    """Near the optimum, a nudge changes the gradient by far more than its size."""
    target = W + G / 1e4

    def step(w):
        return w - (w - target) / 2

    assert not judge(W, step(W), W.copy(), rerun=lambda nudge: step(nudged(W, nudge))).agrees


def test_adam_on_a_gradient_of_pure_rounding_is_excused():
    def step(x, order=1):
        gradient = (x - x.mean(0))[::order].cumsum(0)[-1]
        return {"bias": W[:64] - np.sign(gradient) / 1e3, "w": W - x.ravel() / 1e3}

    x = normal(5, 64, 64)
    arguments, rerun = [W[:64], W, x], lambda nudge: step(nudged(x, nudge))
    assert judge(arguments, step(x), step(x, -1)).leaf == "bias"
    assert judge(arguments, step(x), step(x, -1), rerun=rerun).agrees
    assert not judge(arguments, step(x), step(x, -1) | {"w": W.copy()}, rerun=rerun).agrees
