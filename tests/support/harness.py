"""Runs a function on every rank, and checks which collectives the compiled program holds."""

import contextlib
import ctypes
import importlib.metadata
import math
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P


def nccl_version():
    """Of the library that JAX has loaded, as in 22809 for 2.28.9."""
    version = ctypes.c_int()
    with contextlib.suppress(OSError):
        ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(version))
    return version.value


DTYPES = [jnp.float32, jnp.float16, jnp.bfloat16]
ALGORITHMS = ["one_shot", "two_shot", "direct"]
ON_GPU = jax.default_backend() == "gpu"
IS_SPLIT = "SPLIT_GPU_COUNT" in os.environ
ON_CUDA = ON_GPU or "JAXREDUCE_EMULATOR" in os.environ
CAN_COMPILE_FOR_GPUS = not ON_GPU and any(
    "cuda" in name for name in importlib.metadata.entry_points(group="jax_plugins").names
)

needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
ON_HOPPER = getattr(jax.devices()[0], "compute_capability", None) == "9.0"
needs_hopper = pytest.mark.skipif(not ON_HOPPER, reason="needs an sm_90 GPU")
# conftest.py skips the tests with these two marks. They also select the emulator's tests.
needs_cuda = pytest.mark.cuda
needs_xla_collectives = pytest.mark.xla_collectives
HAS_XLA_COLLECTIVES = not IS_SPLIT or nccl_version() >= 23000
# Elsewhere XLA's own collectives can abort the process if the ranks are in different branches.
XLA_MATCHES_BRANCHES = not ON_GPU and jax.__version_info__ < (0, 12)

# Options under which the rank-order contract holds.
NATIVE = {"implementation": "native"}
XLA = {"implementation": "xla", "deterministic": True}
every_implementation = pytest.mark.parametrize(
    "options",
    [pytest.param(NATIVE, id="native"), pytest.param(XLA, id="xla", marks=needs_xla_collectives)],
)


def make_mesh(**sizes):
    count = math.prod(sizes.values())
    if count > jax.device_count():
        pytest.skip(f"needs {count} devices")
    return Mesh(np.array(jax.devices()[:count]).reshape(*sizes.values()), tuple(sizes))


def normal(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32).astype(dtype)


def integers(shape, dtype=jnp.bfloat16, seed=0):
    """Their products' float32 sums are exact in any order, so results can be compared by bits."""
    return np.random.default_rng(seed).integers(-3, 4, shape).astype(dtype)


def product(x, w):
    return (x.astype(np.float32) @ w.astype(np.float32) + 0).astype(x.dtype)


def any_bits(shape, dtype, seed=0):
    """Every bit pattern is as likely as any other: subnormals, infinities and NaNs too."""
    data = np.random.default_rng(seed).bytes(math.prod(shape) * np.dtype(dtype).itemsize)
    return np.frombuffer(data, dtype).reshape(shape).copy()


def on_ranks(function, mesh, check_vma=True):
    """`function` of each rank's values, from and to arrays that stack them in the mesh's order."""

    def body(*stacked):
        results = function(*jax.tree.map(lambda x: x[0], stacked))
        return jax.tree.map(lambda y: jnp.asarray(y)[None], results)

    spec = P(mesh.axis_names)
    return jax.shard_map(body, mesh=mesh, in_specs=spec, out_specs=spec, check_vma=check_vma)


def shard_rows(stacked, mesh):
    sharding = NamedSharding(mesh, P(mesh.axis_names))
    if not mesh.is_multi_process:
        return jax.device_put(stacked, sharding)
    # device_put would compare the processes' values, with one of XLA's collectives.
    return jax.tree.map(
        lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), stacked
    )


def native_calls(compiled):
    targets = re.findall(r'custom_call_target="jaxreduce_(\w+)"', compiled.as_text())
    return [target for target in targets if target != "prologue"]


def xla_collectives(compiled):
    names = "all-reduce|all-gather|(?:ragged-)?all-to-all|reduce-scatter|collective-permute"
    return re.findall(rf" ({names})(?:-start)?\(", compiled.as_text())


def compile_checked(function, *args, native=True):
    """Proves that only our collectives run, or, if not `native`, only XLA's."""
    compiled = jax.jit(function).lower(*args).compile()
    if native is not None:
        assert bool(native_calls(compiled)) == native
        assert bool(xla_collectives(compiled)) != native
    return compiled


def run(function, *stacked, mesh=None, native=True, check_vma=True):
    """The stacked results of `function`. By default the mesh has one axis, "i"."""
    mesh = mesh or make_mesh(i=len(jax.tree.leaves(stacked)[0]))
    args = shard_rows(stacked, mesh)
    compiled = compile_checked(on_ranks(function, mesh, check_vma), *args, native=native)
    return jax.device_get(compiled(*args))


def run_with(options, collective, *stacked, axis="i", **kwargs):
    native = options["implementation"] == "native"
    return run(lambda x: collective(x, axis, **options), *stacked, native=native, **kwargs)


def assert_same_bits(actual, expected):
    """NaN payloads aside. `expected` is broadcast over the ranks."""
    assert actual.dtype == expected.dtype
    assert actual.shape[actual.ndim - expected.ndim :] == expected.shape
    expected = np.broadcast_to(expected, actual.shape)
    if actual.dtype.kind == "c":
        assert_same_bits(actual.real, expected.real)
        return assert_same_bits(actual.imag, expected.imag)
    unsigned = f"u{actual.dtype.itemsize}"
    with np.errstate(invalid="ignore"):
        both_nan = (actual != actual) & (expected != expected)
    wrong = (actual.view(unsigned) != expected.view(unsigned)) & ~both_nan
    assert not wrong.any(), (
        f"{wrong.sum()} of {wrong.size} differ, first at {np.argwhere(wrong)[0]}: "
        f"{actual[wrong][:4]} instead of {expected[wrong][:4]}"
    )


def start_python(code, first="", **environment):
    """Starts `code` in a process of its own, with the harness imported after `first` has run."""
    prelude = f"import conftest, jax, numpy as np, jaxreduce as jr, oracle, pytest\n{first}\n"
    support = Path(__file__).parent
    search = os.pathsep.join([str(support), str(support.parent), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"{prelude}from harness import *\n{textwrap.dedent(code)}"],
        env={
            **os.environ,
            "PYTHONFAULTHANDLER": "1",
            "PYTHONPATH": search.rstrip(os.pathsep),
            **environment,
        },
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process):
    try:
        output = process.communicate(timeout=240)
        return subprocess.CompletedProcess([], process.returncode, *output)
    finally:
        process.kill()


def run_python(code, **environment):
    """The same, which must succeed."""
    result = finish(start_python(code, **environment))
    assert result.returncode == 0, result.stdout + result.stderr
    return result
