"""What a program is lowered for."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import AbstractMesh, Mesh

from jaxreduce._src import compat, placement_compat


@dataclasses.dataclass(frozen=True)
class LoweringContext:
    platforms: tuple[str, ...]
    device_count: int
    has_devices: bool = True  # False if a program for several devices doesn't know which
    mesh: Mesh | AbstractMesh | None = None  # of the enclosing shard_map
    manual_axes: frozenset[Hashable] = frozenset()
    program: str = ""  # the name of the jitted function
    is_exported: bool = False
    obstacle: str | None = None  # why no kernel can run where `compute_on` has put the call
    dry_run: bool = False  # only `explain` is asking, so do not wait for other processes

    @classmethod
    def of(cls, ctx: mlir.LoweringRuleContext) -> "LoweringContext":
        platforms = tuple(ctx.platforms or ctx.module_context.platforms)
        facts: dict[str, Any] = {
            "program": compat.program_name(ctx),
            "is_exported": compat.is_exported(ctx),
            "obstacle": None if platforms == ("cpu",) else _why_misplaced(),
        }
        if shard_map := compat.enclosing_shard_map(ctx):
            return cls(platforms, 1, **facts).within(*shard_map)
        return cls(platforms, *compat.program_devices(ctx), **facts)

    def within(
        self, mesh: Mesh | AbstractMesh, manual_axes: frozenset[Hashable]
    ) -> "LoweringContext":
        """The context inside a `shard_map`."""
        return dataclasses.replace(
            self,
            device_count=mesh.size,
            has_devices=isinstance(mesh, Mesh),
            mesh=mesh,
            manual_axes=self.manual_axes | frozenset(manual_axes),
        )

    @property
    def devices(self) -> list[Any]:
        """Those of the mesh, if it has any."""
        return list(self.mesh.devices.flat) if isinstance(self.mesh, Mesh) else []

    @property
    def is_for_gpus(self) -> bool:
        return self.platforms == ("cuda",) and not self.obstacle

    @property
    def origin(self) -> str:
        """What tells this program's calls from another's, for peers in other processes."""
        return self.program if isinstance(self.mesh, Mesh) and self.mesh.is_multi_process else ""

    @property
    def automatic_axes(self) -> list[Hashable]:
        """The axes along which the `shard_map` leaves the sharding to JAX or XLA."""
        shape = self.mesh.shape if self.mesh else {}
        return [axis for axis, size in shape.items() if size > 1 and axis not in self.manual_axes]

    @property
    def partitions(self) -> bool:
        """Whether an operand may be spread over several devices."""
        return bool(self.automatic_axes) if self.mesh else self.device_count > 1


def _why_misplaced() -> str | None:
    """On a stream that the user chose, only the pass keeps two calls from running at once."""
    if placement_compat.is_on_host():
        return placement_compat.ON_HOST
    is_shared = jax.config.values["jax_share_binary_between_hosts"]
    has_pass = jax.__version_info__ >= (0, 11) and not is_shared
    if placement_compat.is_on_chosen_stream() and not has_pass:
        return "it is under compute_on('gpu_stream'), and jaxreduce's pass can't run"
    return None
