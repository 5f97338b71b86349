"""`enable` checks and times the contenders for each kind of call, and takes the fastest."""

import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cluster import run_processes
from enabling import compile_enabled
from harness import (
    assert_same_bits,
    integers,
    make_mesh,
    native_calls,
    needs_cuda,
    needs_xla_collectives,
    on_ranks,
    run,
    run_python,
    shard_rows,
    xla_collectives,
)
from jax import lax
from measuring import SMALL, TWO_TRIPS, Stopwatch, sabotage

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.passes.hlo.late import deciding
from jaxreduce._src.passes.hlo.measuring import contest, session
from jaxreduce._src.runtime import backends, loading
from jaxreduce._src.runtime.tuning import Entry, Tuning
from jaxreduce._src.tools.cli import bug_report, doctor

pytestmark = [needs_cuda, needs_xla_collectives]

XS = integers((2, 1024), np.float32)


@pytest.fixture
def watch(monkeypatch, tmp_path):
    yield (watch := Stopwatch(monkeypatch, tmp_path))
    watch.restart()


def summed(xs=XS, **options):
    """The row of a new program, whose result has been checked."""
    mesh = make_mesh(i=2)
    args = shard_rows(xs, mesh)
    compiled = compile_enabled(on_ranks(lambda x: lax.psum(x, "i"), mesh), args, **options)
    assert_same_bits(np.asarray(compiled(args)), oracle.psum(xs))
    (row,) = jr.explain(compiled)
    assert bool(native_calls(compiled)) == (row.implementation == "native")
    assert bool(xla_collectives(compiled)) == (row.implementation == "xla")
    return row


def test_the_fastest_is_taken_and_a_later_run_measures_nothing(watch):
    watch.seconds[TWO_TRIPS] = 0.5
    first = summed()
    assert (first.algorithm, first.xla_microseconds) == ("two_shot", 4 * first.microseconds)
    assert watch.contests == [[SMALL, TWO_TRIPS, "xla"]]
    assert not any(" " in name for (name, _), *_ in backends.load("cuda").communicators())

    watch.restart()
    assert summed() == first
    assert summed(XS[:, :900]).algorithm == "two_shot"
    assert not watch.contests


def test_slow_kernels_leave_the_call_to_xla_unless_an_option_needs_them(watch):
    watch.seconds |= {SMALL: 5, TWO_TRIPS: 4}
    assert summed().reason == "XLA was measured to be as fast or faster"
    assert summed(deterministic=True).algorithm == "two_shot"
    assert len(watch.contests) == 1


def test_an_api_call_takes_the_fastest_kernel_and_keeps_its_bits(watch):
    def algorithm():
        return jr.explain(on_ranks(lambda x: jr.psum(x, "i"), make_mesh(i=2)), XS)[0].algorithm

    watch.seconds |= {SMALL: 5, TWO_TRIPS: 4}
    assert (algorithm(), watch.contests) == ("one_shot", [])
    summed()
    assert algorithm() == "two_shot"
    assert_same_bits(run(lambda x: jr.psum(x, "i"), XS), oracle.psum(XS))


def test_what_turns_it_off(watch, tmp_path, monkeypatch):
    assert summed(tune=False).microseconds is None
    assert summed(algorithm="two_shot").algorithm == "two_shot"
    entries = [Entry("psum", 2, 1, 4096, ["direct"])]
    (tmp_path / "file").write_text(Tuning(jax.devices()[0].device_kind, entries).to_json())
    monkeypatch.setenv("JAXREDUCE_TUNING", str(tmp_path / "file"))
    assert summed().algorithm == "direct"
    assert not watch.contests


