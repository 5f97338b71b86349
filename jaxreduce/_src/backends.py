"""Loads the extension modules and registers their handlers with XLA."""

import importlib
import importlib.util
import threading
from types import ModuleType

import jax

# By JAX's name for a platform: our module, and XLA's name for the platform.
_BACKENDS = {"cpu": ("_cpu", "cpu"), "cuda": ("_cuda", "CUDA")}

_lock = threading.Lock()
_loaded: dict[str, ModuleType] = {}


class UnavailableError(Exception):
    """A platform's native kernels should be here, and can't be used."""


def has_kernels(platform: str) -> bool:
    return platform in _BACKENDS


def load(platform: str) -> ModuleType:
    """The platform's module, ready for use. JAX must have started that platform already."""
    with _lock:
        if platform not in _loaded:
            name, xla_platform = _BACKENDS[platform]
            module = _import(name)
            jax.ffi.register_ffi_type(f"jaxreduce_{platform}_site", module.site_type, xla_platform)
            for target, stages in module.targets.items():
                jax.ffi.register_ffi_target(target, stages, xla_platform)
            _loaded[platform] = module
        return _loaded[platform]


def _import(name: str) -> ModuleType:
    path = f"jaxreduce._src.{name}"
    if importlib.util.find_spec(path) is None:
        advice = (
            "Install jaxreduce again with nvcc on the PATH"
            if name == "_cuda"
            else "Install jaxreduce with pip, and don't import it from an unbuilt checkout"
        )
        raise UnavailableError(f"the extension {path} was not built. {advice}")
    try:
        return importlib.import_module(path)
    except ImportError as error:
        raise UnavailableError(f"the extension {path} failed to load: {error}") from error


def check() -> None:
    """Raises a `RuntimeError` that names the rank at fault if any group has failed.

    A GPU kernel that gives up on a peer can only return NaN; the group's next run raises. Call
    this once the last results are ready, to hear of a failure without running again.
    """
    for module in list(_loaded.values()):
        module.check()
