"""How replica groups that span hosts divide into two levels."""

import dataclasses
from collections.abc import Sequence

import numpy as np

Groups = tuple[tuple[int, ...], ...]


@dataclasses.dataclass(frozen=True)
class Hierarchy:
    ranks: Groups  # a group's ranks, with a row for each host

    @classmethod
    def of(cls, hosts: Sequence[Sequence[str]]) -> "Hierarchy":
        """`hosts` has the host of each rank of every group. The groups have one size.

        All devices run one program, so every group must be spread over its hosts in the same way,
        with the same number of ranks on each host. Otherwise the result is flat.
        """
        ranks, *others = {_by_host(group) for group in hosts}
        return cls.flat(len(hosts[0])) if others or len({*map(len, ranks)}) > 1 else cls(ranks)

    @classmethod
    def flat(cls, size: int) -> "Hierarchy":
        """Each rank counts as a host."""
        return cls(tuple((rank,) for rank in range(size)))

    @property
    def hosts(self) -> int:
        return len(self.ranks)

    @property
    def on_a_host(self) -> int:
        return len(self.ranks[0])

    @property
    def is_flat(self) -> bool:
        return self.on_a_host == 1

    def within_hosts(self, groups: Sequence[Sequence[int]]) -> Groups:
        return _parts(groups, np.array(self.ranks))

    def between_hosts(self, groups: Sequence[Sequence[int]]) -> Groups:
        """The groups that take one rank from each host: the columns of `ranks`."""
        return _parts(groups, np.array(self.ranks).T)

    @property
    def by_columns(self) -> tuple[int, ...]:
        """Each rank's position, if the columns of `ranks` follow each other."""
        return tuple(np.argsort(np.array(self.ranks).T, axis=None).tolist())


def _parts(groups: Sequence[Sequence[int]], ranks: np.ndarray) -> Groups:
    return tuple(map(tuple, np.array(groups)[:, ranks].reshape(-1, ranks.shape[1]).tolist()))


def _by_host(hosts: Sequence[str]) -> Groups:
    rows: dict[str, list[int]] = {}
    for rank, host in enumerate(hosts):
        rows.setdefault(host, []).append(rank)
    return tuple(map(tuple, rows.values()))
