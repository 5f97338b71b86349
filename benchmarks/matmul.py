"""Our async-input matmul beside cuBLAS and PyTorch's, all signals raised. It needs PyTorch."""

import ctypes
import functools
import statistics
from importlib import resources

import torch
import torch.distributed._symmetric_memory
from triton.testing import do_bench

SHAPES = [(8192, 8192, 3584), (4096, 4096, 4096), (8192, 8192, 1280), (2048, 8192, 7168)]
CHUNKS = 8
ROUNDS = 5  # the sides take turns, because the GPU slows down as it warms up


def ours(a: torch.Tensor, b: torch.Tensor, signals: torch.Tensor) -> torch.Tensor:
    (m, k), n = a.shape, b.shape[1]
    d = a.new_empty(m, n)
    a_, b_, d_, signals_ = (ctypes.c_void_p(x.data_ptr()) for x in (a, b, d, signals))
    stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
    library().async_input_matmul(a_, b_, d_, m, n, k, signals_, len(signals), stream)
    return d


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(str(resources.files("jaxreduce") / "_bin" / "libmatmul_entry.so"))


def measure(m: int, k: int, n: int) -> None:
    a, b = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in [(m, k), (k, n)])
    signals = torch.ones(CHUNKS, device="cuda", dtype=torch.int32).view(torch.uint32)
    sides = [
        lambda: ours(a, b, signals),
        lambda: a @ b,
        lambda: torch.ops.symm_mem._async_input_mm(a, b, signals, 0),
    ]
    exact = a.float() @ b.float()
    errors = [float((side().float() - exact).norm() / exact.norm()) for side in sides]
    assert max(errors) < 0.01, errors
    rounds = [[do_bench(side, return_mode="median") for side in sides] for _ in range(ROUNDS)]
    us, cublas, pytorch = (
        2e-9 * m * k * n / statistics.median(ms) for ms in zip(*rounds, strict=True)
    )
    print(
        f"{m:5} {k:5} {n:5} {us:9.0f} {cublas:7.0f} {us / cublas:5.2f}x {pytorch:7.0f} "
        f"{us / pytorch:5.2f}x {errors[0] / errors[1]:14.3f}x"
    )


if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}; PyTorch {torch.__version__}; bfloat16; TFLOP/s")
    print("    M     K     N jaxreduce  cuBLAS  ratio PyTorch  ratio error vs cuBLAS")
    for shape in SHAPES:
        measure(*shape)
