"""Loads the extension modules and registers their handlers with XLA."""

import contextlib
import importlib
import importlib.util
import itertools
import threading
from typing import Any, cast

import jax

from jaxreduce._src import compat
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.core.topology import Device, Gpu, Topology
from jaxreduce._src.runtime import cpu_threads, gpus, peer_access, peer_info
from jaxreduce._src.runtime.extension import Extension, GpuExtension
from jaxreduce._src.version import __version__

_lock = threading.Lock()
_loaded: dict[str, Extension] = {}
_started: set[str] = set()
_gpus: dict[int, Gpu] = {}  # by device id


class UnavailableError(Exception):
    """A platform should have native kernels, and they cannot be used."""


def platform_of(client: Any) -> str:
    is_cuda = client.platform == "gpu" and "cuda" in client.platform_version.lower()
    return "cuda" if is_cuda else client.platform


def loaded() -> dict[str, Extension]:
    return dict(_loaded)


def load(platform: str) -> Extension:
    """The platform's module, ready for use. JAX must have started that platform already."""
    with _lock:
        if platform not in _loaded:
            module, xla_name = import_module(platform), PLATFORMS[platform].xla_name
            jax.ffi.register_ffi_type(f"jaxreduce_{platform}_site", module.call_site_type, xla_name)
            if PLATFORMS[platform].has_communicators:
                run_type = cast(GpuExtension, module).run_type
                jax.ffi.register_ffi_type(f"jaxreduce_{platform}_run", run_type, xla_name)
            for target, stages in module.targets.items():
                jax.ffi.register_ffi_target(target, stages, xla_name)
            module.set_version(__version__)
            _loaded[platform] = module
        return _loaded[platform]


def load_gpu(platform: str) -> GpuExtension:
    assert PLATFORMS[platform].has_communicators
    return cast(GpuExtension, load(platform))


def import_module(platform: str) -> Extension:
    path = f"jaxreduce._src.{PLATFORMS[platform].extension}"
    if importlib.util.find_spec(path) is None:
        advice = (
            "On this machine, run `pip install --force-reinstall --no-deps .` in jaxreduce's "
            "checkout, which fetches nvcc or says how to get it (docs/start/installing.md)"
            if platform == "cuda"
            else "Install jaxreduce with pip, and don't import it from an unbuilt checkout"
        )
        raise UnavailableError(f"the extension {path} was not built. {advice}")
    try:
        return importlib.import_module(path)
    except ImportError as error:
        raise UnavailableError(f"the extension {path} failed to load: {error}") from error


def local_gpus(platform: str, devices: list[int]) -> dict[int, Gpu]:
    """The GPUs behind some of this process's devices. A platform of CPUs has none."""
    if not PLATFORMS[platform].has_communicators:
        return {}
    for device in devices:
        if device not in _gpus:
            _gpus[device] = gpus.describe(load_gpu(platform), device)
    return {device: _gpus[device] for device in devices}


def ensure_started(client: Any) -> None:
    """Does the work of the hook below, if that could not."""
    if platform_of(client) not in _started:
        _start(client)


def _try_to_start(client: Any) -> None:
    """No fault may stop JAX's start. The first call of ours meets it again."""
    with contextlib.suppress(Exception):
        _start(client)


def _start(client: Any) -> None:
    if (platform := platform_of(client)) not in PLATFORMS:
        return
    # XLA's CPU runtime takes a device's id for its ordinal.
    ordinals = {
        d.id: d.id if platform == "cpu" else d.local_hardware_id for d in client.local_devices()
    }
    found, load_error = {}, None
    try:
        load(platform).set_devices(ordinals, {d.id: d.process_index for d in client.devices()})
        _limit_peer_access(platform, list(ordinals))
        if peer_info.has_peers():
            found = local_gpus(platform, list(ordinals))
    except (UnavailableError, RuntimeError) as error:  # raised again if a call needs the kernels
        load_error = str(error).removeprefix("jaxreduce: ")
    peer_info.publish(platform, client.process_index(), load_error, found)
    _started.add(platform)


def _limit_peer_access(platform: str, devices: list[int]) -> None:
    """For stored programs, which connect their devices without any selection."""
    if limit := peer_access.limit():
        own = {device: Device(gpu=gpu) for device, gpu in local_gpus(platform, devices).items()}
        topology = Topology(platform, own, peer_limit=limit)
        for source, target in itertools.permutations(own, 2):
            if reason := topology.why_forbidden(source, target):
                load_gpu(platform).forbid_peer_access(source, target, reason)


# A stored program is loaded without being lowered, so the handlers cannot wait for a lowering.
with contextlib.suppress(compat.IncompatibleJaxError):
    compat.on_every_backend(_try_to_start)
    cpu_threads.pace_programs()