def test_every_collective_passes_its_test_in_interleaved_groups(watch, capfd):
    def program(x):
        tiled = {"axis_name": "i", "tiled": True}
        moved = lax.ppermute(lax.all_to_all(x, "i", 0, 0, tiled=True), "i", [(0, 1), (1, 0)])
        gathered = lax.all_gather(lax.psum_scatter(moved, **tiled), **tiled)
        return lax.pmax(gathered.astype(np.int32), "i")

    mesh = make_mesh(i=2, data=2)
    args = shard_rows(integers((4, 64), jnp.bfloat16), mesh)
    mapped = on_ranks(program, mesh, check_vma=False)
    compiled = compile_enabled(mapped, args)
    assert [bool(row.microseconds) for row in jr.explain(compiled)] == [True] * 5
    assert_same_bits(np.asarray(compiled(args)), np.asarray(jax.jit(mapped)(args)))
    assert all("xla" in names for names in watch.contests)
    assert "device assignment" not in capfd.readouterr().err


@pytest.mark.parametrize("dtype", [np.float64, np.complex128, np.int64])
def test_a_wide_dtype_is_measured_although_only_this_thread_has_x64(watch, dtype):
    with jax.enable_x64():
        assert summed(XS[:, :1].astype(dtype)).microseconds
    assert watch.contests == [[SMALL, "xla"]]


def test_a_scatter_of_integers_is_measured_on_the_same_kernel_without_x64(watch):
    mesh = make_mesh(i=2)
    program = on_ranks(lambda x: lax.psum_scatter(x, "i"), mesh)
    (row,) = jr.explain(compile_enabled(program, shard_rows(np.ones((2, 2, 3), np.int8), mesh)))
    assert row.microseconds and watch.contests == [[TWO_TRIPS, "xla"]]


@pytest.mark.parametrize(("fault", "deed"), [("wrong", "gave a wrong result"), ("stuck", "failed")])
def test_a_broken_kernel_is_never_used_again(watch, monkeypatch, fault, deed):
    make_mesh(i=3)
    monkeypatch.setattr(session, "_SECONDS_FOR_A_PEER", 0.5 if fault == "stuck" else 30)
    with monkeypatch.context() as broken:
        sabotage(broken, fault, SMALL)
        with pytest.warns(RuntimeWarning, match=f"not use its kernel '{SMALL}'.*test it {deed}"):
            assert summed().algorithm == "two_shot"
        watch.restart()
        assert summed(tune=False).algorithm == "two_shot"
        assert_same_bits(run(lambda x: jr.psum(x, "i"), XS), oracle.psum(XS))
    jr.check()


def test_if_all_are_wrong_xla_runs_the_call_and_doctor_says_so(watch, monkeypatch):
    methods = ["one_shot", "two_shot"], ["low_latency", "simple", "direct"]
    every = [f"peer {a} {p}" for a in methods[0] for p in methods[1]] + ["peer pairwise simple"]
    monkeypatch.setenv("JAXREDUCE_TRANSPORT", "peer")
    sabotage(monkeypatch, "wrong", *every)
    with pytest.warns(RuntimeWarning, match="falls back to XLA|will not use its kernel"):
        assert "failed its test" in summed().reason
    with pytest.raises(RuntimeError, match=f"{SMALL}.*To try again, delete"):
        doctor._measurements()
    assert "gave a wrong result" in bug_report.facts()["measurements"].values()


@pytest.mark.parametrize(
    ("seconds", "options", "expected"),
    [(5, {}, "xla"), (5, {"deterministic": True}, "native"), (0.5, {}, "native")],
)
def test_a_call_without_time_follows_the_measured_ones(
    watch, monkeypatch, seconds, options, expected
):
    watch.seconds |= {SMALL: seconds, TWO_TRIPS: seconds}
    summed()
    monkeypatch.setattr(session, "SECONDS", -1)
    mesh = make_mesh(i=2)
    both = on_ranks(lambda x: lax.psum_scatter(lax.psum(x, "i") * x, "i", tiled=True), mesh)
    _, unmeasured = jr.explain(compile_enabled(both, shard_rows(XS, mesh), **options))
    assert (unmeasured.microseconds, unmeasured.implementation) == (None, expected)


def test_a_program_that_has_no_time_left_keeps_its_choice(watch, monkeypatch):
    monkeypatch.setattr(session, "SECONDS", -1)
    assert "not measured: the program's other calls took all the time" in summed().reason
    watch.restart()
    monkeypatch.setattr(session, "SECONDS", 1000)
    mesh = make_mesh(i=2)
    other = on_ranks(lambda x: lax.all_gather(lax.psum(x, "i"), "i"), mesh)
    assert all(row.microseconds for row in jr.explain(compile_enabled(other, shard_rows(XS, mesh))))
    watch.restart()
    assert summed().microseconds is None and not watch.contests


