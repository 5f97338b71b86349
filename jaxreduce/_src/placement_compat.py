"""Reads and lifts `compute_on`, which JAX keeps in a private setting, also while it lowers."""

import contextlib
from collections.abc import Iterator
from typing import Any

from jaxreduce._src.compat import _private

ON_HOST = "it is under compute_on('device_host')"


def is_on_host() -> bool:
    return _setting().value == "device_host"


def is_on_chosen_stream() -> bool:
    return (_setting().value or "").startswith("gpu_stream:")


@contextlib.contextmanager
def unplaced() -> Iterator[None]:
    """What is traced in here runs wherever its caller does."""
    outer = _setting().swap_local(None)
    try:
        yield
    finally:
        _setting().set_local(outer)


@_private
def _setting() -> Any:
    from jax._src import config

    return config.compute_on_context_manager
