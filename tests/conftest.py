"""One suite for every back end: it runs on JAX's default devices, be they CPUs or GPUs."""

import gc
import os

import absent_nnx
import executables
import jax
import pytest
import ranges

gc.set_threshold(50_000)  # JAX makes many objects that live long
gc.freeze()
os.environ.setdefault("JAXREDUCE_TIMEOUT", "60")
os.environ.setdefault("JAXREDUCE_MEASURE", "0")  # a test must know which kernel it gets
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # tests start other processes
jax.config.update("jax_num_cpu_devices", 12)
# These two only turn implicit promotions into errors, so what passes with them passes without.
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

if build := os.environ.get("JAXREDUCE_EMULATOR"):
    import emulator

    emulator.install(build)
ranges.install()
executables.install()


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail unless the devices are GPUs")


def pytest_configure(config):
    if config.getoption("--gpu") and jax.default_backend() != "gpu":
        raise pytest.UsageError("--gpu was given, but JAX finds no GPU")
    absent_nnx.install()
    executables.forget_unused()


def pytest_collection_finish():
    gc.freeze()


def pytest_runtest_setup(item):
    import harness  # it starts JAX's devices, which a process of a cluster must not do on import

    if item.get_closest_marker("cuda") and not harness.ON_CUDA:
        pytest.skip("needs a GPU or the emulator")
    if item.get_closest_marker("xla_collectives") and not harness.HAS_XLA_COLLECTIVES:
        pytest.skip("NCCL before 2.30 refuses ranks that share a GPU")
    if item.get_closest_marker("for_gpus") and not harness.CAN_COMPILE_FOR_GPUS:
        pytest.skip("needs JAX's CUDA plugin and CPU devices, as in `make test-for-gpus`")
    # Optimizing takes longer than running. These tests check the bits that XLA's own code gives.
    executables.optimize(item.nodeid.startswith(("tests/ops/", "tests/numerics/")))


@pytest.fixture
def roomy(monkeypatch):
    """Workspaces with room for the lossless codec, which the emulator's usual ones lack."""
    import jaxreduce as jr

    if "JAXREDUCE_WORKSPACE_BYTES" in os.environ:
        monkeypatch.setenv("JAXREDUCE_WORKSPACE_BYTES", str(8 << 20))
        jax.clear_caches()
        jr.release()


@pytest.fixture
def on_host(monkeypatch):
    """The transport through host memory."""
    import jaxreduce as jr

    monkeypatch.setenv("JAXREDUCE_TRANSPORT", "host")
    yield
    jax.clear_caches()
    jr.release()


@pytest.fixture
def fresh_executables(monkeypatch):
    """The kept ones lack their source lines, and lose their code if they are serialized again."""
    monkeypatch.setattr(executables, "FOLDER", None)


@pytest.fixture
def default_modes(monkeypatch):
    """For the examples and the manual, which are written for JAX's defaults."""
    for name in ("JAX_ENABLE_X64", "JAX_NUMPY_RANK_PROMOTION", "JAX_NUMPY_DTYPE_PROMOTION"):
        monkeypatch.delenv(name, raising=False)
    with (
        jax.enable_x64(False),
        jax.numpy_rank_promotion("allow"),
        jax.numpy_dtype_promotion("standard"),
    ):
        yield


def pytest_report_header():
    return f"jax {jax.__version__} on {jax.device_count()} x {jax.devices()[0].device_kind}"
