"""Which sums `swap_psum` compresses, and the reason that `explain` gives for each."""

import dataclasses
import functools
import inspect
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import assert_same_bits, make_mesh, normal, on_ranks, run
from jax import lax
from jax.sharding import PartitionSpec as P
from swapping import swap

import jaxreduce as jr

pytestmark = [
    pytest.mark.filterwarnings("error:jaxreduce", "ignore:jaxreduce.swap_psum compresses nothing"),
    pytest.mark.x64,
]
q8 = functools.partial(swap, compression="q8")
either_check = pytest.mark.parametrize("check_vma", [True, False])

GRADIENT = "compressed: it is a gradient"
ACTIVATION = "compressed: it is an activation"
STATISTIC = "not compressed: it is a statistic"
LARGE = "compressed: it has 1 MiB or more"
SMALL = "not compressed: it is neither a gradient nor an activation, and has less than 1 MiB"
NO_SUM = "not compressed: only where='all' or a function compresses a gather or an exchange"
TINY = "not compressed: it has fewer than 32 values"


def total(x):
    return lax.psum(x, "i")


def reasons(function, shape=(64, 64), check_vma=True):
    x = jax.ShapeDtypeStruct((2, *shape), np.float32)
    rows = jr.explain(on_ranks(function, make_mesh(i=2), check_vma), x)
    sums = [row for row in rows if row.operation != "all_gather"]
    assert all(bool(row.codec) == row.reason.startswith("compressed") for row in sums)
    return [row.reason for row in sums]


def running_total(rows):
    return lax.scan(lambda carry, row: (carry + row, None), jnp.zeros_like(rows[0]), rows)[0]


@pytest.mark.parametrize(
    ("operand", "expected"),
    [
        (lambda x: x @ x, ACTIVATION),
        (lambda x: ((x @ x).astype(jnp.bfloat16) * 0.5).T.ravel(), ACTIVATION),
        (lambda x: x @ x + x @ x.T + x[:1] / 2, ACTIVATION),
        (lambda x: x[0] @ x, ACTIVATION),
        (lambda x: (x / x.sum(1, keepdims=True)) @ x, ACTIVATION),
        (lambda x: lax.conv(x[None, None], x[None, None, :3, :3], (1, 1), "SAME"), ACTIVATION),
        (lambda x: jax.jit(jnp.matmul)(x, x)[None].sum(0), ACTIVATION),
        (lambda x: running_total(jnp.stack([x @ x] * 2)), ACTIVATION),
        (lambda x: x.sum(0), STATISTIC),
        (lambda x: (x @ x).max(0, keepdims=True), STATISTIC),
        (lambda x: jnp.stack([x.mean(0), (x**2).mean(0)]).astype(jnp.bfloat16) * 3, STATISTIC),
        (lambda x: jnp.concatenate([x.var(0), (x @ x).ravel()]), STATISTIC),
        (lambda x: (x > 0).sum(0).astype(x.dtype), STATISTIC),
        (lambda x: jnp.einsum("ij,ij->i", x, x), STATISTIC),
        (lambda x: jnp.log(x.sum(0)), STATISTIC),
        (lambda x: jax.ops.segment_sum(x, np.arange(64) % 2, 2), STATISTIC),
        (lambda x: lax.cond(x[0, 0] > 0, lambda: x.sum(0), lambda: x[0] @ x), STATISTIC),
        (lambda x: lax.fori_loop(0, x.argmax(), lambda _, y: y + x.sum(0), x[0]), STATISTIC),
        (lambda x: (jax.grad(lambda y: jnp.sin(y).sum())(x) ** 2).sum(0), STATISTIC),
        (lambda x: jax.grad(lambda y: jnp.sin(y).sum())(x) / x.sum(), GRADIENT),
        (lambda x: jax.grad(lambda b: jnp.sin(x + b[None]).sum())(x[0]), GRADIENT),
        (lambda x: running_total(jax.vmap(jax.grad(jnp.linalg.norm))(x)), GRADIENT),
        (lambda x: x - jax.grad(lambda y: jnp.sin(y).sum())(x), SMALL),
        (lambda x: jnp.exp(x @ x), SMALL),
        (lambda x: x, SMALL),
        (lambda x: (x @ x)[0, :31], TINY),
    ],
)
def test_the_default_goes_by_what_computed_the_operand(operand, expected):
    assert reasons(q8(lambda x: total(operand(x)))) == [expected]


def test_size_decides_for_other_sums_and_never_for_a_statistic():
    function = q8(
        lambda x: (total(x[0]), total(x[0, 1:]), lax.psum_scatter(x.sum(0), "i", tiled=True))
    )
    assert sorted(reasons(function, (2, 1 << 18))) == sorted([LARGE, SMALL, STATISTIC])


def test_one_function_is_judged_at_each_of_its_calls():
    shared = jax.jit(lambda x: lax.scan(lambda _, y: (None, total(y)), None, x[None])[1])
    assert reasons(q8(lambda x: (shared(x[0] @ x), shared(x.sum(0))))) == [ACTIVATION, STATISTIC]


def test_a_carry_that_becomes_a_statistic():
    def loop(x):
        return lax.scan(lambda carry, _: (x.sum(0), total(carry)), x[0] @ x, length=2)[1]

    assert reasons(q8(loop)) == [STATISTIC]


