"""Decides between the native kernels and XLA.

The decision depends only on the program and the mesh, so all ranks come to the same one.
"""

import dataclasses
import itertools
import warnings
from typing import Any

from jax.interpreters import mlir
from jax.sharding import Mesh

from jaxreduce._src import backends
from jaxreduce._src.groups import Groups
from jaxreduce._src.options import NATIVE_DTYPES, Options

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


def choose(ctx: mlir.LoweringRuleContext, groups: Groups, options: Options) -> Native | Fallback:
    """The choice for a call, as far as it doesn't depend on the operands."""
    if options.implementation == "xla":
        return Fallback("implementation='xla' was given")
    platform, *others = ctx.platforms or ctx.module_context.platforms
    if others:
        return Fallback("the program is lowered for several platforms")
    if not backends.has_kernels(platform):
        return Fallback(f"there are no kernels for the platform {platform}")
    context: Any = ctx.module_context.axis_context
    mesh = getattr(context, "mesh", None)
    if not isinstance(mesh, Mesh):
        return Fallback(
            "the mesh is abstract or the shard_map is nested, and no jax.set_mesh gives its devices"
        )
    automatic = [a for a, size in mesh.shape.items() if size > 1 and a not in context.manual_axes]
    if automatic:
        return Fallback(f"the shard_map is not manual over the axes {automatic}")
    for size in groups.sizes:
        if not 2 <= size <= MAX_RANKS:
            return Fallback(f"the kernels take groups of 2 to {MAX_RANKS} ranks, not {size}")
    return choose_for_devices(platform, groups.devices(mesh), options)


def choose_for_devices(
    platform: str, groups: list[list[Any]], options: Options
) -> Native | Fallback:
    devices = [device for group in groups for device in group]
    if any(device.process_index != device.client.process_index() for device in devices):
        return Fallback("the mesh spans several processes")
    if (devices[0].platform == "cpu") != (platform == "cpu"):
        return Fallback(f"the mesh's devices are not {platform} devices")
    try:
        backend = backends.load(platform)
    except backends.UnavailableError as error:
        return Fallback(str(error), surprising=True)
    ordinals = [[device.local_hardware_id for device in group] for group in groups]
    for group in ordinals if platform == "cuda" else ():
        try:
            links = {backend.connect(*pair) for pair in itertools.permutations(group, 2)}
        except RuntimeError as error:
            return Fallback(str(error).removeprefix("jaxreduce: "), surprising=True)
        if "pcie" in links and len(group) > 2 and options.implementation != "native":
            return Fallback("more than two GPUs are joined only by PCIe")
    return Native(platform, ordinals)


def for_operand(
    choice: Native | Fallback, x: Any, options: Options, *, adds: bool
) -> Native | None:
    """The choice for one operand; None is XLA. Raises or warns about a fallback where it must."""
    if isinstance(choice, Native) and adds and x.dtype not in NATIVE_DTYPES:
        choice = Fallback(f"the kernels add float32, float16 and bfloat16, not {x.dtype}")
    if not all(isinstance(length, int) for length in x.shape):
        choice = Fallback(f"the shape {x.shape} is symbolic")
    return accept(choice, options)


def accept(choice: Native | Fallback, options: Options) -> Native | None:
    if isinstance(choice, Native):
        return choice
    if options.implementation == "native":
        raise ValueError(
            f"jaxreduce: implementation='native' can't be used here, because {choice.reason}. "
            "Change that, or pass implementation=None to fall back to XLA."
        )
    if choice.surprising:
        warnings.warn(f"jaxreduce falls back to XLA: {choice.reason}.", RuntimeWarning, 1)
    return None
