"""The transport through host memory, and the pairwise algorithm: both are for GPUs on PCIe."""

import functools
import os
import re
import signal
from pathlib import Path
from typing import get_args

import jax
import jax.numpy as jnp
import numpy as np
import oracle
import pytest
from cluster import run_processes
from exchanging import every_exchange
from harness import (
    NATIVE,
    ON_GPU,
    assert_same_bits,
    compile_checked,
    finish,
    integers,
    make_mesh,
    needs_cuda,
    normal,
    on_ranks,
    product,
    run,
    run_python,
    shard_rows,
    start_python,
)
from jax import lax

import jaxreduce as jr
from jaxreduce._src.core.options import Compression
from jaxreduce._src.tools.cli import cases
from jaxreduce._src.tools.cli.runner import Runner

pytestmark = needs_cuda
emulated = pytest.mark.skipif(ON_GPU, reason="needs a machine that the test can change")


def transports(compiled):
    return set(re.findall(r'communicator = \\?"(\w+)', compiled.as_text()))


def run_on(transport, function, *stacked):
    mesh = make_mesh(i=len(stacked[0]))
    args = shard_rows(stacked, mesh)
    compiled = compile_checked(on_ranks(function, mesh), *args)
    assert transports(compiled) == {transport}
    return jax.device_get(compiled(*args))


def all_three(x, module=jr, **options):
    return [f(x, "i", **options) for f in (module.psum, module.psum_scatter, module.all_gather)]


def check_all_three(transport, ranks, length, **options):
    xs = normal((ranks, ranks, length), jnp.bfloat16)
    total, part, gathered = run_on(transport, functools.partial(all_three, **options), xs)
    assert_same_bits(total, oracle.psum(xs))
    assert_same_bits(part, oracle.psum(xs))
    assert_same_bits(gathered, xs)


@pytest.mark.parametrize(("ranks", "length"), [(2, 5), (2, 70_001), (3, 9000), (8, 5000)])
def test_the_bits_are_those_of_the_contract(on_host, ranks, length):
    check_all_three("host", ranks, length)


@pytest.mark.parametrize(("ranks", "length"), [(2, 5), (5, 30_001)])
def test_so_are_those_of_the_pairwise_algorithm(ranks, length):
    check_all_three("peer", ranks, length, algorithm="pairwise")


@pytest.mark.parametrize(("ranks", "width"), [(2, 4), (3, 9000)])
def test_exchanges_and_extrema(on_host, ranks, width):
    xs = normal((ranks, 4 * ranks, width))
    *ys, largest = run_on("host", lambda x: (*every_exchange(x), jr.pmax(x, "i")), xs)
    assert_same_bits(np.stack(ys), xs)
    assert_same_bits(largest, xs.max(0))


def test_a_large_call_on_bfloat16_is_lossless_by_default(on_host, roomy):
    def program(x):
        return jr.psum(x, "i"), jr.psum(x[:9], "i"), jr.psum(x, "i", algorithm="two_shot")

    xs = normal((4, 1 << 21), jnp.bfloat16)
    rows = jr.explain(on_ranks(program, make_mesh(i=4)), xs)
    assert [row.codec for row in rows] == ["lossless", None, None]
    assert_same_bits(run_on("host", program, xs)[0], oracle.psum(xs))


def test_codecs_and_fusions_give_the_bits_of_peer_access(monkeypatch, roomy):
    def everything(x, w):
        sums = [jr.psum(x, "i", compression=codec) for codec in get_args(Compression)]
        sums += [jr.all_gather(x, "i", forward_compression=codec) for codec in ("fp8", "lossless")]
        norms = [jr.psum_rms_norm(y, y, y[0], "i", **NATIVE) for y in (x[:1], x)]
        products = jr.all_gather_matmul(x, w, "i"), jr.matmul_psum_scatter(x, w, "i")
        return sums, norms, products, jr.barrier(x, "i"), every_exchange(x[:8], compression="q4")

    xs, ws = integers((4, 512, 128)), integers((4, 128, 128))
    expected = run_on("peer", everything, xs, ws)
    monkeypatch.setenv("JAXREDUCE_TRANSPORT", "host")
    found = run_on("host", everything, xs, ws)
    jax.tree.map(assert_same_bits, found, expected)
    assert_same_bits(found[2][0][1], product(xs.reshape(-1, 128), ws[1]))


