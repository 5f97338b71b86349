"""Meshes of several processes, in which XLA's collectives join the hosts."""

import pytest
from cluster import on_hosts, run_processes
from harness import ON_GPU, needs_cuda, needs_xla_collectives

from jaxreduce._src.core.hierarchy import Hierarchy

pytestmark = pytest.mark.slow


def test_two_processes_keep_the_bits_of_one():
    code = """
        mesh = make_mesh(i=jax.device_count())
        xs = normal((mesh.size, mesh.size, 1000), jnp.bfloat16)

        def program(x):
            codecs = [jr.psum(x, "i", compression=f"q{bits}") for bits in (8, 6, 4)]
            ordered = [f(x, "i", deterministic=True) for f in (jr.psum, jr.pmean, jr.psum_scatter)]
            normed, _ = jr.psum_rms_norm(x, x, x[0], "i", deterministic=True)
            return *codecs, *ordered, normed, jr.barrier(jr.all_gather(x, "i"), "i")

        expected = [oracle.compressed_psum(xs, f"q{bits}") for bits in (8, 6, 4)]
        expected += [oracle.psum(xs), oracle.pmean(xs), oracle.psum(xs)]
        expected += [np.stack([oracle.rms_norm(oracle.psum(xs), x, x[0])[0] for x in xs]), xs]
        compiled = compile_checked(on_ranks(program, mesh), shard_rows(xs, mesh), native=None)
        assert set(native_calls(compiled)) == ({"pack", "unpack"} if ON_GPU else set())
        for actual, right in zip(compiled(shard_rows(xs, mesh)), expected, strict=True):
            assert_own_shards(actual, right)
    """
    if ON_GPU:
        run_processes(code, [1, 1], on_hosts("a", "b"))
    else:
        run_processes(code, [2, 2])


@pytest.mark.parametrize(
    ("devices", "hosts"),
    [
        pytest.param([2, 2], "ab", marks=needs_xla_collectives, id="a_process_a_host"),
        pytest.param([1, 1, 1, 1], "aabb", marks=needs_cuda, id="a_process_a_device"),
    ],
)
def test_groups_that_span_hosts_take_two_levels(devices, hosts):
    code = """
        for order in ([0, 1, 2, 3], [2, 0, 1, 3]):
            mesh = Mesh(np.array(jax.devices())[order], ("i",))
            hosts = [[rank for rank in range(4) if order[rank] // 2 == h] for h in range(2)]
            xs, weights = integers((4, 4, 1001), np.float32), integers((4, 1001, 8), np.float32)

            def program(x, w):
                sums = [f(x, "i", **NATIVE) for f in (jr.psum, jr.pmean, jr.psum_scatter)]
                product = jr.all_gather_matmul(x, w, "i", **NATIVE)
                return *sums, jr.all_gather(x, "i", **NATIVE), product

            expected = xs.sum(0), xs.mean(0), xs.sum(0), xs, xs.reshape(16, -1) @ weights
            args = shard_rows((xs, weights), mesh)
            compiled = jax.jit(on_ranks(program, mesh)).lower(*args).compile()
            assert set(native_calls(compiled)) == {"reduce_scatter", "all_gather", "pack", "unpack"}
            for actual, right in zip(compiled(*args), expected, strict=True):
                assert_own_shards(actual, right)

            xs = normal((4, 1000))
            on_each = np.stack([oracle.psum(xs[ranks]) for ranks in hosts])
            for bits in (8, 6, 4):
                reduce = on_ranks(lambda x: jr.psum(x, "i", compression=f"q{bits}", **NATIVE), mesh)
                result = jax.jit(reduce)(shard_rows(xs, mesh))
                assert_own_shards(result, oracle.compressed_psum(on_each, f"q{bits}"))
            (row,) = jr.explain(reduce, shard_rows(xs, mesh))
            sent = row.bytes_sent - row.bytes_between_hosts, row.bytes_between_hosts
            assert (row.implementation, *sent) == ("native + xla", 2048 + 288, 288), row

            ordered = on_ranks(lambda x: jr.psum(x, "i", deterministic=True), mesh)
            compiled = compile_checked(ordered, shard_rows(xs, mesh), native=None)
            assert_own_shards(compiled(shard_rows(xs, mesh)), oracle.psum(xs))

        # The last mesh has the ranks 1 and 2 on one host, whose sum is beyond float16's range.
        halves = np.float16([-49152, 57344, 57344, -32768])[:, None, None] * np.ones((4, 32), "f2")
        sums = on_ranks(
            lambda x: [
                f(x, "i", compression=codec, **NATIVE)
                for f in (jr.psum, jr.psum_scatter)
                for codec in (None, "q8")
            ],
            mesh,
        )
        for total in jax.jit(sums)(shard_rows(halves, mesh)):
            assert_own_shards(total, np.float16(32768))
        rows = jr.explain(sums, shard_rows(halves, mesh))
        assert rows[0].bytes_sent == 3 * 256, rows

        waves = integers((4, 6), np.float32).view(np.complex64)
        mean = jax.jit(on_ranks(lambda x: jr.pmean(x, "i", **NATIVE), mesh))
        assert_own_shards(mean(shard_rows(waves, mesh)), oracle.pmean(waves))

        def fed_back(x):
            total, residual = jr.psum_with_feedback(x, 0 * x, "i", compression="q4")
            return abs(total + jr.psum(residual, "i") - jr.psum(x, "i")).max() < 1e-5

        assert_own_shards(jax.jit(on_ranks(fed_back, mesh))(shard_rows(xs, mesh)), np.True_)

        # Groups that each lie on one host do not need XLA.
        mesh = make_mesh(i=2, j=2)
        reduce, x = on_ranks(lambda x: jr.psum(x, "j", **NATIVE), mesh), shard_rows(xs, mesh)
        expected = oracle.in_groups(oracle.psum, xs, [[0, 1], [2, 3]])
        assert_own_shards(compile_checked(reduce, x)(x), expected)
    """
    run_processes(code, devices, on_hosts(*hosts))


