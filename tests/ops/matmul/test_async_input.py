"""async_input_matmul, against a producer that writes to its operands while it runs."""

import ctypes
import functools
import threading
import time
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from harness import (
    ON_GPU,
    ON_HOPPER,
    assert_same_bits,
    integers,
    native_calls,
    needs_hopper,
    normal,
    product,
    run_python,
)

import jaxreduce as jr
from jaxreduce._src.core.dot_config import DotConfig
from jaxreduce._src.ops.matmul import support
from jaxreduce._src.runtime import backends

KERNEL = "async_input_matmul" if ON_HOPPER else "copy_when_raised"


class Producer:
    """Writes to JAX's buffers from the host: on a GPU with a copy engine, in its own stream."""

    def __init__(self):
        if ON_GPU:
            self.driver = ctypes.CDLL("libcuda.so.1")
            self.context, self.stream = ctypes.c_void_p(), ctypes.c_void_p()
            assert self.driver.cuDevicePrimaryCtxRetain(ctypes.byref(self.context), 0) == 0
            assert self.driver.cuCtxSetCurrent(self.context) == 0
            assert self.driver.cuStreamCreate(ctypes.byref(self.stream), 1) == 0  # non-blocking

    def write(self, address, values):
        target, source = ctypes.c_void_p(address), ctypes.c_void_p(values.ctypes.data)
        if not ON_GPU:
            ctypes.memmove(target, source, values.nbytes)
            return
        assert self.driver.cuCtxSetCurrent(self.context) == 0
        size = ctypes.c_size_t(values.nbytes)
        assert self.driver.cuMemcpyHtoDAsync_v2(target, source, size, self.stream) == 0
        assert self.driver.cuStreamSynchronize(self.stream) == 0


def compile_matmul(a, b, signals, expected=KERNEL, **kwargs):
    matmul = functools.partial(jr.async_input_matmul, **kwargs)
    compiled = jax.jit(matmul).lower(a, b, signals).compile()
    assert native_calls(compiled) == [expected]
    return compiled


def assert_is_product(result, a, b):
    assert_same_bits(np.asarray(result) + a.dtype.type(0), product(a, b))


# Between them, these get each of the kernel's tile shapes, and every kind of ragged edge.
@pytest.mark.parametrize(
    ("m", "k", "n", "chunks"),
    [
        pytest.param(4096, 136, 4096, 8, marks=needs_hopper),
        pytest.param(8192, 72, 1280, 4, marks=needs_hopper),
        (300, 1000, 200, 3),  # elsewhere, this one tests the wait before XLA's matmul
        pytest.param(8, 8, 8, 8, marks=needs_hopper),
        pytest.param(1000, 64, 8, 100, marks=needs_hopper),
    ],
)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_shapes_and_layouts(m, k, n, chunks, dtype):
    a, b, signals = integers((m, k), dtype), integers((k, n), dtype, 1), np.ones(chunks, np.uint32)
    for column_major_b in (False, True):
        compiled = compile_matmul(a, b, signals, column_major_b=column_major_b)
        assert_is_product(compiled(a, b, signals), a, b)


@needs_hopper
def test_every_pivot():
    a, b, signals = integers((1400, 64)), integers((64, 520), seed=1), np.full(7, 9, np.uint32)
    for pivot in range(7):
        assert_is_product(jr.async_input_matmul(a, b, signals, pivot), a, b)


@needs_hopper
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_error_is_that_of_xlas_matmul(dtype):
    a, b = normal((512, 4096), dtype), normal((4096, 256), dtype, 1)
    exact = a.astype(np.float32) @ b.astype(np.float32)
    ours, xlas = jax.device_get((jr.async_input_matmul(a, b, np.ones(2, np.uint32)), jnp.dot(a, b)))
    assert np.linalg.norm(ours - exact) <= 1.1 * np.linalg.norm(xlas - exact)


@pytest.mark.parametrize(("k", "expected"), [(256, KERNEL), (250, "copy_when_raised")])
def test_chunks_that_come_late_and_out_of_order_over_stale_rows(k, expected):
    chunks, rows = 6, 200
    a, b = jnp.array(integers((chunks * rows, k))), integers((k, 264), seed=1)
    signals = jnp.array(np.zeros(chunks, np.uint32))
    compiled = compile_matmul(a, b, signals, expected, pivot=2)
    a_at, signals_at = (jax.block_until_ready(x).unsafe_buffer_pointer() for x in (a, signals))
    producer = Producer()

    def produce(fresh):
        for chunk in (4, 2, 0, 5, 3, 1):
            time.sleep(0.02)
            part = fresh[chunk * rows : (chunk + 1) * rows]
            producer.write(a_at + chunk * part.nbytes, part)
            producer.write(signals_at + 4 * chunk, np.ones(1, np.uint32))

    for seed in (2, 3):
        fresh = integers(a.shape, seed=seed)
        producer.write(signals_at, np.zeros(chunks, np.uint32))
        thread = threading.Thread(target=produce, args=(fresh,))
        thread.start()
        result = np.asarray(compiled(a, b, signals))
        thread.join()
        assert_is_product(result, fresh, b)


def test_a_signal_that_never_comes_is_named():
    code = """
        for k in (64, 60):
            a, b = integers((512, k)), integers((k, 64))
            starve = lambda: np.asarray(jr.async_input_matmul(a, b, np.uint32([1, 1, 0, 1])))
            if ON_GPU:  # a kernel cannot raise
                assert np.isnan(starve()[256:384]).all()
            with pytest.raises((RuntimeError, ValueError), match="gave up on chunk 2"):
                jr.check() if ON_GPU else starve()
            assert (jr.async_input_matmul(a, b, np.ones(4, np.uint32)) == product(a, b)).all()
    """
    run_python(code, JAXREDUCE_TIMEOUT="0.2")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"pivot": 4}, ValueError, "pivot=4 is not a chunk. Use 0 to 3"),
        ({"pivot": -1}, ValueError, "pivot=-1"),
        ({"b": normal((9, 8))}, ValueError, r"float32\[16, 8\] and float32\[9, 8\]"),
        ({"b": normal((8, 8), np.float16)}, TypeError, r"float32\[16, 8\] and float16\[8, 8\]"),
        ({"signals": np.ones(3, np.uint32)}, ValueError, r"\(16, 8\) and \(3,\)"),
        ({"signals": np.ones(4, np.int32)}, TypeError, "uint32 signals"),
    ],
)
def test_bad_arguments(change, error, message):
    arguments = {"a": normal((16, 8)), "b": normal((8, 8)), "signals": np.ones(4, np.uint32)}
    with pytest.raises(error, match=message):
        jr.async_input_matmul(**arguments | change)


def test_the_kernel_says_why_it_does_not_apply(monkeypatch):
    def reason(capability="9.0", k=64, rows=128, built=True):
        extension = types.SimpleNamespace(has_sm90_gemm=built)
        monkeypatch.setattr(backends, "load", lambda _: extension)
        gpu = types.SimpleNamespace(compute_capability=capability, device_kind="A100")
        a, b = integers((rows, k)), integers((k, 8))
        return support.why_no_kernel([gpu], a, b, DotConfig(a.dtype), rows)

    assert reason() is None
    assert "not for A100" in reason(capability="8.0")
    assert "built without sm_90" in reason(built=False)
    assert "multiples of 8" in reason(k=60)
    assert "100 rows" in reason(rows=100)
