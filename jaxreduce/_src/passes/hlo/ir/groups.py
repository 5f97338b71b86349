"""Reads who takes part in a collective. XLA writes that as a list, an iota or mesh axes."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxreduce._src.passes.hlo.ir.schema import REPLICATED, Message


def members(collective: Message) -> list[list[int]]:
    """Each group in rank order. The list is empty if the groups have another form."""
    if collective.HasField("mesh_groups"):
        return _of_mesh_axes(collective.mesh_groups.mesh, collective.mesh_groups.axes)
    if collective.HasField("iota_groups"):
        iota = collective.iota_groups
        return _transposed_iota(iota).reshape(iota.count, iota.size).tolist()
    return [list(g.members) for g in collective.group_list.groups or collective.replica_groups]


def shards(sharding: Message, partitions: int) -> np.ndarray:
    """For each device, a number that it shares with those that hold the same part of an array."""
    named = sharding.named
    if axes := [*(axis for d in named.dimensions for axis in d.axes), *named.unreduced_axes]:
        spread = np.array(_of_mesh_axes(named.mesh, axes))
        return np.argsort(spread, axis=None) % spread.shape[1]
    if sharding.replicate_on_last_tile_dim:
        devices = list(sharding.devices) or _transposed_iota(sharding)
        return np.argsort(devices, axis=None) // sharding.tile_dimensions[-1]
    return np.arange(partitions) * (sharding.type != REPLICATED)


def of_permute(collective: Message, partitions: int) -> list[list[int]]:
    """A permute names only pairs. Its groups are the sets of devices that those connect.

    An idle device joins others along its mesh axis, because the rest may not make the call.
    """
    pairs = [(pair.source, pair.target) for pair in collective.source_target_pairs]
    if not pairs:
        return [[device] for device in range(partitions)]
    lines, perm = _as_ppermute(np.array(pairs), partitions)
    connected = _connected(perm, lines.shape[1])
    return sorted(group for ranks in connected for group in lines[:, ranks].tolist())


def sources(collective: Message, groups: Sequence[Sequence[int]]) -> list[int]:
    """For each member of those groups, the rank in its group that sends to it, or -1."""
    ranks = {device: rank for group in groups for rank, device in enumerate(group)}
    source_of = {pair.target: ranks[pair.source] for pair in collective.source_target_pairs}
    return [source_of.get(device, -1) for group in groups for device in group]


def _as_ppermute(pairs: np.ndarray, partitions: int) -> tuple[np.ndarray, np.ndarray]:
    """The devices along the shortest mesh axis that gives these pairs, and the pairs of ranks."""
    divisors = [n for n in range(1, partitions + 1) if partitions % n == 0]
    for size, stride in itertools.product(divisors[:-1], divisors):
        ranks = pairs // stride % size
        source_lines, target_lines = (pairs - ranks * stride).T
        if partitions % (size * stride) or (source_lines != target_lines).any():
            continue
        perm = np.unique(ranks, axis=0)
        if len(perm) * partitions == len(pairs) * size:
            lines = np.arange(partitions).reshape(-1, size, stride).swapaxes(1, 2)
            return lines.reshape(-1, size), perm
    return np.arange(partitions)[np.newaxis], pairs


def _connected(perm: np.ndarray, ranks: int) -> list[list[int]]:
    """A rank has at most one source and one target, so each group is a chain or a ring."""
    target_of, unseen, groups = dict(perm.tolist()), set(range(ranks)), []
    for first in [*unseen.difference(target_of.values()), *target_of]:
        group, rank = [], first
        while rank in unseen:
            unseen.remove(rank)
            group.append(rank)
            rank = target_of.get(rank)
        groups += [sorted(group)] if group else []
    groups.sort(key=lambda group: (len(group), group[0]))
    idle = [group[0] for group in groups if len(group) == 1]
    if 0 < len(idle) < ranks:  # every rank needs a group of two or more
        groups = groups[len(idle) :]
        groups = [idle, *groups] if len(idle) > 1 else [sorted(idle + groups[0]), *groups[1:]]
    return groups


def _transposed_iota(iota: Message) -> np.ndarray:
    dimensions = list(iota.reshape_dims)
    return np.arange(math.prod(dimensions)).reshape(dimensions).transpose([*iota.transpose_perm])


def _of_mesh_axes(mesh: Message, axes: Sequence[Message]) -> list[list[int]]:
    """A group's axes may be parts of the mesh's. The first one named varies most slowly."""
    sizes = [axis.size for axis in mesh.axes]
    ids: Any = list(mesh.device_ids) or range(math.prod(sizes))
    if mesh.HasField("iota_transform"):
        ids = _transposed_iota(mesh.iota_transform)

    # With all axes in a row, an axis reaches from the product of the sizes before it to the next.
    spans = []
    for axis in axes:
        part = axis.sub_axis if axis.HasField("sub_axis") else None
        start = math.prod(sizes[: axis.index]) * (part.pre_size if part else 1)
        spans.append((start, start * (part.size if part else sizes[axis.index])))
    cuts = sorted({1, math.prod(sizes), *(cut for span in spans for cut in span)})
    ids = np.reshape(ids, [end // start for start, end in itertools.pairwise(cuts)])
    inner = [cuts.index(start) for start, end in spans if end > start]
    ranks = math.prod(ids.shape[d] for d in inner)
    return np.moveaxis(ids, inner, range(-len(inner), 0)).reshape(-1, ranks).tolist()
