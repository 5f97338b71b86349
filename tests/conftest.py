"""One suite for every back end: it runs on JAX's default devices, be they CPUs or GPUs."""

import os

import jax
import pytest

os.environ.setdefault("JAXREDUCE_TIMEOUT", "60")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start other processes
jax.config.update("jax_num_cpu_devices", 12)

if build := os.environ.get("JAXREDUCE_EMULATOR"):
    import emulator

    emulator.install(build)


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail unless the devices are GPUs")


def pytest_configure(config):
    if config.getoption("--gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError("--gpu was given, but JAX finds no GPU")


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}"
