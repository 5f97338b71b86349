"""Counts the handlers' NVTX ranges, with tests/native/nvtx_recorder.cc in a profiler's place."""

import ctypes
import os
from importlib import resources
from pathlib import Path

import pytest

_FOLDER = os.environ.get("JAXREDUCE_EMULATOR") or resources.files("jaxreduce") / "_bin"
_RECORDER = Path(_FOLDER, "libnvtx_recorder.so")


def install():
    if _RECORDER.exists():
        os.environ.setdefault("NVTX_INJECTION64_PATH", str(_RECORDER))


def count(target):
    """How often this process has run the handler of `jaxreduce_<target>` to its end."""
    if os.environ.get("NVTX_INJECTION64_PATH") != str(_RECORDER):
        pytest.skip("built without JAXREDUCE_NATIVE_TESTS; `make test-gpu` builds with it")
    return ctypes.CDLL(_RECORDER).CountRanges(f"jaxreduce_{target}".encode())
