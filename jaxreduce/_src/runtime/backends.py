"""Loads the extension modules and registers their handlers with XLA."""

import importlib
import importlib.util
import threading
from types import ModuleType
from typing import Any

import jax

from jaxreduce._src import compat
from jaxreduce._src.runtime import peer_info

# By JAX's name for a platform: our module, and XLA's name for the platform.
_BACKENDS = {"cpu": ("_cpu", "cpu"), "cuda": ("_cuda", "CUDA")}

_lock = threading.Lock()
_loaded: dict[str, ModuleType] = {}


class UnavailableError(Exception):
    """A platform's native kernels should be here, and can't be used."""


def has_kernels(platform: str) -> bool:
    return platform in _BACKENDS


def platform_of(client: Any) -> str:
    is_cuda = client.platform == "gpu" and "cuda" in client.platform_version.lower()
    return "cuda" if is_cuda else client.platform


def loaded() -> dict[str, ModuleType]:
    return dict(_loaded)


def load(platform: str) -> ModuleType:
    """The platform's module, ready for use. JAX must have started that platform already."""
    with _lock:
        if platform not in _loaded:
            module, xla_platform = import_module(platform), _BACKENDS[platform][1]
            jax.ffi.register_ffi_type(f"jaxreduce_{platform}_site", module.site_type, xla_platform)
            for target, stages in module.targets.items():
                jax.ffi.register_ffi_target(target, stages, xla_platform)
            _loaded[platform] = module
        return _loaded[platform]


def import_module(platform: str) -> ModuleType:
    name = _BACKENDS[platform][0]
    path = f"jaxreduce._src.{name}"
    if importlib.util.find_spec(path) is None:
        advice = (
            "With nvcc on the PATH, run `pip install --force-reinstall --no-deps .` in jaxreduce's "
            "checkout; docs/installing.md shows how to get nvcc from pip"
            if name == "_cuda"
            else "Install jaxreduce with pip, and don't import it from an unbuilt checkout"
        )
        raise UnavailableError(f"the extension {path} was not built. {advice}")
    try:
        return importlib.import_module(path)
    except ImportError as error:
        raise UnavailableError(f"the extension {path} failed to load: {error}") from error


def _start(client: Any) -> None:
    """A program may be loaded without being lowered here, so the handlers can't wait for that."""
    if not has_kernels(platform := platform_of(client)):
        return
    # XLA's CPU runtime takes a device's id for its ordinal.
    ordinals = {
        d.id: d.id if platform == "cpu" else d.local_hardware_id for d in client.local_devices()
    }
    load_error = None
    try:
        load(platform).set_devices(ordinals, {d.id: d.process_index for d in client.devices()})
    except (UnavailableError, RuntimeError) as error:  # raised again if a call needs the kernels
        load_error = str(error)
    peer_info.publish(platform, client.process_index(), load_error)


compat.on_every_backend(_start)
