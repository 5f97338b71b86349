"""Where the ranks of a GPU program meet. tests/runtime/test_driver.py runs such programs."""

import re

import absent_gpus
import jax
import jax.numpy as jnp
import pytest
from jax import lax
from jax.experimental.compute_on import compute_on
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.runtime import backends, discovery

pytestmark = absent_gpus.needs_plugin


@pytest.fixture
def lowered(monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch)
    x = jax.ShapeDtypeStruct((256, 64), jnp.float32, sharding=NamedSharding(mesh, P("i")))
    mapped = jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    return lambda program: jax.jit(mapped(program)).lower(x)


def sums(x):
    return jr.psum(jnp.sin(jr.psum(x, "i")), "i")


def library(x):
    return jnp.fft.irfft(jnp.fft.rfft(x) * 2j)


def branch(function):
    return lambda x: lax.cond(x[0, 0] > 0, function, jnp.cos, x)


def steps(compiled):
    """s is a sum, L a library and B a branch. The ranks meet at | when cold, and always at !."""
    letters = {
        '"always"': "!",
        '"cold"': "|",
        '"jaxreduce_all': "s",
        " fft(": "L",
        " conditional(": "B",
    }
    entry = compiled.as_text().split("\nENTRY ")[1]
    return "".join(letters[word] for word in re.findall("|".join(map(re.escape, letters)), entry))


@pytest.mark.parametrize(
    ("between", "expected"),
    [
        (lambda x: x @ x, "ssss"),
        (library, "ss|L||L|ss"),
        (branch(lambda x: jnp.cos(x).cumsum(0)), "ssBss"),
        (branch(library), "ss!B!ss"),
    ],
    ids=["one graph", "library", "branch", "library in a branch"],
)
def test_the_ranks_meet_only_where_a_library_may_load(lowered, between, expected):
    assert steps(lowered(lambda x: sums(between(sums(x)))).compile()) == expected


def test_a_sort_divides_no_graph(lowered):
    def program(x):
        return sums(jnp.sort(jnp.tile(sums(x).ravel(), 64))[: x.size].reshape(x.shape))

    assert set(steps(lowered(program).compile())) == {"s"}


def test_ranks_that_may_wait_for_each_other_in_different_places_do_not_meet(lowered):
    def program(x):
        for turns in (lax.axis_index("i") % 2, 1 - lax.axis_index("i") % 2):
            x = lax.fori_loop(0, turns, lambda _, y: lax.psum(library(y), "i"), x)
        return sums(x)

    assert steps(lowered(program).compile()) == "ss"


@pytest.mark.parametrize("ranks_on_a_gpu", [1, 2])
def test_only_ranks_that_share_a_gpu_get_graphs_without_branches(
    lowered, ranks_on_a_gpu, monkeypatch, tmp_path
):
    monkeypatch.setattr(discovery, "most_on_one_gpu", lambda _: ranks_on_a_gpu)
    lowered(sums).compile({"xla_dump_to": str(tmp_path)})
    (flags,) = tmp_path.glob("*.debug_options")
    assert ("SERIALIZE" in flags.read_text()) == (ranks_on_a_gpu > 1)


def test_without_the_pass_no_call_is_in_a_graph_or_warm(lowered, monkeypatch, tmp_path):
    kept_cold = []
    monkeypatch.setattr(compiling, "why_no_hook", lambda _: "this is jax 0.10")
    extension = backends.load("cpu")
    monkeypatch.setattr(extension, "keep_cold", lambda: kept_cold.append(True), raising=False)
    lowered(lambda x: sums(jnp.cos(sums(x)))).compile({"xla_dump_to": str(tmp_path)})
    thunks = "".join(file.read_text() for file in tmp_path.glob("*thunk_sequence*.txt"))
    assert kept_cold and "kCustomCall" in thunks and "kCommandBuffer" not in thunks


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="XLA can't compile a sum there")
def test_a_sum_on_the_users_stream_is_reported(lowered):
    placed = compute_on(
        lambda x: lax.psum(jnp.sin(x), "i"),
        compute_type="gpu_stream:1",
        out_memory_spaces=jax.memory.Space.Device,
    )
    program = lowered(lambda x: placed(x) + x)
    with jr.enable(deterministic=True), pytest.warns(RuntimeWarning, match="on another stream"):
        (row,) = jr.explain(program.compile())
    assert row.implementation == "xla" and "on another stream" in row.reason
    with jr.enable(implementation="native"), pytest.raises(ValueError, match="on another stream"):
        program.compile()