def test_nothing_is_timed_while_another_thread_compiles(watch, monkeypatch):
    monkeypatch.setattr(session, "_SECONDS_FOR_OTHERS", 0.2)
    mesh = make_mesh(i=2)
    program, args = on_ranks(lambda x: lax.psum(x, "i"), mesh), shard_rows(XS, mesh)
    with ThreadPoolExecutor() as pool:
        pool.submit(int).result()  # so that there is a second thread
        with loading.compiling(jax.devices()):  # a run would wait for its end
            compiled = pool.submit(compile_enabled, program, args).result()
    assert_same_bits(np.asarray(compiled(args)), oracle.psum(XS))
    (row,) = jr.explain(compiled)
    assert "another thread was compiling" in row.reason and native_calls(compiled)


def test_a_new_compilation_waits_until_the_timing_has_ended(watch):
    x = shard_rows(XS, make_mesh(i=2))
    summed(tune=False)
    with ThreadPoolExecutor() as pool:
        with loading.alone(1):
            pending = pool.submit(jax.jit(lambda x: x + 1).lower(x).compile)
            with pytest.raises(TimeoutError):
                pending.result(0.5)
        pending.result()


def test_a_stall_during_the_timing_counts_too(watch, monkeypatch):
    sightings = iter([True, True])
    monkeypatch.setattr(contest, "_has_nan", lambda _: next(sightings, False))
    with pytest.warns(RuntimeWarning, match=f"'{SMALL}'.*stalled while it was timed"):
        assert summed().algorithm == "two_shot"


def test_any_other_error_gives_the_default(watch, monkeypatch):
    def fail(*_):
        raise MemoryError

    monkeypatch.setattr(contest.Contest, "run", fail)
    assert summed().reason == "not measured: MemoryError()"


