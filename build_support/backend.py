"""scikit-build-core's backend, which also asks for nvcc's wheels where the build needs them.

Its own plugins can add requirements too, but they cannot see JAXREDUCE_CUDA=OFF.
"""

import os
import re
from typing import Any

import nvcc
from scikit_build_core import build

Settings = dict[str, Any] | None

build_sdist = build.build_sdist
build_wheel = build.build_wheel
build_editable = build.build_editable
get_requires_for_build_sdist = build.get_requires_for_build_sdist
prepare_metadata_for_build_wheel = build.prepare_metadata_for_build_wheel
prepare_metadata_for_build_editable = build.prepare_metadata_for_build_editable


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_wheel(config_settings) + _compiler(config_settings)


def get_requires_for_build_editable(config_settings: Settings = None) -> list[str]:
    return build.get_requires_for_build_editable(config_settings) + _compiler(config_settings)


def _compiler(settings: Settings) -> list[str]:
    mode = nvcc.parse_mode(_defined("JAXREDUCE_CUDA", settings, "AUTO"))
    named = _defined("CMAKE_CUDA_COMPILER", settings, os.environ.get("CUDACXX", ""))
    return nvcc.requirements(mode, named)


def _defined(variable: str, settings: Settings, default: str) -> str:
    """The value that CMake will get, from pip's -C options or from the environment."""
    places = [f"{key}={value}" for key, value in (settings or {}).items()]
    for name in ("SKBUILD_CMAKE_DEFINE", "SKBUILD_CMAKE_ARGS", "CMAKE_ARGS"):
        places.append(os.environ.get(name, ""))
    values = re.findall(rf"""{variable}(?::\w+)?=[\['"]*([^\s;'"]*)""", " ".join(places))
    return values[-1] if values else default
