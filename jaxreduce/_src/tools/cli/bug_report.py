"""The facts about a machine that `doctor --json` adds to its checks."""

import contextlib
import dataclasses
import importlib.metadata
import os
import platform
from typing import Any

import jax

from jaxreduce._src.runtime import backends, discovery, measurements
from jaxreduce._src.version import __version__

_VARIABLES = ("JAXREDUCE_", "JAX_", "XLA_", "NCCL_", "CUDA_")
_PACKAGES = ("jax", "nvidia-", "flax")


def facts() -> dict[str, Any]:
    # Of two copies, Python imports the first.
    installed = {x.name: x.version for x in [*importlib.metadata.distributions()][::-1] if x.name}
    found: dict[str, Any] = {
        "versions": {k: v for k, v in sorted(installed.items()) if k.startswith(_PACKAGES)}
        | {"jaxreduce": __version__, "python": platform.python_version()},
        "system": platform.platform(),
        "variables": {k: v for k, v in sorted(os.environ.items()) if k.startswith(_VARIABLES)},
        "process": jax.process_index(),
        "devices": [
            {"id": d.id, "kind": d.device_kind, "process": d.process_index} for d in jax.devices()
        ],
    }
    # One of the checks reports such an error.
    with contextlib.suppress(backends.UnavailableError, RuntimeError, ValueError):
        found["topology"] = dataclasses.asdict(discovery.topology_of(jax.local_devices()))
    return found | {"measurements": measurements.stored()}
