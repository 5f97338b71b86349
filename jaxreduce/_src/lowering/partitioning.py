"""Runs a collective on each shard, where a `shard_map` leaves some axes to JAX or XLA.

XLA would gather the operands of a custom call, or of anything that flattens them. Sums and gathers
treat all positions alike, so any sharding will do; it is known only once XLA has partitioned.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, AxisType, Mesh

from jaxreduce._src import compat
from jaxreduce._src.core.digests import digest
from jaxreduce._src.core.primitives import Arrays
from jaxreduce._src.version import __version__

_NO_MESH = AbstractMesh((), ())


def described_as(*facts: Any) -> Any:
    """A context for a call of `custom_partitioning`, with all that decides what its callback does.

    The program holds only the callback's address, which Python reuses. Without these facts, the
    persistent compilation cache would take one program for another.
    """
    return set_xla_metadata(jaxreduce=digest(__version__, facts))


def resharded(x: jax.Array, *spec: Any) -> jax.Array:
    """Along the Explicit axes. Without `spec` it is whole there, so JAX lets it take any shape."""
    sharding = jax.typeof(x).sharding
    if not any([*spec, *sharding.spec]):
        return x
    return jax.sharding.reshard(x, sharding.update(spec=jax.P(*spec)))


def spec_of(x: jax.Array) -> tuple[Any, ...]:
    return tuple(jax.typeof(x).sharding.spec)


def on_one_device(
    function: Callable[..., Any], mesh: AbstractMesh = _NO_MESH
) -> Callable[..., Any]:
    """For what a callback runs on a shard. JAX traces that under whatever mesh is current."""

    def traced(*shards: jax.Array) -> Any:
        with jax.sharding.use_abstract_mesh(mesh), compat.checking_vma(False):
            return function(*shards)

    return traced


def map_shards(
    collective: Callable[[Arrays], Arrays],
    xs: Arrays,
    mesh: Mesh,
    *,
    blank_result: Callable[[jax.Array], jax.Array],
    rank_dimensions: tuple[int, int],
    mixes_positions: bool,
) -> Arrays:
    """Calls `collective` on the shards, with all axes manual.

    Args:
      blank_result: an array with the type of an operand's result.
      rank_dimensions: whether the operands and the results have a first dimension for the ranks.
      mixes_positions: whether a result depends on neighbouring values. Such a collective must not
        see the undefined padding of a dimension that is sharded unevenly.
    """
    lead_in, lead_out = rank_dimensions
    manual = mesh.abstract_mesh.update(axis_types=(AxisType.Manual,) * len(mesh.axis_names))

    def partition(_: Any, operands: Any, __: Any) -> Any:
        inputs, outputs = [], []
        for x in operands:
            tiles = compat.tiles(x.sharding, x.ndim)
            uneven = [mixes_positions and n % t != 0 for n, t in zip(x.shape, tiles, strict=True)]
            kept = [None if d < lead_in or uneven[d] else d for d in range(x.ndim)]
            inputs.append(compat.select_dimensions(x.sharding, x.ndim, kept))
            outputs.append(
                compat.select_dimensions(x.sharding, x.ndim, [None] * lead_out + kept[lead_in:])
            )
        # A new function for each of XLA's instructions, or JAX would reuse the first one's trace.
        on_shards = on_one_device(lambda *shards: list(collective(shards)), manual)
        return mesh, on_shards, outputs, tuple(inputs)

    def factors(lead: int, kind: str) -> str:
        return ", ".join(
            " ".join([f"{kind}{i}"] * lead + [f"x{i}_{d}" for d in range(x.ndim - lead_in)])
            for i, x in enumerate(xs)
        )

    # JAX takes only the types from this. It would run it if the mesh left nothing to partition.
    whole = custom_partitioning(lambda *ys: [blank_result(y) for y in ys])
    rule = f"{factors(lead_in, 'from')} -> {factors(lead_out, 'to')}"
    whole.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    return whole(*xs)
