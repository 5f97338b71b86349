"""JAXREDUCE_DEBUG, and the `jaxreduce` logger."""

import re

import jax
import pytest
from harness import make_mesh, normal, on_ranks, run_python

import jaxreduce as jr

PROGRAM = """
    def step(x):
        return jr.psum(x, "i", compression="q8"), jr.psum(x.astype(jnp.int4), "i")

    jax.jit(on_ranks(step, make_mesh(i=2))).lower(normal((2, 64)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("setup", ["", "import logging; logging.basicConfig()"])
def test_each_choice_is_printed_once(setup):
    make_mesh(i=2)
    printed = run_python(f"    {setup}\n{PROGRAM}", JAXREDUCE_DEBUG="1").stderr
    native, fallback = re.findall("jaxreduce: ?psum in .*?: (.*)", printed)
    assert re.match(r"native algorithm='two_shot' .*codec='q8' .*groups=\(\(0, 1\),\)", native)
    assert re.match("xla .*not sum int4", fallback)


@pytest.mark.slow
def test_another_value_is_reported_and_logs_nothing():
    make_mesh(i=2)
    printed = run_python(PROGRAM, JAXREDUCE_DEBUG="verbose").stderr
    assert "JAXREDUCE_DEBUG is 'verbose'" in printed
    assert "psum in" not in printed


def test_the_logger_works_without_the_variable(caplog):
    caplog.set_level("DEBUG", "jaxreduce")
    jax.jit(on_ranks(lambda x: jr.barrier(x, "i"), make_mesh(i=2))).lower(normal((2, 3)))
    assert re.search("barrier in .*: native", caplog.text)
