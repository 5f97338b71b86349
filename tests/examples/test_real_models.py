"""The benchmark of real models, at tiny widths."""

import dataclasses
import importlib
import os
import sys
import types
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import make_mesh, needs_xla_collectives, normal
from jax import lax
from jax.sharding import PartitionSpec as P

pytestmark = [pytest.mark.slow, needs_xla_collectives, pytest.mark.usefixtures("default_modes")]


@pytest.fixture
def bench(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    names = "loops", "model_steps", "model_trial", "no_collectives", "real_models"
    modules = types.SimpleNamespace(**{name: importlib.import_module(name) for name in names})
    monkeypatch.setattr(modules.loops, "MOST_LOOPS", 1)
    monkeypatch.setattr(modules.loops, "FEWEST_LOOPS", 1)
    monkeypatch.setattr(modules.loops, "MOST_STEPS", 1)
    return modules


def tiny(bench, name, **changes):
    step = bench.model_steps.tiny(bench.model_steps.STEPS[name])
    return dataclasses.replace(step, model=dataclasses.replace(step.model, **changes))


def mesh_of(data, model):
    return make_mesh(data=data, model=model)


def values(tensors, seed=0):
    rng = np.random.default_rng(seed)
    return jax.tree.map(
        lambda x: np.asarray(rng.uniform(x.low, x.high, x.shape)).astype(x.dtype), tensors
    )


def drawn_on_the_host(x, mesh):
    return lambda seed: jax.device_put(values(x, seed), x.spec)


def distance(x, y):
    x, y = np.asarray(x, float), np.asarray(y, float)
    return np.linalg.norm(x - y) / np.linalg.norm(y)


def test_every_step_fits_its_mesh(bench):
    """At full size, without compiling."""
    for row in bench.real_models.DEFAULT_ROWS:
        step = bench.model_steps.STEPS[row.name]
        step = dataclasses.replace(step, model=dataclasses.replace(step.model, layers=1))
        function, tensors = step.program(row.ranks)
        with jax.set_mesh(mesh_of(*step.mesh_shape(row.ranks))):
            args = jax.tree.map(
                lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.spec), tensors
            )
            state, _ = jax.eval_shape(function, *args)
        assert jax.tree.map(np.shape, state) == jax.tree.map(np.shape, args[0])


@pytest.mark.parametrize("name", ["decode-8", "moe-prefill", "fsdp-tp", "moe-train"])
def test_a_step_runs_on_our_kernels_and_a_wrong_result_is_caught(bench, name, monkeypatch):
    if name != "decode-8":  # one step is enough for the programs that draw the values
        monkeypatch.setattr(bench.model_trial, "_compile_draw", drawn_on_the_host)
    step = tiny(bench, name, layers=1)
    with jax.set_mesh(mesh := mesh_of(*step.mesh_shape(4))):
        trial = bench.model_trial.Trial(step, mesh)
        result = trial.run()
        assert result.agrees and result.share > 0.99, result
        ours = trial.versions[bench.model_trial.OURS]

        def with_a_short_move(state, *args):
            """One array ends halfway between its old value and its new one."""
            before = np.asarray(jax.tree.leaves(state)[-1], float)
            state, output = ours(state, *args)
            (*others, x), structure = jax.tree.flatten(state)
            halfway = ((np.asarray(x, float) + before) / 2).astype(x.dtype)
            return structure.unflatten([*others, jax.device_put(halfway, x.sharding)]), output

        trial.versions[bench.model_trial.OURS] = with_a_short_move
        verdict = trial.check()
        assert not verdict.agrees and verdict.error > 0.4


