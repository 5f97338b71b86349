"""Decides between the native kernels and XLA.

The decision depends only on the program and the mesh, so all ranks come to the same one.
"""

import dataclasses
import itertools
import warnings
from typing import Any

from jax.sharding import Mesh

from jaxreduce._src import backends
from jaxreduce._src.groups import Groups
from jaxreduce._src.options import NATIVE_DTYPES, Options
from jaxreduce._src.target import Target

MAX_RANKS = 8


@dataclasses.dataclass(frozen=True)
class Native:
    """Where a native call runs."""

    platform: str
    groups: list[list[int]]  # XLA's device ordinals, in rank order


@dataclasses.dataclass(frozen=True)
class Fallback:
    """Why XLA runs a call."""

    reason: str
    surprising: bool = False  # the call is in range, but something is wrong with the machine
    harmless: bool = False  # there is nothing for a kernel to do


Choice = Native | Fallback


def on_one_device(target: Target, options: Options) -> Choice:
    """The choice for a call that involves no other rank."""
    if options.implementation == "xla":
        return Fallback("implementation='xla' was given")
    platform, *others = target.platforms
    if others:
        return Fallback("the program is lowered for several platforms")
    if not backends.has_kernels(platform):
        return Fallback(f"there are no kernels for the platform {platform}")
    try:
        backends.load(platform)
    except backends.UnavailableError as error:
        return Fallback(str(error), surprising=True)
    return Native(platform, [])


def choose(target: Target, groups: Groups, options: Options) -> Choice:
    """The choice for a collective, as far as it doesn't depend on the operands."""
    alone = on_one_device(target, options)
    if isinstance(alone, Fallback):
        return alone
    if not isinstance(target.mesh, Mesh):
        return Fallback(
            "the mesh is abstract or the shard_map is nested, and no jax.set_mesh gives its devices"
        )
    if target.automatic_axes:
        return Fallback(f"the shard_map is not manual over the axes {target.automatic_axes}")
    for size in groups.sizes:
        if not 2 <= size <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {size}")
    return choose_for_devices(alone.platform, groups.devices(target.mesh), options)


def for_fusion(target: Target, groups: Groups, options: Options) -> Choice:
    """The same for a kernel that also computes, and so needs whole operands and whole groups."""
    return choose(target, groups, options)


def if_proven(choice: Choice, options: Options, feature: str) -> Choice:
    """CUDA code that has run only on the tests' emulator has to be asked for."""
    if isinstance(choice, Native) and choice.platform == "cuda" and not options.implementation:
        return Fallback(
            f"{feature} has not been tested on a GPU; implementation='native' selects it"
        )
    return choice


def choose_for_devices(
    platform: str, groups: list[list[Any]], options: Options
) -> Native | Fallback:
    devices = [device for group in groups for device in group]
    if any(device.process_index != device.client.process_index() for device in devices):
        return Fallback("the mesh spans several processes")
    if (devices[0].platform == "cpu") != (platform == "cpu"):
        return Fallback(f"the mesh's devices are not {platform} devices")
    backend = backends.load(platform)
    ordinals = [[device.local_hardware_id for device in group] for group in groups]
    for group in ordinals if platform == "cuda" else ():
        try:
            links = {backend.connect(*pair) for pair in itertools.permutations(group, 2)}
        except RuntimeError as error:
            return Fallback(str(error).removeprefix("jaxreduce: "), surprising=True)
        if "pcie" in links and len(group) > 2 and options.implementation != "native":
            return Fallback("more than two GPUs are joined only by PCIe")
    return Native(platform, ordinals)


def for_operand(choice: Choice, x: Any, *, adds: bool) -> Choice:
    if isinstance(choice, Native) and adds and x.dtype not in NATIVE_DTYPES:
        return Fallback(f"the kernels add float32, float16 and bfloat16, not {x.dtype}")
    if not all(isinstance(length, int) for length in x.shape):
        return Fallback(f"the shape {x.shape} is symbolic")
    return choice


def accept(choice: Choice, options: Options) -> Native | None:
    """None is XLA. Raises or warns about a fallback where it must."""
    if isinstance(choice, Native):
        return choice
    if options.implementation == "native" and not choice.harmless:
        raise ValueError(
            f"jaxreduce: implementation='native' can't be used here, because {choice.reason}. "
            "Change that, or pass implementation=None to fall back to XLA."
        )
    if choice.surprising:
        warnings.warn(f"jaxreduce falls back to XLA: {choice.reason}.", RuntimeWarning, 1)
    return None