def layer(x):
    mean = total(x.mean(0))
    return jnp.sin(total((x - mean[None]) @ x) * x).sum()


@either_check
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint])
@pytest.mark.parametrize("swap_is_outside", [True, False])
def test_gradients_and_recomputations(swap_is_outside, wrap, check_vma):
    def step(**options):
        if swap_is_outside:
            return q8(jax.value_and_grad(wrap(layer)), **options)
        return jax.value_and_grad(q8(wrap(layer), **options))

    forward = [STATISTIC, ACTIVATION] * (2 if wrap is jax.checkpoint else 1)
    assert sorted(reasons(step(), check_vma=check_vma)) == sorted([*forward, GRADIENT, GRADIENT])
    exact = ["not compressed: it is not a gradient"] * len(forward)
    assert sorted(reasons(step(where="gradients"), check_vma=check_vma)) == [GRADIENT] * 2 + exact
    assert set(reasons(step(where="all"), check_vma=check_vma)) == {
        "compressed: where='all' was given"
    }
    answers = reasons(step(where=lambda sum: not sum.is_gradient), check_vma=check_vma)
    assert sorted(a.split()[-1] for a in answers) == ["False"] * 2 + ["True"] * len(forward)


@pytest.mark.parametrize("swap_is_outside", [True, False])
def test_a_custom_backward_rule_that_recomputes_a_statistic(swap_is_outside):
    @jax.custom_vjp
    def reduce(product, x):
        return total(product)

    def backward(x, ct):
        return total(ct), ct * x / total(jnp.exp(x).sum(0))[None]

    reduce.defvjp(lambda product, x: (total(product), x), backward)

    def loss(x):
        return jnp.sin(reduce(x @ x, x)).sum()

    step = q8(jax.grad(loss)) if swap_is_outside else jax.grad(q8(loss))
    assert sorted(reasons(step, check_vma=False)) == sorted([ACTIVATION, GRADIENT, STATISTIC])


@either_check
def test_the_gradients_of_parameters_that_are_replicated_or_gathered(check_vma):
    @jax.shard_map(
        mesh=make_mesh(i=2), in_specs=(P(), P("i"), P("i")), out_specs=P(), check_vma=check_vma
    )
    def loss(bias, weight, x):
        return total(jnp.sin(x @ lax.all_gather(weight, "i", tiled=True) + bias[None]).sum())

    args = normal(64), normal((64, 64)), normal((8, 64))
    for step in (q8(jax.grad(loss, (0, 1))), jax.grad(q8(loss), (0, 1))):
        found = {(row.operation, row.reason) for row in jr.explain(step, *args)} - {("psum", TINY)}
        assert found == {("all_gather", NO_SUM), ("psum_scatter", GRADIENT), ("psum", GRADIENT)}


def test_a_function_gets_a_record_and_has_the_last_word():
    @dataclasses.dataclass
    class Recorder:
        seen: list

        def __call__(self, transfer):
            self.seen.append(transfer)
            return transfer.bytes < 100

    recorder, line = Recorder([]), inspect.currentframe().f_lineno + 1
    function = q8(lambda x: (lax.psum(x[0, :3], "i"), lax.psum(x @ x, "i")), where=recorder)
    assert [reason.split(":")[0] for reason in reasons(function)] == [
        "compressed",
        "not compressed",
    ]
    assert recorder.seen[1] == jr.Transfer(
        "psum", (64, 64), np.float32, 16384, f"test_where.py:{line}", is_gradient=False
    )


def test_a_bad_or_idle_where():
    with pytest.raises(ValueError, match="where='activations' is not accepted"):
        q8(total, where="activations")
    with pytest.warns(UserWarning, match="where='all' has no effect"):
        swap(total, where="all")


def test_synchronized_batch_norm_is_exact():
    model, xs = nn.BatchNorm(use_running_average=False, axis_name="i"), 3 + normal((4, 64, 64)) / 5

    def apply(x):
        stats = {"mean": jnp.zeros(64, x.dtype), "var": jnp.ones(64, x.dtype)}
        variables = {"params": {"scale": stats["var"], "bias": stats["mean"]}, "batch_stats": stats}
        return model.apply(variables, x, mutable=["batch_stats"])[0]

    result = run(q8(apply), xs)
    assert_same_bits(result, run(swap(apply), xs))
    assert 3.5 < result.max() < 5
    assert run(q8(apply, where="all"), xs).max() > 50


def test_a_sharded_log_sum_exp_is_finite():
    def log_sum_exp(logits):
        largest = lax.all_gather(logits.max(-1), "i").max(0)
        return largest + jnp.log(total(jnp.exp(logits - largest[:, None]).sum(-1)))

    logits = np.zeros((4, 32, 1024), np.float32)
    logits[0, 1:, 0] = 30
    result = run(q8(log_sum_exp), logits)
    np.testing.assert_allclose(result, [[np.log(4096), *[30] * 31]] * 4, rtol=1e-6)
    assert np.isinf(run(q8(log_sum_exp, where="all"), logits)).any()


def test_a_compression_that_reaches_nothing_is_reported():
    with pytest.warns(UserWarning, match="compresses nothing in total, although compression='q8'"):
        assert reasons(q8(total)) == [SMALL]
    with warnings.catch_warnings(action="error"):
        assert reasons(q8(lambda x: (total(x), total(x @ x)))) == [SMALL, ACTIVATION]
