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

_HIDDEN = "other matmuls can hide it"
_TAKEN = "its matmul runs beside another collective, or needs its result for both operands"


class Transfer(NamedTuple):
    """A large collective."""

    collective: Message
    groups: Sequence[Sequence[int]]
    bytes_sent: float
    matches: Sequence[Match]


def choose(graph: Graph, transfers: Sequence[Transfer]) -> Mapping[int, Match | str]:
    """For the id of each collective that has matches: the one to fuse, or why none is.

    A fused matmul can still hide the collectives of other groups.
    """
    flops = {x.id: graph.flops(x) for x in graph.work}
    beside = {x.collective.id: _work_beside(graph, x, transfers) for x in transfers}
    hiding: dict[int, object] = {}  # by matmul: the groups of the collective behind it
    carrying: dict[int, object] = {}  # the same for the one that is fused with it
    chosen: dict[int, Match | str] = {}

    def is_possible(match: Match, groups: object) -> bool:
        is_spare = match.dot.id not in carrying and hiding.get(match.dot.id) != groups
        are_open = not any(isinstance(chosen.get(x.id), Match) for x in match.collectives)
        return is_spare and are_open and match.claim(graph)

    for collective, groups, size, matches in sorted(
        transfers,
        key=lambda x: (sum(map(flops.__getitem__, beside[x.collective.id])), -x.bytes_sent),
    ):
        if collective.id in chosen:
            continue
        wanted, cover = size * _FLOPS_FOR_A_BYTE, []
        for id in beside[collective.id]:
            if wanted > 0 and id not in hiding and carrying.get(id) != groups:
                cover.append(id)
                wanted -= flops[id]
        longest_first = sorted(matches, key=lambda x: -x.matmul.flops) if wanted > 0 else ()
        if match := next((x for x in longest_first if is_possible(x, groups)), None):
            carrying[match.dot.id] = groups
            chosen |= {x.id: match for x in match.collectives}
        else:
            hiding |= dict.fromkeys(cover, groups)
            chosen |= {collective.id: _TAKEN if wanted > 0 else _HIDDEN} if matches else {}
    return chosen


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
