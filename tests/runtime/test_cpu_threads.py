"""Loops on CPU devices that outnumber the cores."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from harness import ON_CUDA, make_mesh, on_ranks, run, run_python
from jax import lax

import jaxreduce as jr
from jaxreduce._src.runtime import cpu_threads

pytestmark = pytest.mark.skipif(ON_CUDA, reason="is about CPU devices")


@pytest.mark.slow
def test_loops_that_block_only_at_the_end():
    two_cores = """if True:
        import os
        os.environ.pop("PJRT_NPROC", None)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        jax.config.update("jax_num_cpu_devices", 4)
    """
    code = """
        mesh = make_mesh(i=4)
        step = jax.jit(on_ranks(lambda x: jr.psum(jnp.abs(x), "i") / 2 - x + 1, mesh))
        x = shard_rows(np.zeros((4, 1024), np.float32), mesh)
        for _ in range(500):
            x = step(x)
        assert (np.asarray(x) == 500).all()

        total = jax.new_ref(x)

        @jax.jit
        def in_place():
            total[...] = step(total[...])

        for _ in range(200):
            in_place()
        assert (np.asarray(total[...]) == 700).all()

        for _ in range(50):  # other programs fill XLA's queue too
            x = step(x)
            for _ in range(40):
                x = -x
        assert (np.asarray(x) == 550).all()
    """
    run_python(code, first=two_cores.rstrip(), JAXREDUCE_TIMEOUT="20")


def test_a_timeout_names_the_cure(monkeypatch):
    monkeypatch.setenv("JAXREDUCE_TIMEOUT", "0.05")
    mesh = make_mesh(i=2)

    def only_if(x):
        return lax.cond(x[0] > 0, lambda: jr.psum(x, "i") * x, lambda: x)

    try:
        with pytest.raises((RuntimeError, ValueError), match=r"did not arrive.*PJRT_NPROC"):
            run(only_if, np.array([[1], [0]], np.float32), mesh=mesh)
    finally:
        jr.release()


@pytest.mark.slow
def test_the_import_changes_no_bit_of_a_convolutions_gradient():
    code = """if True:
        import os
        os.environ.pop("PJRT_NPROC", None)
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
        import hashlib, numpy as np, jax, {}
        jax.config.update("jax_num_cpu_devices", 8)
        rng = np.random.default_rng(0)
        x, w = (rng.standard_normal(shape, np.float32) for shape in [(8, 32, 32, 3), (3, 3, 3, 16)])

        @jax.jit
        @jax.grad
        def gradient(w, x):
            layout = "NHWC", "HWIO", "NHWC"
            y = jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=layout)
            return (y**2).sum()

        print(hashlib.sha256(np.asarray(gradient(w, x)).tobytes()).hexdigest())
    """
    plain, imported = (
        subprocess.check_output([sys.executable, "-P", "-c", code.format(module)], timeout=200)
        for module in ("jax", "jaxreduce")
    )
    assert plain == imported


@pytest.mark.parametrize(
    ("psum", "threads", "waits"), [(jr.psum, 1, True), (jr.psum, 64, False), (lax.psum, 1, False)]
)
def test_only_our_calls_on_a_small_pool_are_awaited(psum, threads, waits, monkeypatch):
    mesh = make_mesh(i=2, j=jax.device_count() // 2)
    program = jax.jit(on_ranks(lambda x: psum(x, "i"), mesh)).lower(np.ones(mesh.size, np.float32))
    monkeypatch.setenv("PJRT_NPROC", str(threads))
    assert cpu_threads._could_starve(program.compile().runtime_executable()) == waits
