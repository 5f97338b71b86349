"""What can be checked of the GPU code by compiling it."""

import itertools
import re
import shutil
import subprocess
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

EXTENSION = find_spec("jaxreduce._src._cuda")
pytestmark = [
    pytest.mark.nvcc,
    pytest.mark.skipif(not EXTENSION, reason="built without the CUDA kernels"),
]
ROOT = Path(__file__).parents[2]
# The counts in progress.cuh are the one signal that stays within a GPU. A sum awaits
# them, and a gather resets and raises them. The fence orders nothing, and only slows the stores.
# The keys are the numbers in `enum class Operation`.
PROGRESS = {
    "0": {"fence.acq_rel.gpu", "ld.acquire.gpu.b32"},
    "1": {"fence.acq_rel.gpu", "ld.acquire.gpu.b32"},
    "2": {"fence.acq_rel.gpu", "st.relaxed.gpu.b32", "membar.gl", "st.release.gpu.b32"},
}


def tool(name):
    for wheel in metadata.distributions(name=f"nvidia-cuda-{name}"):
        return next(file.locate() for file in wheel.files if file.name == name)
    return shutil.which(name) or pytest.skip(f"needs {name}, from the extra `test`")


@pytest.fixture(scope="module")
def functions():
    """The PTX in the installed extension, by function."""
    ptx = subprocess.check_output([tool("cuobjdump"), "-ptx", EXTENSION.origin], text=True)
    return re.split(r"\.(?:entry|func) ", ptx)[1:] or pytest.skip("built without PTX")


def named(kernel, functions):
    bodies = [body for body in functions if re.match(rf"\w*\d{kernel}(?!Protocol)", body)]
    assert bodies
    return bodies


def narrower_than_the_system(body):
    """The fences of an mbarrier and of the TMA unit are no signals to a peer."""
    orders = r"(?:ld|st)\.(?:relaxed|acquire|release|volatile)|fence\.(?!mbarrier|proxy)\w+|membar"
    return {x for x in re.findall(rf"\s((?:{orders})\.[\w.]+)", body) if ".sys" not in x}


def test_signals_are_system_scope(functions):
    """One GPU forgives a narrower scope, so no test that runs could notice one."""
    found = set()
    for body in functions:
        overlaps = re.match(r"\w*\d(?:SimpleTwoShot|OverlapOrStage)ILNS_9OperationE([012])", body)
        narrower = narrower_than_the_system(body)
        assert not narrower or (overlaps and narrower <= PROGRESS[overlaps[1]]), body[:200]
        found |= narrower
    assert found == set.union(*PROGRESS.values())


@pytest.mark.parametrize(
    ("kernel", "instructions"),
    [
        *(
            (name, ["st.release.sys", "ld.acquire.sys"])
            for name in ("Simple", "Lean", "Sliced", "Barrier", "ExchangeI")
        ),
        *(
            (name, ["st.relaxed.sys"])
            for name in (
                "LowLatencyI",
                "CombinedLowLatency",
                "LowLatencyNorm",
                "LowLatencyRows",
                "LowLatencyDense",
            )
        ),
        *(
            (name, ["st.relaxed.sys", "st.release.sys", "ld.acquire.sys"])
            for name in ("Direct", "CombinedDirect")
        ),
    ],
)
def test_every_kernel_signals(kernel, instructions, functions):
    assert all(x in body for body in named(kernel, functions) for x in instructions)


@pytest.mark.parametrize("kernel", ["SkinnyI", "LowLatencyRows", "ActivationE"])
def test_a_kernel_that_starts_early_awaits_the_previous_one(kernel, functions):
    """The emulator runs a stream's kernels one after another, so it can't miss the wait."""
    assert all("griddepcontrol.wait" in body for body in named(kernel, functions))


def test_a_stage_is_freed_only_after_its_reads_have_finished(functions):
    """Or else the TMA unit can overwrite what a slow load has yet to read. The emulator's can't."""
    for body in named("SkinnyI", functions):
        steps = re.findall(r"\s(ld\.shared|fence\.proxy\.async|mbarrier\.arrive\.shared)", body)
        before = {a for a, b in itertools.pairwise(steps) if b == "mbarrier.arrive.shared"}
        assert before == {"fence.proxy.async"}


def test_the_steps_of_a_shortcut_have_their_own_arrays(functions):
    """nvcc 12 can give them all the first one's. Ten steps of an activation can have one."""
    (body,) = named("ActivationE", functions)
    assert len(set(re.findall(r"ld\.param\.[ub]64\s+%\w+, \[\S+\+(-?\d+)\]", body))) >= 10


def test_the_tensor_cores_instructions_of_a_step_overlap(tmp_path):
    """A step has at least four, and only its last signals. ptxas can serialize them unasked."""
    subprocess.run([tool("cuobjdump"), "-xelf", "sm_90a", EXTENSION.origin], cwd=tmp_path)
    (cubin,) = [*tmp_path.iterdir()] or pytest.skip("built without the sm_90 GEMM")
    code = subprocess.check_output([tool("nvdisasm"), "--print-code", cubin], text=True)
    for body in named("RunGemm", code.split("\n.text.")):
        instructions = re.findall(r"[HQ]GMMA.*", body)
        assert 0 < 4 * sum("gsb0" in x for x in instructions) <= len(instructions), body[:200]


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
        #include "gpu/collectives/low_latency.cuh"
        #include "gpu/fused/rms_norm_epilogue.cuh"
        #include "gpu/gemm/int8.cuh"
        namespace jaxreduce::gpu {
        auto a = LowLatency<Operation::kAllReduce, Float16, 2>;
        auto b = SimpleTwoShot<Operation::kAllGather, Plain<Float32>, 2>;
        auto c = SimpleTwoShot<Operation::kReduceScatter, Quantized<BFloat16, BlockFp8>, 8>;
        auto d = SimpleTwoShot<Operation::kAllGather, Lossless<BFloat16>, 8>;
        auto e = Direct<Operation::kAllGather, Float32, 4>;
        __global__ void Epilogue(NormParams params) {
          NormEpilogue<BFloat16, 1>(params).Run([](int) { return Vector{}; });
        }
        __global__ void Instructions(const std::byte* weights, Vector a, float (*sums)[4]) {
          AwaitPreviousKernel();
          AllowNextKernel();
          PrefetchIntoL2(weights, a.x);
          MultiplyAdd<Float16>(a, {WidenInt8Pair<Float16>(a.x), a.y}, *sums);
          MultiplyAdd<BFloat16>(a, {WidenInt8Pair<BFloat16>(a.x), a.y}, *sums);
          **sums = RoughQuotient(1, RoughRoot(**sums));
        }
        }
    """)
    flags = ["-std=c++20", "-arch=sm_80", "-cubin", "-DJAXREDUCE_JITTER", f"-I{ROOT}/cpp"]
    result = subprocess.run(["nvcc", *flags, source], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "kernels.cubin").read_bytes().count(b".text._ZN9jaxreduce") >= 4