@pytest.mark.parametrize("algorithm", [None, "pairwise"])
def test_enable_takes_combined_collectives_and_says_why(on_host, algorithm):
    mesh, xs = make_mesh(i=3), [normal((3, length), seed=length) for length in (7, 40_003)]
    args = shard_rows(xs, mesh)
    with jr.enable(algorithm=algorithm):
        compiled = compile_checked(on_ranks(lambda xs: lax.psum(xs, "i"), mesh), args)
    for total, x in zip(compiled(args), xs, strict=True):
        assert_same_bits(np.asarray(total), oracle.psum(x))
    row, *_ = jr.explain(compiled)
    assert row.reason == "through host memory, because JAXREDUCE_TRANSPORT is host"
    assert row.algorithm == (algorithm or "two_shot")


def test_a_request_for_direct_warns_under_enable_too(on_host):
    with jr.enable(algorithm="direct"), pytest.warns(RuntimeWarning, match="runs as 'two_shot'"):
        run(lambda x: lax.psum(x, "i"), normal((2, 8)))


def test_an_unknown_transport_is_an_error(monkeypatch):
    monkeypatch.setenv("JAXREDUCE_TRANSPORT", "shm")
    with pytest.raises(ValueError, match=r"is 'shm'\. Use auto, peer or host"):
        run(lambda x: jr.psum(x, "i"), normal((2, 8)))


@emulated
def test_gpus_without_peer_access_get_it_unasked():
    code = """
        import warnings
        from runtime.test_host_memory import check_all_three
        from jaxreduce._src.tools.cli import doctor

        warnings.simplefilter("error")
        check_all_three("host", 3, 100)
        doctor._describe_interconnects(doctor._Report(True), "cuda")
    """
    output = run_python(code, EMULATOR_PEER_ACCESS="0").stdout
    assert re.search("transport +host, because device 0 has no peer access to device 1", output)


def test_doctor_names_no_setting_that_the_user_did_not_make():
    make_mesh(i=2)
    _, row = Runner(cases.PSUM, 2, 4096).ours(cases.PSUM.variants["host"])
    assert row.reason == "through host memory"


@emulated
def test_a_refusal_to_pin_gives_the_fallback():
    code = """
        xs = normal((2, 8))
        with pytest.warns(RuntimeWarning, match="XLA: can't pin .* JAXREDUCE_WORKSPACE_BYTES"):
            total = run(lambda x: jr.psum(x, "i"), xs, native=False)
        assert_same_bits(total, oracle.psum(xs))
        (row,) = jr.explain(on_ranks(lambda x: jr.psum(x, "i"), make_mesh(i=2)), xs)
        assert row.implementation == "xla" and "can't pin" in row.reason
        assert "SYSV" not in Path("/proc/self/maps").read_text()
    """
    sizes = {"JAXREDUCE_WORKSPACE_BYTES": "1000000", "EMULATOR_PINNABLE_BYTES": "1500000"}
    run_python(code, JAXREDUCE_TRANSPORT="host", **sizes)


@emulated
def test_bench_ranks_both_transports_and_a_program_can_mix_them(tmp_path):
    code = f"""
        import dataclasses, os
        from runtime.test_host_memory import transports
        from jaxreduce._src.runtime import tuning
        from jaxreduce._src.tools.cli.main import main

        path = {str(tmp_path / "tuning.json")!r}
        flags = "bench --quick --ranks 3 --sizes 4K --operations all_gather --save"
        assert main([*flags.split(), path]) == 0
        saved = tuning.read(path)
        assert set(saved.entries[0].ranking) == {{"xla", "two_shot", "direct", "pairwise", "host"}}
        os.environ["JAXREDUCE_TRANSPORT"] = "host"
        assert main([*flags.split(), path]) == 0
        assert set(tuning.read(path).entries[0].ranking) == {{"xla", "host"}}
        del os.environ["JAXREDUCE_TRANSPORT"]

        choices = {{32: "pairwise", 4000: "host"}}
        entries = [tuning.Entry("psum", 3, 1, size, [name]) for size, name in choices.items()]
        Path(path).write_text(dataclasses.replace(saved, entries=entries).to_json())
        os.environ["JAXREDUCE_TUNING"] = path
        mesh, xs = make_mesh(i=3), normal((3, 1000))
        both = on_ranks(lambda x: jr.psum(x + jr.psum(x[:8], "i")[0], "i"), mesh)
        compiled = compile_checked(both, shard_rows(xs, mesh))
        assert transports(compiled) == {{"peer", "host"}}
        expected = oracle.psum(xs + oracle.psum(xs)[0])
        assert_same_bits(np.asarray(compiled(shard_rows(xs, mesh))), expected)
    """
    run_python(code, EMULATOR_NVLINK="0")


