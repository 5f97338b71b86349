"""`compare` runs both versions, checks them, and leaves its arguments as they were."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import place
from flax import nnx
from harness import assert_same_bits, make_mesh, needs_xla_collectives, normal

import jaxreduce as jr
from jaxreduce._src.passes.hlo import settings
from jaxreduce._src.tools import compare

pytestmark = needs_xla_collectives


@pytest.fixture(autouse=True)
def briefly(monkeypatch):
    monkeypatch.setattr(compare, "_SECONDS", 0)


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
    model = nnx.Dict(total=nnx.Variable(jnp.zeros(4)))

    @nnx.jit
    def step(model):
        model.total[...] += scale()

    with pytest.warns(RuntimeWarning, match="differ by 5.0e-01"):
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
