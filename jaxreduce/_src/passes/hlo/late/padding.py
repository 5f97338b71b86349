"""Finds the dimensions that XLA will pad, because their number of shards does not divide them.

Padding can hold any value, even NaN, and a lossy codec would spread that over the real values in
its block. A partitioned program no longer shows it, so this propagates the shardings as XLA will.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.mlir import ir, passmanager
from jax.extend.mlir.dialects import sdy


class Padding(NamedTuple):
    """Some that a program may have. With the defaults, it may be in any array."""

    reason: str
    advice: str
    shard: int = 1  # a rank's length of the padded dimension
    largest: float = math.inf  # the size of the largest array that could hold it

    def may_be_in(self, size: int) -> bool:
        """Of a rank's array of this many values. XLA may have flattened it, or joined a few."""
        return size % self.shard == 0 and size <= self.largest


def find(module: ir.Module, options: Any) -> list[Padding]:
    if not options.executable_build_options.use_shardy_partitioner:
        return [Padding("GSPMD may pad any array", "Turn jax_use_shardy_partitioner on")]
    with module.context:
        program = module.operation.clone()
        try:
            passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(program)
            return sorted(set(_paddings_in(program)))
        except ir.MLIRError as error:
            return [Padding("XLA may pad any array", f"Shardy's propagation failed: {error}")]
        finally:
            program.erase()


def _paddings_in(program: Any) -> Iterator[Padding]:
    meshes: dict[str, dict[str, int]] = {}
    types: set[Any] = set()
    arrays: set[tuple[Any, Any]] = set()  # of a type and a sharding

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        types.update(operation.results.types)
        if operation.name == "sdy.mesh":
            axes = map(sdy.MeshAxisAttr, sdy.MeshAttr(attributes["mesh"]).axes)
            meshes[attributes["sym_name"].value] = {axis.name: axis.size for axis in axes}
        elif operation.name in ("sdy.reshard", "sdy.sharding_constraint"):
            arrays.add((operation.result.type, attributes["sharding"]))
        elif "sdy.sharding" in attributes:
            shardings = sdy.TensorShardingPerValueAttr(attributes["sdy.sharding"]).shardings
            arrays.update(zip(operation.results.types, shardings, strict=False))
        return ir.WalkResult.ADVANCE

    program.walk(visit)
    shapes = [x.shape for x in types if isinstance(x, ir.RankedTensorType)]
    for array, attribute in arrays:
        sharding = sdy.TensorShardingAttr(attribute)
        for d, dimension in enumerate(map(sdy.DimensionShardingAttr, sharding.dimension_shardings)):
            mesh = meshes[ir.FlatSymbolRefAttr(sharding.mesh_or_ref).value]
            shards = math.prod(_size(sdy.AxisRefAttr(axis), mesh) for axis in dimension.axes)
            # A shard of one entry is all real or all padding, so the two share no block.
            if (length := array.shape[d]) % shards and length > shards:
                yield Padding(
                    f"XLA pads a dimension of {length} to cut it into {shards} shards",
                    f"Use a multiple of {shards}",
                    math.ceil(length / shards),
                    shards * max(math.prod(shape) for shape in shapes if length in shape),
                )


def _size(axis: Any, mesh: dict[str, int]) -> int:
    part = axis.sub_axis_info
    return mesh[axis.name] if part is None else sdy.SubAxisInfoAttr(part).size
