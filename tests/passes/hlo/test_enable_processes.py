"""`enable` in several processes of one job."""

import pytest
from cluster import run_processes
from harness import ON_CUDA, needs_cuda, needs_hopper

PROGRAM = """
    from enabling import assert_all_taken, compile_enabled, place

    mesh = Mesh(np.roll(jax.devices(), 1), ("i",))
    X, W = integers((8, 16), np.float32), integers((16, 12), np.float32, seed=1)
    x, w = place(X, mesh, None, "i"), place(W, mesh, "i")

    def layer(x, w):
        return jax.lax.with_sharding_constraint([x @ w, w * 2], NamedSharding(mesh, P()))

    def check(compiled):
        for _ in range(3):
            for actual, expected in zip(compiled(x, w), [X @ W, W * 2], strict=True):
                assert_own_shards(actual, expected)
"""


@needs_cuda
def test_a_stored_program_sets_up_its_communicators_too(tmp_path):
    code = f"""{PROGRAM}
    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("hits")))
    compiled = compile_enabled(layer, x, w)
    print(any(hits))
    assert_all_taken(compiled)
    check(compiled)
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    assert [run_processes(code, [1, 1], **cache)[0].stdout.split()[-1] for _ in "12"] == [
        "False",
        "True",
    ]


@needs_hopper
@pytest.mark.parametrize(("rows", "call"), [(1000, "matmul_all_reduce"), (8, "fused_all_reduce")])
def test_a_fused_program_runs_and_is_stored_too(tmp_path, rows, call):
    code = f"""
    from enabling import compile_enabled, place

    hits = []
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("hits")))
    mesh = Mesh(np.array(jax.devices()), ("i",))
    X, W = integers(({rows}, 64)), integers((64, 1024), seed=1)
    x, w = place(X, mesh, None, "i"), place(W, mesh, "i")
    layer = jax.jit(jnp.matmul, out_shardings=NamedSharding(mesh, P()))
    compiled = compile_enabled(layer, x, w, implementation="native")
    print(any(hits))
    assert native_calls(compiled) == ["{call}"]
    for _ in range(3):
        assert_own_shards(compiled(x, w), product(X, W))
    """
    cache = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    cache["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    outputs = [run_processes(code, [1, 1], **cache)[0].stdout.split()[-1] for _ in "12"]
    assert outputs == ["False", "True"]


@needs_hopper
def test_processes_measure_programs_with_matmuls_side_by_side(tmp_path):
    code = """
    from enabling import compile_enabled, place

    mesh = Mesh(np.array(jax.devices()), ("i",))
    XS, W = [integers((rows, 512)) for rows in (8, 1024, 4096)], integers((512, 1024), seed=1)
    xs, w = [place(X, mesh, None, "i") for X in XS], place(W, mesh, "i")
    layer = jax.jit(lambda xs, w: [x @ w for x in xs], out_shardings=NamedSharding(mesh, P()))
    compiled = compile_enabled(layer, xs, w)
    assert any(row.xla_microseconds or "measured to" in row.reason for row in jr.explain(compiled))
    for X, y in zip(XS, compiled(xs, w), strict=True):
        assert abs(np.float32(y.addressable_data(0)) - np.float32(product(X, W))).max() <= 4
    """
    run_processes(code, [1, 1], JAXREDUCE_MEASURE="1", XDG_CACHE_HOME=str(tmp_path))


@pytest.mark.slow
@pytest.mark.skipif(ON_CUDA, reason="GPUs of one host are served")
def test_cpus_of_several_processes_stay_with_xla():
    code = f"""{PROGRAM}
    compiled = compile_enabled(layer, x, w)
    assert {{row.reason for row in jr.explain(compiled)}} == {{
        "a group spans several processes, and the CPU kernels serve one"
    }}
    check(compiled)
    assert jr.compare(jax.jit(layer), x, w).error == 0
    """
    run_processes(code, [1, 1])