ACROSS_PROCESSES = """
        from runtime.test_host_memory import transports

        mesh, xs = make_mesh(i=jax.device_count()), normal((jax.device_count(), 50_000))
        both = on_ranks(lambda x: [jr.psum(y, "i", **NATIVE) for y in (x, x[:8])], mesh)
        with expecting:
            compiled = compile_checked(both, shard_rows(xs, mesh))
        assert transports(compiled) == {transport}
        for total, x in zip(compiled(shard_rows(xs, mesh)), (xs, xs[:, :8])):
            assert_own_shards(total, oracle.psum(x))
"""


@emulated
@pytest.mark.parametrize(("nvlink", "transport"), [("1", "peer"), ("0", "host")])
def test_processes_that_cannot_see_each_others_gpus(nvlink, transport):
    code = f"\n        expecting, transport = contextlib.nullcontext(), {transport!r}"
    run_processes(code + ACROSS_PROCESSES, [1, 1, 1], EMULATOR_GPUS="1", EMULATOR_NVLINK=nvlink)


@emulated
def test_a_shards_communicator_is_set_up_before_xla_asks_for_it():
    """The whole array is XLA's and a shard is not. A cached program would not ask again."""
    code = """
        from jaxreduce._src.runtime import backends

        mesh = make_mesh(auto=2, i=3)
        gather = lambda x: jr.all_gather(x, "i", tiled=True)
        mapped = jax.shard_map(
            gather, mesh=mesh, in_specs=P("i"), out_specs=P("i"), axis_names={"i"}
        )
        sharding = NamedSharding(mesh, P("i", "auto"))
        jax.jit(mapped).lower(jax.ShapeDtypeStruct((3, 32768), np.float32, sharding=sharding))
        assert backends.load("cuda").communicators()
    """
    run_processes(code, [2, 4], EMULATOR_NVLINK="0", NCCL_P2P_LEVEL="SYS")


def test_if_one_process_cannot_map_a_peers_memory_all_go_through_the_host():
    code = """
        from jaxreduce._src.runtime import backends

        module, transport = backends.load("cuda"), "host"
        expecting = pytest.warns(RuntimeWarning, match="host memory: in process 1, IPC is not")

        def refuse(key, *arguments, usual=module.import_workspace):
            if key[0] == "peer" and jax.process_index() == 1:
                raise RuntimeError("jaxreduce: IPC is not allowed")
            usual(key, *arguments)

        module.import_workspace = refuse
    """
    freed = """
        del compiled, total
        jax.clear_caches()
        assert jr.release() > 0
        assert "SYSV" not in Path("/proc/self/maps").read_text()
    """
    run_processes(code + ACROSS_PROCESSES + freed, [1, 1])


def test_the_memory_is_private_and_ends_with_a_killed_process():
    def segments():
        header, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
        rows = [dict(zip(header, row, strict=True)) for row in rows]
        return [row for row in rows if row["cpid"] == str(process.pid)]

    code = """
        import time
        run(lambda x: jr.psum(x, "i"), normal((2, 8)))
        print("ready", flush=True)
        time.sleep(100)
    """
    process = start_python(code, JAXREDUCE_TRANSPORT="host")
    try:
        assert process.stdout.readline() == "ready\n"
        assert [row["perms"][-3:] for row in segments()] == ["600", "600"]
    finally:
        os.kill(process.pid, signal.SIGKILL)
        finish(process)
    assert segments() == []
