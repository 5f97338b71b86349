"""How replica groups that span hosts divide into two levels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxreduce._src.core.replica_groups import ReplicaGroups


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    ranks: tuple[tuple[int, ...], ...]  # a group's ranks, with a row for each host

    @classmethod
    def of(cls, hosts: Sequence[Sequence[str]]) -> "Hierarchy | None":
        """`hosts` has the host of each rank of every group.

        All devices run one program, so every group must be spread over its hosts in the same way,
        with the same number of ranks on each host. Otherwise the result is None.
        """
        ranks, *others = {_by_host(group) for group in hosts}
        if others or len({len(row) for row in ranks}) > 1 or len(ranks[0]) < 2:
            return None
        return cls(ranks)

    def between_hosts(self, groups: ReplicaGroups) -> ReplicaGroups:
        """The groups that take one rank from each host: the columns of `ranks`."""
        indices = np.array(groups.members)[:, np.array(self.ranks).T].reshape(-1, len(self.ranks))
        return dataclasses.replace(groups, indices=tuple(map(tuple, indices.tolist())))


def _by_host(hosts: Sequence[str]) -> tuple[tuple[int, ...], ...]:
    rows: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        rows.setdefault(host, []).append(rank)
    return tuple(map(tuple, rows.values()))
