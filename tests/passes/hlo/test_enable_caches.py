"""No cache serves a program that was compiled under other settings, and each still hits."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import oracle
import pytest
from harness import (
    assert_same_bits,
    make_mesh,
    native_calls,
    needs_cuda,
    normal,
    on_ranks,
    shard_rows,
)
from jax import lax
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.runtime import loading
from jaxreduce._src.runtime.tuning import Entry, Tuning

XS = normal((2, 1 << 18))


def total(mesh):
    return jax.jit(on_ranks(lambda x: lax.psum(x, "i"), mesh)), shard_rows(XS, mesh)


@pytest.fixture
def events():
    seen = []

    def note(event, *_, **__):
        seen.append(event.rpartition("/")[2])

    jax.monitoring.register_event_listener(note)
    jax.monitoring.register_event_duration_secs_listener(note)
    yield seen
    jax.monitoring.unregister_event_listener(note)
    jax.monitoring.unregister_event_duration_listener(note)


def test_jit_compiles_once_for_each_setting(events):
    program, xs = total(make_mesh(i=2))
    for _ in range(2):
        for codec in ("q8", "q4"):
            with jr.enable(compression=codec):
                assert_same_bits(np.asarray(program(xs)), oracle.compressed_psum(XS, codec))
        with jr.enable():
            assert_same_bits(np.asarray(program(xs)), oracle.psum(XS))
    assert events.count("backend_compile_duration") == 3


def test_the_settings_at_compilation_count_and_not_those_at_lowering():
    program, xs = total(make_mesh(i=2))
    lowered = program.lower(xs)
    assert not native_calls(lowered.compile())
    with jr.enable():
        assert native_calls(lowered.compile())
    assert not native_calls(lowered.compile())


@pytest.fixture
def from_disk(tmp_path, events):
    """Compiles as a new process would. Returns whether the cache had it, and its one row."""
    settings = {"jax_compilation_cache_dir": str(tmp_path / "cache")}
    settings["jax_persistent_cache_min_compile_time_secs"] = 0
    before = {name: jax.config.values[name] for name in settings}

    def configure(values):
        for name, value in values.items():
            jax.config.update(name, value)
        compilation_cache.reset_cache()

    def compile(mesh, switch):
        program, xs = total(mesh)  # a new function, which no cache in memory knows
        events.clear()
        with switch:
            compiled = program.lower(xs).compile()
        (row,) = jr.explain(compiled)
        if row.implementation == "native":
            expected = oracle.compressed_psum(XS, "q8") if row.codec else oracle.psum(XS)
            assert_same_bits(np.asarray(compiled(xs)), expected)
        return "cache_hits" in events, row.implementation, row.codec

    configure(settings)
    yield compile
    configure(before)


def test_the_persistent_cache_has_an_entry_for_each_setting_and_mesh(from_disk):
    mesh, other = make_mesh(i=2), Mesh(make_mesh(i=3).devices[1:], ("i",))
    for hit in (False, True):
        assert from_disk(mesh, jr.enable()) == (hit, "native", None)
        assert from_disk(other, jr.enable()) == (hit, "native", None)
        assert from_disk(mesh, jr.disable()) == (hit, "xla", None)
        assert from_disk(mesh, jr.enable(compression="q8")) == (hit, "native", "q8")


def test_a_gpu_program_with_only_api_calls_is_stored_too(from_disk, events, monkeypatch):
    monkeypatch.setattr(compiling, "_is_cuda", lambda _: True)  # so that it gets the pass
    mesh = make_mesh(i=2)
    for hit in (False, True):
        events.clear()
        jax.jit(on_ranks(lambda x: jr.psum(x, "i"), mesh)).lower(XS).compile()
        assert ("cache_hits" in events) == hit


def test_a_function_is_asked_again_for_a_stored_program(from_disk):
    for hit, wanted in [(False, True), (False, False), (True, True), (True, False)]:
        switch = jr.enable(compression="q8", where=lambda _, wanted=wanted: wanted)
        assert from_disk(make_mesh(i=2), switch) == (hit, "native", "q8" if wanted else None)


def test_a_new_tuning_file_takes_effect(from_disk, tmp_path, monkeypatch):
    mesh, path = make_mesh(i=2), tmp_path / "tuning.json"
    assert from_disk(mesh, jr.enable()) == (False, "native", None)
    path.write_text(
        Tuning(mesh.devices[0].device_kind, [Entry("psum", 2, 1, 1 << 20, ["xla"])]).to_json()
    )
    monkeypatch.setenv("JAXREDUCE_TUNING", str(path))
    assert from_disk(mesh, jr.enable()) == (False, "xla", None)
    monkeypatch.delenv("JAXREDUCE_TUNING")
    assert from_disk(mesh, jr.enable()) == (True, "native", None)


@pytest.mark.parametrize("begins_inside", [False, True])
def test_another_threads_block_leaves_nothing_behind(begins_inside):
    """The settings change between a call of a function and its compilation."""
    mesh, is_tracing, has_changed = make_mesh(i=2), threading.Event(), threading.Event()

    def slow_to_trace(x):
        is_tracing.set()
        has_changed.wait()
        return lax.psum(x, "i")

    program, xs = jax.jit(on_ranks(slow_to_trace, mesh)), shard_rows(XS, mesh)
    outside, inside = {}, {"compression": "q4"}
    first, second = (inside, outside) if begins_inside else (outside, inside)
    with jr.enable(**first), ThreadPoolExecutor() as pool:
        call = pool.submit(program, xs)
        is_tracing.wait()
        with jr.enable(**second):
            has_changed.set()
            during = call.result()
        expected = oracle.compressed_psum(XS, "q4") if begins_inside else oracle.psum(XS)
        for result in (during, program(xs)):
            assert_same_bits(np.asarray(result), expected)


def test_neither_do_blocks_that_overlap():
    program, xs = total(make_mesh(i=2))
    with contextlib.ExitStack() as second:
        with jr.enable(compression="q4"):
            second.enter_context(jr.enable())
        assert_same_bits(np.asarray(program(xs)), oracle.psum(XS))
        assert native_calls(program.lower(xs).compile())
    assert not native_calls(program.lower(xs).compile())


@needs_cuda
def test_a_run_waits_for_another_threads_compilation_and_is_not_compiled_again(events):
    program, xs = total(make_mesh(i=2))
    with jr.enable(), ThreadPoolExecutor() as pool:
        pool.submit(program, xs).result()
        events.clear()
        with loading.compiling(jax.devices()):
            call = pool.submit(program, xs)
            with pytest.raises(TimeoutError):
                call.result(0.3)
        assert_same_bits(np.asarray(call.result()), oracle.psum(XS))
    assert "backend_compile_duration" not in events
