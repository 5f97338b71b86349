"""Asks the machine's NVIDIA driver what it can run."""

import ctypes
import shutil

Version = tuple[int, int]

_LIBRARY = "libcuda.so.1"
_MAJOR, _MINOR = 75, 76  # the attributes that make up a GPU's compute capability


def is_installed() -> bool:
    # A build can lack the LD_LIBRARY_PATH that the user's programs get, as under sudo.
    return cuda_version() is not None or shutil.which("nvidia-smi") is not None


def cuda_version() -> Version | None:
    """The latest CUDA that the driver supports, if it can be asked."""
    try:
        driver = ctypes.CDLL(_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    if driver.cuDriverGetVersion(ctypes.byref(version)) != 0:  # a toolkit's stub refuses
        return None
    return version.value // 1000, version.value % 1000 // 10


def architectures() -> set[int]:
    """Those of the machine's GPUs, such as 90. `cuda_version` must have found a driver."""
    driver = ctypes.CDLL(_LIBRARY)
    count = ctypes.c_int()
    if driver.cuInit(0) != 0 or driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
        return set()

    def read(attribute: int, ordinal: int) -> int:
        gpu, value = ctypes.c_int(), ctypes.c_int()
        driver.cuDeviceGet(ctypes.byref(gpu), ordinal)
        driver.cuDeviceGetAttribute(ctypes.byref(value), attribute, gpu)
        return value.value

    return {10 * read(_MAJOR, ordinal) + read(_MINOR, ordinal) for ordinal in range(count.value)}
