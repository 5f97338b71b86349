"""How groups that span hosts divide into two levels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxreduce._src.core.replica_groups import ReplicaGroups


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    ranks: tuple[tuple[int, ...], ...]  # a group's ranks, with a row for each host
    inside: ReplicaGroups  # the rows
    between: ReplicaGroups  # the columns

    @classmethod
    def split(cls, groups: ReplicaGroups, hosts: Sequence[Sequence[str]]) -> "Hierarchy | None":
        """`hosts` has the host of each rank of every group in the mesh.

        All devices run one program, so this takes groups that lie on their hosts in the same way.
        """
        ranks, *others = {_by_host(group) for group in hosts}
        if others or len({len(row) for row in ranks}) > 1 or len(ranks[0]) < 2:
            return None

        def select(table: np.ndarray) -> ReplicaGroups:
            indices = np.array(groups.members)[:, table].reshape(-1, table.shape[1])
            return dataclasses.replace(groups, indices=tuple(map(tuple, indices.tolist())))

        return cls(ranks, select(np.array(ranks)), select(np.array(ranks).T))


def _by_host(hosts: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    rows: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        rows.setdefault(host, []).append(rank)
    return tuple(map(tuple, rows.values()))