def test_ctrl_c_reaches_the_program(watch, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(session.Session, "_meet_and_measure", interrupted)
    with pytest.raises(KeyboardInterrupt):
        summed()


def test_a_thread_can_compile_after_the_main_one_has_ended(tmp_path):
    code = """
        import threading
        from passes.hlo.test_measuring import summed

        summed(tune=False)
        threading.Thread(target=lambda: print(threading.main_thread().join(), summed())).start()
    """
    result = run_python(code, JAXREDUCE_MEASURE="1", XDG_CACHE_HOME=str(tmp_path))
    assert "not measured" in result.stdout, result.stderr


def test_full_devices_take_the_default_for_now(watch, monkeypatch):
    with monkeypatch.context() as full:
        full.setattr(session, "_free_bytes", lambda _: 1000)
        row = summed()
    assert row.algorithm == "one_shot" and "too little free memory" in row.reason
    watch.restart()
    assert summed().microseconds


def test_a_running_program_is_not_waited_for(watch, monkeypatch):
    """It may itself wait for what the host does next."""
    monkeypatch.setattr(session, "_SECONDS_FOR_OTHERS", 0.2)
    mesh = make_mesh(i=2)
    lowered = jax.jit(on_ranks(lambda x: lax.psum(x, "i"), mesh)).lower(shard_rows(XS, mesh))
    pending = type("Pending", (), {"is_deleted": lambda _: False, "is_ready": lambda _: False})
    monkeypatch.setattr(jax, "live_arrays", lambda: [pending()])
    with jr.enable():
        (row,) = jr.explain(lowered.compile())
    assert "other programs were still running" in row.reason


def links_of_attempts(watch, monkeypatch):
    """The list that gets the link for which each compilation sets its flags.

    XLA wins, against the default, and a sum of XS counts as large.
    """
    links, attempt = [], compiling._attempt

    def note(*arguments):
        if not arguments[-1].settings.trial:
            links.append(arguments[-1].link_for_large_sums())
        return attempt(*arguments)

    monkeypatch.setattr(compiling, "_attempt", note)
    monkeypatch.setattr(deciding, "_COMBINED_BYTES", 8192)
    monkeypatch.setattr(deciding, "_LARGE_BYTES", XS[0].nbytes)
    watch.seconds["xla"] = 0.5
    return links


def test_xla_gets_its_own_flags_back_if_it_keeps_the_large_sums(watch, monkeypatch):
    links = links_of_attempts(watch, monkeypatch)
    assert summed().implementation == "xla"
    watch.restart()
    assert summed().implementation == "xla"
    assert links == ["nvlink", None, None]


def test_a_program_keeps_its_flags_when_another_measures_the_large_sums(watch, monkeypatch):
    links = links_of_attempts(watch, monkeypatch)
    summed(XS[:, :64]), summed()
    assert links == ["nvlink", "nvlink", None]
    watch.restart()
    summed(XS[:, :64]), summed(), summed(XS[:, :32])
    assert links[3:] == ["nvlink", None, None] and not watch.contests


def test_debug_shows_the_times_and_the_choice(watch, caplog):
    with caplog.at_level(logging.DEBUG, "jaxreduce"):
        summed()
    assert f"'{SMALL}': " in caplog.text
    assert "under enable: native algorithm='one_shot' protocol='low_latency'" in caplog.text


def in_two_processes(folder, code, **environment):
    """Each has a cache of its own, as on two hosts."""
    start = f"""
    from measuring import SMALL, TWO_TRIPS, Stopwatch
    from passes.hlo.test_measuring import XS, compile_enabled, lax

    watch = Stopwatch(pytest.MonkeyPatch(), f"{folder}/{{jax.process_index()}}")
    mesh = make_mesh(i=2)
    args = shard_rows(XS, mesh)

    def summed():
        compiled = compile_enabled(on_ranks(lambda x: lax.psum(x, "i"), mesh), args)
        assert_own_shards(compiled(args), oracle.psum(XS))
        return jr.explain(compiled)[0]
    """
    return run_processes(start + code, [1, 1], JAXREDUCE_MEASURE="1", **environment)


def test_processes_choose_alike_whatever_each_has_timed_or_stored(tmp_path):
    code = """
    watch.seconds[SMALL] = 0.1 if jax.process_index() == 0 else 1.5
    assert summed().algorithm == "two_shot" and len(watch.contests) == 1
    """
    in_two_processes(tmp_path, code)
    (stored,) = (path for path in tmp_path.glob("1/**/*.json") if TWO_TRIPS in path.read_text())
    stored.write_text(stored.read_text().replace(TWO_TRIPS, "another"))
    first, second = in_two_processes(tmp_path, "print(summed(), watch.contests)")
    assert first.stdout.splitlines()[-1] == second.stdout.splitlines()[-1]
    assert first.stdout.endswith("[]\n")


def test_a_process_that_compiles_late_makes_all_take_the_default(tmp_path):
    code = """
    import time
    from jaxreduce._src.passes.hlo.measuring import session

    session._SECONDS_FOR_OTHERS = 0.5
    time.sleep(3 * jax.process_index())
    row = summed()
    assert row.algorithm == "one_shot" and "not all processes" in row.reason, row
    """
    in_two_processes(tmp_path, code)


def test_a_process_that_compiles_a_program_later_gives_it_the_same_flags(tmp_path):
    code = """
    from passes.hlo.test_measuring import links_of_attempts

    links = links_of_attempts(watch, pytest.MonkeyPatch())

    def compile_without_sums():
        compile_enabled(lambda x: x + 1, args)
        print("flags for", links[-1])

    if jax.process_index() == 0:
        compile_without_sums()
    assert summed().implementation == "xla" and links[-1] is None
    if jax.process_index() == 1:
        compile_without_sums()
    """
    # On GPUs, XLA's own autotuner would wait for the other process to compile the program too.
    first, second = in_two_processes(tmp_path, code, XLA_FLAGS="--xla_gpu_shard_autotuning=false")
    assert "flags for nvlink" in first.stdout and "flags for nvlink" in second.stdout
