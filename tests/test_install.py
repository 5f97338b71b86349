"""Which compiler a build takes, on machines with a fake driver and fake toolkits."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path

import driver
import nvcc
import pytest

ROOT = Path(__file__).parent.parent
WHEELS = ["cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm"]
FETCH = [f"nvidia-{name}==13.0.*" for name in WHEELS]

# Without FAKE_CUDA it refuses as a toolkit's stub does, which counts as no driver.
DRIVER = """
#include <stdlib.h>
static int setting(const char* name) { return getenv(name) ? atoi(getenv(name)) : 0; }
int cuDriverGetVersion(int* version) { return (*version = setting("FAKE_CUDA")) ? 0 : 34; }
int cuInit(int flags) { return setting("FAKE_GPU") ? 0 : 100; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* gpu, int ordinal) { *gpu = ordinal; return 0; }
int cuDeviceGetAttribute(int* value, int attribute, int gpu) {
  *value = attribute == 75 ? setting("FAKE_GPU") / 10 : setting("FAKE_GPU") % 10;
  return 0;
}
"""


def program(path, output):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{output}'\n")
    path.chmod(0o755)
    return str(path)


class Machine:
    def __init__(self, folder, monkeypatch):
        self.folder, self.setenv = folder, monkeypatch.setenv

    def add_driver(self, cuda, gpu=90):
        major, minor = map(int, cuda.split("."))
        self.setenv("FAKE_CUDA", str(1000 * major + 10 * minor))
        self.setenv("FAKE_GPU", str(gpu))

    def add_nvcc(self, version, folder="bin"):
        return program(self.folder / folder / "nvcc", f"tools, release {version}, V{version}.1")

    def add_wheels(self, version, names=WHEELS):
        for name in names:
            info = self.folder / "site" / f"nvidia_{name.replace('-', '_')}-{version}.1.dist-info"
            info.mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: nvidia-{name}\nVersion: {version}.1\n")
        return self.add_nvcc(version, "site/nvidia/cu13/bin")


def fetches(mode="AUTO", named=""):
    return nvcc.requirements(nvcc.parse_mode(mode), named)


def compiler(mode="AUTO", named=""):
    chosen = nvcc.choose(nvcc.parse_mode(mode), named)
    return chosen and chosen.path


def refusal(mode="AUTO", named=""):
    with pytest.raises(nvcc.NoNvccError) as error:
        compiler(mode, named)
    return str(error.value)


@pytest.fixture(scope="module")
def fake_driver(tmp_path_factory):
    library = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    command = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", library]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return library


@pytest.fixture
def machine(tmp_path, fake_driver, monkeypatch):
    def distribution(name):
        for found in metadata.distributions(name=name, path=[str(tmp_path / "site")]):
            return found
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(nvcc, "distribution", distribution)
    monkeypatch.setattr(driver, "_LIBRARY", str(fake_driver))
    monkeypatch.setenv(
        "LD_LIBRARY_PATH", str(fake_driver.parent), prepend=":"
    )  # for CMake's Python
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    for name in ("CUDACXX", "CUDA_PATH", "CMAKE_ARGS"):
        monkeypatch.delenv(name, raising=False)
    return Machine(tmp_path, monkeypatch)


def test_without_a_driver_or_nvcc_the_build_is_for_cpus(machine):
    machine.add_wheels("13.0")
    assert (fetches(), compiler()) == ([], None)


@pytest.mark.parametrize(
    ("cuda", "toolkit", "mode"),
    [
        ("13.0", None, "AUTO"),
        ("13.2", "11.8", "AUTO"),
        ("13.1", "14.0", "AUTO"),
        (None, None, "ON"),
    ],
)
def test_a_missing_or_unfit_nvcc_is_fetched(machine, cuda, toolkit, mode):
    if cuda:
        machine.add_driver(cuda)
    if toolkit:
        machine.add_nvcc(toolkit)
    assert fetches(mode) == FETCH
    assert "--no-build-isolation" in refusal(mode)
    fetched = machine.add_wheels("13.0")
    assert compiler(mode) == fetched


@pytest.mark.parametrize(
    ("cuda", "toolkit", "mode"),
    [
        (None, "13.0", "AUTO"),
        ("13.0", "12.3", "AUTO"),
        ("12.2", "12.9", "AUTO"),
        ("12.4", "13.0", "1"),
    ],
)
def test_a_toolkit_comes_before_the_wheels(machine, cuda, toolkit, mode):
    if cuda:
        machine.add_driver(cuda)
    machine.add_wheels("13.0")
    path = machine.add_nvcc(toolkit)
    assert (fetches(mode), compiler(mode)) == ([], path)


@pytest.mark.parametrize(
    ("cuda", "toolkit", "mode", "words"),
    [
        ("12.8", None, "AUTO", ["no nvcc", "supports CUDA 12.8", "make wheel", "580", "=OFF"]),
        ("12.8", None, "ON", ["no nvcc", "CUDA 12 toolkit"]),
        ("12.8", "13.0", "AUTO", ["CUDA 13.0, too new"]),
        ("12.2", "12.2", "AUTO", ["CUDA 12.2, which is too old", "nvcc 12.3 or later"]),
        ("11.8", "12.4", "AUTO", ["too new", "Update the driver"]),
    ],
)
def test_a_driver_before_580_needs_a_toolkit_that_suits_it(machine, cuda, toolkit, mode, words):
    machine.add_driver(cuda)
    machine.add_wheels("13.0")
    if toolkit:
        machine.add_nvcc(toolkit)
    assert fetches(mode) == []
    advice = refusal(mode)
    assert [word for word in words if word not in advice] == []


def test_a_driver_whose_library_does_not_load_still_gets_kernels(machine):
    program(machine.folder / "bin/nvidia-smi", "")
    assert fetches() == FETCH


def test_off_fetches_nothing(machine):
    machine.add_driver("13.0")
    assert (fetches("off"), compiler("FALSE")) == ([], None)


def test_an_unknown_mode_is_refused():
    with pytest.raises(SystemExit, match="AUTO, ON or OFF, not 'OF'"):
        nvcc.parse_mode("OF")


def test_the_wheels_must_be_complete_and_of_one_release(machine):
    machine.add_driver("13.0")
    machine.add_wheels("13.2", WHEELS[:-1])
    assert "pip install 'nvidia-cuda-nvcc==13.0.*'" in refusal()
    machine.add_wheels("13.0", WHEELS[-1:])
    assert "pip install 'nvidia-cuda-nvcc==13.0.*'" in refusal()


def test_a_named_compiler_is_never_replaced(machine):
    machine.add_driver("13.0")
    machine.add_nvcc("13.0")
    machine.add_wheels("13.0")
    named = machine.add_nvcc("12.8", "named")
    assert compiler(named=f"{named} -ccbin g++-12") == named
    assert fetches(named="/missing/nvcc") == []
    assert "/missing/nvcc does not run" in refusal(named="/missing/nvcc")


def test_cuda_path_names_a_toolkit(machine):
    machine.setenv("CUDA_PATH", str(machine.folder / "toolkit"))
    path = machine.add_nvcc("12.8", "toolkit/bin")
    assert compiler() == path


@pytest.mark.parametrize(
    ("toolkit", "gpu", "extra"), [("13.1", 120, ["120-real"]), ("13.0", 120, []), ("13.1", 90, [])]
)
def test_no_gpu_depends_on_ptx_that_is_newer_than_the_driver(machine, toolkit, gpu, extra):
    machine.add_driver("13.0", gpu)
    machine.add_nvcc(toolkit)
    assert nvcc.extra_architectures(nvcc.choose("AUTO", "")) == extra


def test_the_backend_asks_pip_for_the_wheels(machine, monkeypatch):
    pytest.importorskip("scikit_build_core")
    import backend

    monkeypatch.chdir(ROOT)
    machine.setenv("CMAKE_EXECUTABLE", "cmake")  # so that these two are not asked for
    machine.setenv("CMAKE_MAKE_PROGRAM", "make")
    machine.add_driver("13.0")
    for_wheel = backend.get_requires_for_build_wheel
    assert for_wheel() == backend.get_requires_for_build_editable() == FETCH
    assert backend.get_requires_for_build_sdist() == []
    assert for_wheel({"cmake.define.JAXREDUCE_CUDA": "OFF"}) == []
    assert for_wheel({"cmake.args": ["-DJAXREDUCE_CUDA:BOOL=0", "-DOTHER=1"]}) == []
    assert for_wheel({"cmake.define.CMAKE_CUDA_COMPILER": "/opt/nvcc"}) == []
    machine.setenv("CMAKE_ARGS", "-DJAXREDUCE_CUDA=OFF -DOTHER=1")
    assert for_wheel() == []


def test_cmake_stops_with_the_advice(machine):
    cmake = Path(pytest.importorskip("cmake").CMAKE_BIN_DIR) / "cmake"
    machine.add_driver("12.4")
    defines = [f"-DPython_EXECUTABLE={sys.executable}", "-DJAXREDUCE_CUDA=AUTO"]
    command = [cmake, *defines, "-P", ROOT / "cmake/nvcc.cmake"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode != 0 and "Run `make wheel`" in result.stderr
