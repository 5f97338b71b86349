"""Decides whether a build has CUDA kernels, and which nvcc compiles them.

The decision is made twice. First `requirements` names the wheels to fetch, for pip or make. Then
`choose` gives CMake the compiler, or says why there is none.
"""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass
from importlib.metadata import PackageNotFoundError, distribution

import driver
from driver import Version

OLDEST = (12, 3)
# Every driver for CUDA 13 runs this release's code. NVIDIA's wheels for CUDA 12 hold no nvcc.
FETCHED = (13, 0)
WHEELS = [
    f"nvidia-{name}" for name in ("cuda-nvcc", "cuda-crt", "cuda-runtime", "cuda-cccl", "nvvm")
]
REQUIREMENTS = [f"{wheel}=={FETCHED[0]}.{FETCHED[1]}.*" for wheel in WHEELS]

MODES = {
    "AUTO": "AUTO",
    **dict.fromkeys(["ON", "TRUE", "YES", "Y", "1"], "ON"),
    **dict.fromkeys(["OFF", "FALSE", "NO", "N", "0", ""], "OFF"),
}


class NoNvccError(Exception):
    """The build should have CUDA kernels, and cannot compile them."""


@dataclass(frozen=True)
class Nvcc:
    path: str
    version: Version


def requirements(mode: str, named: str) -> list[str]:
    """The wheels that the build needs. `named` is the compiler that the user asked for, if any."""
    if named or not _wants_kernels(mode, named) or not _driver_runs(FETCHED):
        return []
    try:
        _from_toolkit(mode, named)
    except NoNvccError:
        return REQUIREMENTS
    return []


def choose(mode: str, named: str) -> Nvcc | None:
    """None for a build without CUDA kernels."""
    if not _wants_kernels(mode, named):
        return None
    try:
        return _from_toolkit(mode, named)
    except NoNvccError as error:
        if not named and (nvcc := _from_wheels()):
            return nvcc
        raise NoNvccError(_explain(error, named)) from None


def extra_architectures(nvcc: Nvcc) -> list[str]:
    """The GPUs here that would rely on PTX, if the driver is too old to compile this nvcc's."""
    supported = driver.cuda_version()
    if supported is None or nvcc.version <= supported:
        return []
    return [f"{number}-real" for number in sorted(driver.architectures()) if number >= 100]


def parse_mode(value: str) -> str:
    if value.upper() not in MODES:
        sys.exit(f"JAXREDUCE_CUDA must be AUTO, ON or OFF, not {value!r}")
    return MODES[value.upper()]


def _wants_kernels(mode: str, named: str) -> bool:
    if mode == "AUTO":
        return bool(named or _search()) or driver.is_installed()
    return mode == "ON"


def _driver_runs(version: Version) -> bool:
    supported = driver.cuda_version()
    return supported is None or version[0] <= supported[0]


def _search() -> str | None:
    toolkit = os.environ.get("CUDA_PATH")
    return shutil.which("nvcc") or (shutil.which(f"{toolkit}/bin/nvcc") if toolkit else None)


def _from_toolkit(mode: str, named: str) -> Nvcc:
    # CUDACXX may hold flags after the program.
    path = (shutil.which(named) or shlex.split(named)[0]) if named else _search()
    if path is None:
        raise NoNvccError("there is no nvcc on the PATH")
    nvcc = _identify(path)
    if nvcc.version < OLDEST:
        raise NoNvccError(f"{path} is from CUDA {_dotted(nvcc.version)}, which is too old")
    if mode == "AUTO" and not _driver_runs(nvcc.version):  # ON may be a build for other machines
        raise NoNvccError(f"{path} is from CUDA {_dotted(nvcc.version)}, too new for the driver")
    return nvcc


def _from_wheels() -> Nvcc | None:
    try:
        wheels = [distribution(name) for name in WHEELS]
    except PackageNotFoundError:
        return None
    # jax[cuda13] installs some of them, from any release.
    if len({tuple(wheel.version.split(".")[:2]) for wheel in wheels}) > 1:
        return None
    nvcc = _identify(str(wheels[0].locate_file(f"nvidia/cu{FETCHED[0]}/bin/nvcc")))
    return nvcc if _driver_runs(nvcc.version) else None


def _identify(path: str) -> Nvcc:
    try:
        printed = subprocess.check_output([path, "--version"], text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise NoNvccError(f"{path} does not run ({error})") from None
    if not (release := re.search(r"release (\d+)\.(\d+)", printed)):
        raise NoNvccError(f"{path} is not nvcc")
    return Nvcc(path, (int(release[1]), int(release[2])))


def _explain(problem: NoNvccError, named: str) -> str:
    supported = driver.cuda_version()
    toolkit = f"Put nvcc {_dotted(OLDEST)} or later on the PATH"
    update = f"Update the driver to 580 or later, for which pip can fetch nvcc {FETCHED[0]}."
    if supported and supported[0] < OLDEST[0]:
        cures = [update]
    elif not _driver_runs(FETCHED):
        cures = [
            f"{toolkit}, from a CUDA 12 toolkit. Look in /usr/local/cuda/bin.",
            "Run `make wheel`, which fetches nvcc 12, and install the wheel in dist/.",
            update,
        ]
    elif named:
        cures = ["Let the build find or fetch nvcc."]
    else:
        cures = [
            "Let pip fetch nvcc, by leaving out --no-build-isolation.",
            f"Install it first: pip install {shlex.join(REQUIREMENTS)}",
            f"{toolkit}.",
        ]
    cures.append("Pass -Ccmake.define.JAXREDUCE_CUDA=OFF to pip, for CPU devices alone.")

    lines = [f"jaxreduce can't build its CUDA kernels: {problem}."]
    if supported:
        lines.append(f"The NVIDIA driver supports CUDA {_dotted(supported)}.")
    if named:
        lines.append("CUDACXX or CMAKE_CUDA_COMPILER chose that compiler, so change or unset it.")
    return "\n".join([*lines, "Do one of these:", *(f"- {cure}" for cure in cures)])


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", choices=["requirements", "choose"])
    parser.add_argument("--mode", type=parse_mode, default="AUTO", help="JAXREDUCE_CUDA")
    parser.add_argument("--named", default=os.environ.get("CUDACXX", ""), help="the user's nvcc")
    args = parser.parse_args()
    try:
        if args.question == "requirements":
            print(*requirements(args.mode, args.named), sep="\n")
        elif nvcc := choose(args.mode, args.named):
            print(nvcc.path, *extra_architectures(nvcc), sep=";")  # a list, to CMake
    except NoNvccError as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
