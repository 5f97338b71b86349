"""Predicts which collectives XLA's scheduler will find no other work for, and picks their matches.

It runs one collective at a time, so each needs matmuls of its own that neither feed it nor wait for
it. Those with the least such work choose first.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxreduce._src.passes.hlo.early.graph import Graph
from jaxreduce._src.passes.hlo.early.matches import Match
from jaxreduce._src.passes.hlo.ir.schema import Message
from jaxreduce._src.planning import fusions

# Other work runs in a window too, so matmuls for a quarter of its time will do. XLA does not know
# how slow PCIe is, and opens no wider windows there.
_FLOPS_FOR_A_BYTE = fusions.FLOPS / fusions.LINK_BYTES["nvlink"] / 4
# A fused matmul hides no other call of its groups, which may then have to be fused in turn. One
# hidden transfer pays for only so many.
_LONGEST_CHAIN = 4

_HIDDEN = "other matmuls can hide it"
_NEEDED = "its matmul hides another collective"
_TAKEN = "its matmul runs beside another collective, or needs its result for both operands"


class Transfer(NamedTuple):
    """A large collective."""

    collective: Message
    groups: Sequence[Sequence[int]]
    bytes_sent: float
    matches: Sequence[Match]


def choose(graph: Graph, transfers: Sequence[Transfer]) -> Mapping[int, Match | str]:
    """For the id of each collective that has matches: the one to fuse, or why none is."""
    allotment = _Allotment(graph)
    beside = {x.collective.id: _work_beside(graph, x, transfers) for x in transfers}

    def urgency(x: Transfer) -> tuple[float, float]:
        return sum(allotment.flops[id] for id in beside[x.collective.id]), -x.bytes_sent

    for transfer in sorted(transfers, key=urgency):
        if transfer.collective.id not in allotment.outcomes:
            allotment.add(transfer, beside[transfer.collective.id])
    return allotment.outcomes


class _Allotment:
    """Gives matmuls to collectives. A fused one can still hide a collective of other groups."""

    def __init__(self, graph: Graph) -> None:
        self._graph, self.flops = graph, {x.id: graph.flops(x) for x in graph.work}
        self.outcomes: dict[int, Match | str] = {}
        self._hiding: dict[int, object] = {}  # by matmul: the groups of the collective behind it
        self._carrying: dict[int, object] = {}  # the same for the one that is fused with it
        # By fused matmul: its match, after those that have each exposed the next by being fused.
        self._chains: dict[int, list[Match]] = {}

    def add(self, transfer: Transfer, beside: Sequence[int]) -> None:
        collective, groups, size, matches = transfer
        matches = sorted(matches, key=lambda x: -x.matmul.flops)
        # Its own matmul would hide no more than another that is as long.
        wanted = min([size * _FLOPS_FOR_A_BYTE, *(x.matmul.flops for x in matches[:1])])
        unused = [id for id in beside if id not in self._hiding]
        lost = [id for id in unused if self._carrying.get(id) == groups]
        is_exposed = sum(self.flops[id] for id in unused if id not in lost) < wanted
        was_hidden = sum(self.flops[id] for id in unused) >= wanted
        chain = self._chains[lost[0]] if is_exposed and was_hidden else []
        if len(chain) == _LONGEST_CHAIN:
            self._undo(chain)
            is_exposed = False
        if match := next((x for x in matches if is_exposed and self._claim(x, groups)), None):
            self._carrying[match.dot.id], self._chains[match.dot.id] = groups, [*chain, match]
            self.outcomes |= {x.id: match for x in match.collectives}
            return
        for id in unused:
            if wanted > 0 and self._carrying.get(id) != groups:
                self._hiding[id] = groups
                wanted -= self.flops[id]
        self.outcomes |= {collective.id: _TAKEN if is_exposed else _HIDDEN} if matches else {}

    def _claim(self, match: Match, groups: object) -> bool:
        is_spare = match.dot.id not in self._carrying and self._hiding.get(match.dot.id) != groups
        are_open = not any(isinstance(self.outcomes.get(x.id), Match) for x in match.collectives)
        return is_spare and are_open and match.claim(self._graph)

    def _undo(self, chain: Sequence[Match]) -> None:
        for match in chain:
            if groups := self._carrying.pop(match.dot.id, None):
                self.outcomes |= {
                    x.id: _NEEDED if match is chain[0] else _HIDDEN for x in match.collectives
                }
                self._hiding |= {} if match is chain[-1] else {match.dot.id: groups}


def _work_beside(graph: Graph, transfer: Transfer, transfers: Sequence[Transfer]) -> list[int]:
    """The ids of the matmuls that could run during it, from the nearest on.

    XLA brings no work forward that needs another such collective first. And it leaves a collective
    that no matmul waits for to the end, where one of them has to be the last.
    """
    collective, place = transfer.collective, graph.position[transfer.collective.id]
    later = {x.id for x in graph.work if graph.follows(x, collective)}
    found = [x for x in graph.work if x.id not in later and not graph.follows(collective, x)]
    if later:
        rivals = [x.collective for x in transfers if x.groups == transfer.groups]
        ids = {x.id for x in graph.waiting_for_no_more(found, collective, rivals)}
        ids |= {x.id for x in found if graph.position[x.id] < place}
    else:
        others = {match.dot.id for x in transfers for match in x.matches}
        ids = {x.id for x in found if graph.position[x.id] > place and x.id in others}
    return sorted(ids, key=lambda id: (abs(graph.position[id] - place), id))
