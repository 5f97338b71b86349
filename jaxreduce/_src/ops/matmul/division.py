"""How the ranks divide the matrix that travels: the gathered operand, or the summed product."""

import enum

import jax

from jaxreduce._src.core.options import Options
from jaxreduce._src.core.replica_groups import ReplicaGroups
from jaxreduce._src.ops.collectives import gather_scatter


class Division(enum.Enum):
    """Either way, the whole matrix has the layout in which the kernel reads or writes it."""

    ROWS = "rows"  # the whole is `[ranks, ..., width]`, and a chunk `[..., width]`
    COLUMNS = "columns"  # the whole is `[..., width]`, and a chunk `[..., width / ranks]`

    @property
    def rank_dimensions(self) -> int:
        """How many dimensions the whole has in front of those of a chunk."""
        return int(self is Division.ROWS)

    def column_parts(self, ranks: int) -> int:
        """Among how many chunks a row is divided."""
        return 1 if self is Division.ROWS else ranks

    def to_chunks(self, whole: jax.Array, ranks: int) -> jax.Array:
        """Stacked, as the collectives take them."""
        if self is Division.ROWS:
            return whole
        return gather_scatter.split(whole, whole.ndim - 1, ranks)

    def from_chunks(self, chunks: jax.Array, groups: ReplicaGroups) -> jax.Array:
        if self is Division.ROWS:
            return chunks
        return gather_scatter.arrange(chunks, groups, "varying", chunks.ndim - 2, tiled=True)

    def gather(self, chunk: jax.Array, groups: ReplicaGroups, options: Options) -> jax.Array:
        (chunks,) = gather_scatter.gather([chunk], groups, options, "varying")
        return self.from_chunks(chunks, groups)

    def scatter(self, whole: jax.Array, groups: ReplicaGroups, options: Options) -> jax.Array:
        chunks = self.to_chunks(whole, groups.size)
        return gather_scatter.scatter([chunks], groups, options, "varying")[0]
