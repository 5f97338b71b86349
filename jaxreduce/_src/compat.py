"""All that we take from JAX's private modules."""

from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np
from jax._src import config, core, dispatch
from jax._src.lib import xla_client
from jax.extend.core import Primitive


def require_devices_during_lowering(primitive: Primitive) -> None:
    """Without this, a permuted mesh under `jax.set_mesh` reuses the lowering of the last one."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def accept_unreduced_operands(primitive: Any) -> None:
    """From jax 0.12, unreduced values are rewritten to varying ones before a program is lowered."""

    def rewrite(*xs: Any, **params: Any) -> list[Any]:
        avals: list[Any] = [jax.typeof(x) for x in xs]
        results, _ = primitive.abstract_eval(*avals, **params)
        lowered = [aval.lower_val(x)[0] for aval, x in zip(avals, xs, strict=True)]
        ys = primitive.bind(*lowered, **params)
        return [aval.raise_val(y) for aval, y in zip(results, ys, strict=True)]

    primitive.is_high = lambda *avals, **_: any(aval.is_high for aval in avals)
    primitive.to_lojax = rewrite


def whole_along_last(sharding: Any, ndim: int) -> Any:
    """XLA's own `sharding`, without its division of the last dimension."""
    hlo = sharding._to_xla_hlo_sharding(ndim)
    if hlo.is_replicated() or (tiles := hlo.tile_assignment_dimensions())[ndim - 1] == 1:
        return sharding
    devices = np.array(hlo.tile_assignment_devices()).reshape(*tiles[: ndim - 1], 1, -1)
    copies = [xla_client.OpSharding.Type.REPLICATED]
    whole = xla_client.HloSharding.subgroup_with_device_ordering(devices, copies)
    return type(sharding)(sharding._device_assignment, whole)


def checks_vma() -> bool:
    """Whether the enclosing `shard_map` tracks the axes that values vary over."""
    return config._check_vma.value


def unchecked_vma() -> AbstractContextManager[Any]:
    return config._check_vma(False)


def types_omit_axes_of_size_one() -> bool:
    return config.remove_size_one_mesh_axis_from_type.value


def unchecked_gather_stays_invarying() -> bool:
    """Whether `lax.all_gather(to="invarying")` keeps its own gradient under check_vma=False."""
    return jax.__version_info__ < (0, 12)


def is_bound(axis: Hashable) -> bool:
    return core.get_axis_env().axis_exists(axis)


def axis_effects(axes: Iterable[Hashable]) -> set[Any]:
    """Tells JAX that an operation depends on these axes, even if its operands don't."""
    return {core.NamedAxisEffect(axis) for axis in axes}
