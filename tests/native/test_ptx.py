"""What can be checked of the GPU code by compiling it."""

import re
import shutil
import subprocess
from importlib import resources
from pathlib import Path

import pytest

pytestmark = pytest.mark.nvcc
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def functions():
    """The PTX that the installed kernels were built from, by function."""
    files = list(Path(resources.files("jaxreduce") / "_bin" / "ptx").glob("*.ptx"))
    if not files:
        pytest.skip("built without JAXREDUCE_NATIVE_TESTS; `make gpu-programs` builds with it")
    return [body for file in files for body in re.split(r"\.(?:entry|func) ", file.read_text())[1:]]


def test_signals_are_system_scope(functions):
    """One GPU forgives a narrower scope, so no test that runs could notice one."""
    # The counts in progress.cuh are the one signal that stays within a GPU. Only they are 32-bit.
    ptx = re.sub(r"\.gpu\.b32", ".sys.b32", "".join(functions)).replace("membar.gl", "")
    ordered = re.findall(r"\b((?:ld|st)\.(?:relaxed|acquire|release|volatile))\.(\w+)", ptx)
    assert {scope for _, scope in ordered} == {"sys"}
    assert set(re.findall(r"\b(?:fence\.\w+|membar)\.(\w+)", ptx)) <= {"sys"}


@pytest.mark.parametrize(
    ("kernel", "instructions"),
    [
        *(
            (name, ["st.release.sys", "ld.acquire.sys"])
            for name in ("Simple", "Barrier", "ExchangeI")
        ),
        *(
            (f"LowLatency{name}", ["st.relaxed.sys"])
            for name in ("OneShot", "TwoShot", "Gather", "Norm", "Dense")
        ),
        *(
            (name, ["st.relaxed.sys", "st.release.sys", "ld.acquire.sys"])
            for name in ("Direct", "CombinedDirect")
        ),
    ],
)
def test_every_kernel_signals(kernel, instructions, functions):
    bodies = [body for body in functions if re.match(rf"\w*\d{kernel}(?!Protocol)", body)]
    assert bodies
    assert all(instruction in body for body in bodies for instruction in instructions)


def test_the_only_global_atomic_is_a_ranks_claim_on_its_own_channel(functions):
    atomics = re.findall(r"\s((?:atom|red)\.[\w.]+)", "".join(functions))
    assert {a.replace(".global", "") for a in atomics if ".shared." not in a} == {"atom.add.u64"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_platform_code_compiles_for_sm_80_and_with_jitter(tmp_path):
    """CI builds for sm_90 alone. These kernels use all that depends on the architecture."""
    source = tmp_path / "kernels.cu"
    source.write_text("""
        #include "gpu/collectives/direct.cuh"
        #include "gpu/collectives/low_latency_two_shot.cuh"
        #include "gpu/fused/rms_norm_epilogue.cuh"
        namespace jaxreduce::gpu {
        auto a = LowLatencyTwoShot<Operation::kAllReduce, Float16, 2>;
        auto b = SimpleTwoShot<Operation::kAllGather, Plain<Float32>, 2>;
        auto c = SimpleTwoShot<Operation::kReduceScatter, Quantized<BFloat16, BlockFp8>, 8>;
        auto d = SimpleTwoShot<Operation::kAllGather, Lossless<BFloat16>, 8>;
        auto e = Direct<Operation::kAllGather, Float32, 4>;
        __global__ void Epilogue(NormParams params) {
          NormEpilogue<BFloat16, 1>(params).Run([](int) { return Vector{}; });
        }
        }
    """)
    flags = ["-std=c++20", "-arch=sm_80", "-cubin", "-DJAXREDUCE_JITTER", f"-I{ROOT}/cpp"]
    result = subprocess.run(["nvcc", *flags, source], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "kernels.cubin").read_bytes().count(b".text._ZN9jaxreduce") >= 4
