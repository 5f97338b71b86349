"""What a program is lowered for."""

import dataclasses
from collections.abc import Hashable
from typing import Any

from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh


@dataclasses.dataclass(frozen=True)
class LoweringContext:
    platforms: tuple[str, ...]
    device_count: int
    has_devices: bool = True  # False if a program for several devices doesn't know which
    mesh: Mesh | AbstractMesh | None = None  # of the enclosing shard_map
    manual_axes: frozenset[Hashable] = frozenset()
    program: str = ""  # the name of the jitted function

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> "LoweringContext":
        platforms = tuple(ctx.platforms or ctx.module_context.platforms)
        axes: Any = ctx.module_context.axis_context
        program = str(ctx.module_context.module.operation.attributes["sym_name"])
        if hasattr(axes, "mesh"):
            return cls(platforms, 1, program=program).within(axes.mesh, axes.manual_axes)
        has_devices = axes.device_assignment is not None
        return cls(platforms, axes.num_devices, has_devices, program=program)

    def within(
        self, mesh: Mesh | AbstractMesh, manual_axes: frozenset[Hashable]
    ) -> "LoweringContext":
        """Inside a `shard_map`."""
        return dataclasses.replace(
            self,
            device_count=mesh.size,
            has_devices=isinstance(mesh, Mesh),
            mesh=mesh,
            manual_axes=self.manual_axes | frozenset(manual_axes),
        )

    @property
    def automatic_axes(self) -> list[Hashable]:
        """Those along which the `shard_map` leaves the sharding to JAX or XLA."""
        shape = self.mesh.shape if self.mesh else {}
        return [axis for axis, size in shape.items() if size > 1 and axis not in self.manual_axes]

    @property
    def partitions(self) -> bool:
        """Whether an operand may be spread over several devices."""
        return bool(self.automatic_axes) if self.mesh else self.device_count > 1
