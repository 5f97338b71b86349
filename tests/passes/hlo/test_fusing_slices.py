"""Under `enable`, a gather reads its slice of stacked weights, and a scatter stores into one."""

import functools

import absent_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from enabling import compile_enabled, place
from harness import (
    NATIVE,
    assert_same_bits,
    integers,
    make_mesh,
    needs_cuda,
    needs_gpu,
    normal,
    run,
)
from jax import lax
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.core.collectives import ALL_GATHER, REDUCE_SCATTER
from jaxreduce._src.core.options import Options
from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.planning.planner import Planner
from jaxreduce._src.planning.request import Request

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
LAYERS, HEIGHT, WIDTH = 3, 1536, 1024
BOTH = {("all_gather", ("slice", "cast")), ("psum_scatter", ("slice", "cast"))}


def layers(mesh, *, axis=0, half=BF16, reverse=False, change=lambda w: w, also=lambda part: 0):
    """Each turn gathers a layer, and scatters a multiple of it that differs between the ranks."""

    def turn(total, w):
        whole = lax.all_gather(change(w).astype(half), "i", axis=axis, tiled=True)
        own = (lax.axis_index("i") + 1).astype(half) * whole
        part = lax.psum_scatter(own, "i", scatter_dimension=axis, tiled=True)
        return total + also(part), part.astype(F32)

    def scanned(ws):
        return lax.scan(turn, jnp.zeros((), half), ws, reverse=reverse)[::-1]

    spec = P(*[None] * (1 + axis), "i")
    mapped = jax.shard_map(
        scanned, mesh=mesh, in_specs=spec, out_specs=(spec, P()), check_vma=False
    )
    return jax.jit(mapped), spec


def fused(compiled):
    return {(row.operation, row.fused) for row in jr.explain(compiled) if row.fused}


# The options of `layers`, the weights' dtype, and what is fused.
CASES = {
    "forward": ({}, F32, BOTH),
    "backward": ({"reverse": True}, F32, BOTH),
    "float16": ({"half": F16}, F32, BOTH),
    "without a cast": ({}, BF16, {("all_gather", ("slice",)), ("psum_scatter", ("slice", "cast"))}),
    "other arithmetic": ({"change": jnp.abs}, F32, {("psum_scatter", ("slice", "cast"))}),
    "other bits": (
        {"change": lambda w: w.astype(F16).view(BF16)},
        F32,
        {("psum_scatter", ("slice", "cast"))},
    ),
    "a second user": ({"also": jnp.max}, F32, {("all_gather", ("slice", "cast"))}),
}


@absent_gpus.needs_plugin
@pytest.mark.parametrize("name", CASES)
def test_what_is_fused(name, monkeypatch):
    options, dtype, expected = CASES[name]
    mesh = absent_gpus.pretend(monkeypatch)
    program, spec = layers(mesh, **options)
    ws = jax.ShapeDtypeStruct((LAYERS, HEIGHT, WIDTH), dtype, sharding=NamedSharding(mesh, spec))
    compiled = compile_enabled(program, ws)
    assert fused(compiled) == expected
    if name == "forward":
        plain = compile_enabled(program, ws, fuse=False)
        coded = jr.explain(compile_enabled(program, ws, compression="q8", where="all"))
        assert not fused(plain) and {row.fused for row in coded if row.codec} == {()}
        assert jr.explain(compiled).total_bytes == jr.explain(plain).total_bytes
        assert compiled.as_text().count(" fusion(") <= plain.as_text().count(" fusion(") - 2


@needs_gpu
@pytest.mark.parametrize(
    ("name", "ranks", "axis", "algorithm"),
    [
        *((name, 4, 0, "direct") for name in CASES),
        *(("backward", ranks, 1, "two_shot") for ranks in (2, 8)),
        ("forward", 3, 0, "two_shot"),
    ],
)
def test_the_bits_are_those_without_fusing(name, ranks, axis, algorithm):
    options, dtype, expected = CASES[name]
    program, spec = layers(mesh := make_mesh(i=ranks), axis=axis, **options)
    ws = place(normal((LAYERS, HEIGHT, WIDTH), dtype), mesh, *spec)
    ours, plain = (compile_enabled(program, ws, algorithm=algorithm, fuse=x) for x in (True, False))
    assert fused(ours) == expected or axis  # XLA may transpose along with the cast
    for _ in range(3):
        jax.tree.map(assert_same_bits, *jax.device_get([ours(ws), plain(ws)]))


@absent_gpus.needs_plugin
def test_weights_that_a_turn_overwrites_are_read_first(monkeypatch):
    mesh = absent_gpus.pretend(monkeypatch)

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.shard_map(mesh=mesh, in_specs=P("i"), out_specs=P("i"), check_vma=False)
    def step(w):
        return w * 2, lax.all_gather(w.astype(BF16), "i", tiled=True)

    w = jax.ShapeDtypeStruct((HEIGHT, WIDTH), F32, sharding=NamedSharding(mesh, P("i")))
    compiled = compile_enabled(step, w)
    entry = compiled.as_text().split("\nENTRY ")[1]
    ends = entry.rfind("-done(" if "-done(" in entry else '"jaxreduce_all_gather"')
    assert not fused(compiled) or ends < entry.index("multiply")


@needs_cuda
@pytest.mark.parametrize(
    ("ranks", "algorithm", "dtypes", "index"),
    [
        (2, "direct", (F32, BF16), 1),
        (3, "two_shot", (F32, F16), -5),
        (4, "direct", (BF16, BF16), 9),
        (8, "two_shot", (F32, BF16), 2),
    ],
)
def test_the_kernels(ranks, algorithm, dtypes, index):
    """The slice is `[:, 2 - index]`, clamped."""
    mesh, (stored, half) = make_mesh(i=ranks), dtypes
    stacks, chosen = normal((ranks, 37, 3, 1000), stored), np.clip(2 - index, 0, 2)
    wholes = integers((ranks, ranks * 37, 1000), half)

    def call(spec, sent, result, *operands, **ffi_options):
        request = Request(spec, (tuple(range(ranks)),), [sent], "bulk")
        launch = Planner([*mesh.devices.flat]).plan(request, Options(algorithm=algorithm, **NATIVE))
        place = {
            "slices": np.int32(3),
            "run": np.int64(1000),
            "first": np.int64(2),
            "step": np.int64(-1),
        }
        described = custom_calls.describe_collective(spec, launch, [sent], [result], **place)
        return described.emit(*operands, **ffi_options)[0]

    def both(stack, whole):
        sent = jax.ShapeDtypeStruct((37, 1000), half)
        gathered = call(ALL_GATHER, sent, whole, stack, jnp.int32(index))
        if stored == half:
            return gathered, stack
        operands = lax.optimization_barrier((whole, gathered))[0], jnp.int32(index), stack
        return gathered, call(REDUCE_SCATTER, whole, stack, *operands, input_output_aliases={2: 0})

    gathered, updated = run(both, stacks, wholes, mesh=mesh, check_vma=False)
    assert_same_bits(gathered, stacks[:, :, chosen].astype(half).reshape(-1, 1000))
    if stored != half:
        stacks[:, :, chosen] = wholes.astype(F32).sum(0).reshape(ranks, 37, 1000)
    assert_same_bits(updated, stacks)