@pytest.mark.parametrize(
    ("hosts", "inside", "between"),
    [
        (["aabb", "ccdd"], ((0, 1), (2, 3)), ((0, 2), (1, 3))),
        (["abbaba"], ((0, 3, 5), (1, 2, 4)), ((0, 1), (3, 2), (5, 4))),
        (["aab"], ((0,), (1,), (2,)), ((0, 1, 2),)),
        (["ab"], ((0,), (1,)), ((0, 1),)),
        (["aabb", "cdcd"], ((0,), (1,), (2,), (3,)), ((0, 1, 2, 3),)),
    ],
)
def test_how_groups_divide(hosts, inside, between):
    hierarchy, groups = Hierarchy.of(hosts), [range(len(hosts[0]))]
    assert (hierarchy.within_hosts(groups), hierarchy.between_hosts(groups)) == (inside, between)


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param([1, 1], id="a_group_across_them"),
        pytest.param([2, 2], marks=needs_xla_collectives, id="a_group_in_each"),
    ],
)
def test_processes_that_differ_all_fall_back_and_say_why_once(devices):
    code = """
        mesh = make_mesh(i=jax.local_device_count(), j=2)
        xs = integers((mesh.size, 100), np.float32)
        program = on_ranks(lambda x: jr.psum(jr.psum(x, "j")[:50] + x[50:], "j"), mesh)
        reason = "'99999' in process 0 and '65536' in process 1"
        with pytest.warns(RuntimeWarning, match=reason) as said:
            compiled = compile_checked(program, shard_rows(xs, mesh), native=False)
        assert len(said) == 1
        sums = xs.reshape(-1, 2, 100).sum(1).repeat(2, 0)
        assert_own_shards(compiled(shard_rows(xs, mesh)), 2 * sums[:, :50] + sums[:, 50:])
    """
    run_processes(code, devices, [{"JAXREDUCE_WORKSPACE_BYTES": n} for n in ("99999", "65536")])