@pytest.mark.parametrize("name", ["prefill", "moe-prefill"])
def test_decoding_with_the_cache_equals_the_prefill(bench, name):
    step = tiny(bench, name, width=256)
    extend, tensors = step.program(2)
    cache, weights, tokens, _ = values(tensors)
    weights["embedding"] *= weights["embedding"].dtype.type(0.01)  # so that the layers decide
    with jax.set_mesh(mesh_of(1, 2)):
        extend = jax.jit(extend)
        _, expected = extend(cache, weights, tokens, 0)
        for i in range(step.tokens):
            cache, logits = jax.device_get(extend(cache, weights, tokens[:, i : i + 1], i))
            assert distance(logits[:, 0], np.asarray(expected)[:, i]) < 0.05


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)], ids=["tensor", "experts"])
def test_the_experts_equal_a_dense_sum(bench, shape):
    model = tiny(bench, "moe-train", capacity_factor=2).model
    weights = jax.tree.map(lambda w: 8 * w.astype(np.float32), values(model.mlp_weights()))
    x = normal((2, 8, model.width))
    scores = np.exp(x @ weights["router"])
    scores *= scores >= np.sort(scores)[..., -model.experts_per_token, None]
    gate, up = (np.einsum("btd,edh->bteh", x, weights[name]) for name in ("gate", "up"))
    outputs = np.einsum("bteh,ehd->bted", gate / (1 + np.exp(-gate)) * up, weights["down"])
    expected = np.einsum("bte,bted->btd", scores / scores.sum(-1, keepdims=True), outputs)
    with jax.set_mesh(mesh_of(*shape)), jax.default_matmul_precision("highest"):
        assert distance(jax.jit(model.mlp)(weights, x), expected) < 1e-4


def test_without_collectives_each_rank_goes_on_with_its_own_values(bench):
    def collectives(x):
        return (
            lax.psum(x, "data"),
            lax.all_gather(x, "data", tiled=True),
            lax.psum_scatter(x, "data", tiled=True),
            lax.all_to_all(x, "data", 0, 0, tiled=True),
        )

    x = normal((2, 300))
    with jax.set_mesh(mesh_of(2, 1)):
        sharded = jax.shard_map(collectives, in_specs=P("data"), out_specs=P("data"))
        alone = bench.no_collectives.marked(sharded, jax.default_backend())
        results = jax.jit(alone)(jax.device_put(jnp.ravel(x), P("data")))
    for result, expected in zip(results, [x, np.tile(x, 2), x[:, :150], x], strict=True):
        np.testing.assert_array_equal(result, expected.ravel())


# It follows `work`'s side of the conversation, without importing JAX.
WORKER = """#!/bin/bash
tell() { echo "{\\"message\\": $1}"; }
[[ $* == *work=prefill* ]] && exit 3
tell '"compiled"'
read
tell '"the peer"'
[[ $* == *work=decode-1:* ]] && kill -ALRM $$
tell '{"xla_uses": "NCCL", "share": 1, "fused_share": 0.5, "memory": 1, "seconds": [6e-3, 4e-3, 5e-3, 3e-3], "seconds_measuring": 1.5, "error": 0, "worst": null, "agrees": true}'
"""  # noqa: E501


def test_a_hang_or_a_crash_costs_one_row(bench, monkeypatch, tmp_path, capsys):
    (worker := tmp_path / "worker").write_text(WORKER)
    os.chmod(worker, 0o755)
    monkeypatch.setattr(sys, "executable", str(worker))
    assert not bench.real_models.main(["decode-1:2", "prefill", "decode-8", "--jobs", "2"])
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]] == [
        "decode-1 2 hung in the peer",
        "prefill 4 failed in compiling, with status 3",
        "decode-8 4 NCCL 6,000 4,000 1.50x 100% 3,000 2.00x 5,000 1.25x 50% 50% 1.00x 1.5 0.0e+00",
    ]


@pytest.mark.parametrize("argv", [["decode"], ["fsdp:3"], ["--shard", "4"], ["--jobs", "0"]])
def test_bad_arguments_are_refused_before_any_row(bench, argv, capsys):
    with pytest.raises(SystemExit):
        bench.real_models.main(argv)
    assert not capsys.readouterr().out
