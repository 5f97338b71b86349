"""Loops on CPU devices that outnumber the cores."""

import os

import jax
import numpy as np
import pytest
from harness import ON_CUDA, make_mesh, run, run_python
from jax import lax

import jaxreduce as jr
from jaxreduce._src.runtime import cpu_threads

pytestmark = pytest.mark.skipif(ON_CUDA, reason="is about CPU devices")


@pytest.mark.slow
@pytest.mark.jax_version
def test_a_loop_that_blocks_only_at_the_end():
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


@pytest.mark.parametrize(
    ("devices", "environment", "size"),
    [
        (4, {}, "8"),
        (4, {"NPROC": "7"}, "8"),
        (4, {"NPROC": "64"}, None),
        (4, {"PJRT_NPROC": "3"}, "3"),
        (-1, {"XLA_FLAGS": "--xla_force_host_platform_device_count=6"}, "12"),
        (-1, {"NPROC": "1"}, None),
    ],
)
def test_only_a_small_default_pool_grows(devices, environment, size, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(environment))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    monkeypatch.setattr(type(jax.config), "values", {"jax_num_cpu_devices": devices})
    monkeypatch.setattr(cpu_threads, "_ONE_POOL", True)
    with cpu_threads.two_for_each_device():
        assert os.environ.get("PJRT_NPROC") == size
    assert os.environ == environment
