"""Reads who takes part in a collective. XLA writes that as a list, an iota or mesh axes."""

import itertools
import math
from typing import Any

import numpy as np

from jaxreduce._src.passes.hlo.schema import Message


def members(collective: Message) -> list[list[int]]:
    """Each group in rank order. The list is empty if the groups have another form."""
    if collective.HasField("mesh_groups"):
        return _of_mesh_axes(collective.mesh_groups)
    if collective.HasField("iota_groups"):
        iota = collective.iota_groups
        return _transposed_iota(iota).reshape(iota.count, iota.size).tolist()
    return [list(g.members) for g in collective.group_list.groups or collective.replica_groups]


def _transposed_iota(iota: Message) -> np.ndarray:
    dimensions = list(iota.reshape_dims)
    return np.arange(math.prod(dimensions)).reshape(dimensions).transpose([*iota.transpose_perm])


def _of_mesh_axes(groups: Message) -> list[list[int]]:
    """A group's axes may be parts of the mesh's. The first one named varies most slowly."""
    mesh = groups.mesh
    sizes = [axis.size for axis in mesh.axes]
    ids: Any = list(mesh.device_ids) or range(math.prod(sizes))
    if mesh.HasField("iota_transform"):
        ids = _transposed_iota(mesh.iota_transform)

    # With all axes in a row, an axis reaches from the product of the sizes before it to the next.
    spans = []
    for axis in groups.axes:
        part = axis.sub_axis if axis.HasField("sub_axis") else None
        start = math.prod(sizes[: axis.index]) * (part.pre_size if part else 1)
        spans.append((start, start * (part.size if part else sizes[axis.index])))
    cuts = sorted({1, math.prod(sizes), *(cut for span in spans for cut in span)})
    ids = np.reshape(ids, [end // start for start, end in itertools.pairwise(cuts)])
    inner = [cuts.index(start) for start, end in spans if end > start]
    ranks = math.prod(ids.shape[d] for d in inner)
    return np.moveaxis(ids, inner, range(-len(inner), 0)).reshape(-1, ranks).tolist()
