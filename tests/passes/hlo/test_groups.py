"""The groups that the pass finds in a permute's pairs."""

import jax
import numpy as np
import pytest
from counting import assert_linear, steps
from enabling import compile_enabled
from harness import make_mesh, needs_xla_collectives, on_ranks, shard_rows
from jax import lax

import jaxreduce as jr
from jaxreduce._src.passes.hlo.ir import groups, schema


def permute(pairs):
    return schema.Instruction(source_target_pairs=[{"source": s, "target": t} for s, t in pairs])


@pytest.mark.parametrize(
    ("pairs", "devices", "members", "sources"),
    [
        ([], 0, [], []),
        ([], 2, [[0], [1]], [-1, -1]),
        ([(0, 0), (1, 1)], 2, [[0], [1]], [0, 0]),
        ([(0, 2), (1, 3)], 4, [[0, 2], [1, 3]], [-1, 0, -1, 0]),
        ([(1, 0), (2, 1), (3, 4), (4, 3)], 5, [[0, 1, 2], [3, 4]], [1, 2, -1, 1, 0]),
        ([(0, 1), (3, 4)], 5, [[0, 1, 2], [3, 4]], [-1, 0, -1, -1, 0]),
        ([(3, 1)], 5, [[0, 2, 4], [1, 3]], [-1, -1, -1, 1, -1]),
    ],
)
def test_chains_rings_and_idle_devices(pairs, devices, members, sources):
    assert groups.of_permute(permute(pairs), devices) == members
    assert groups.sources(permute(pairs), members) == sources


@needs_xla_collectives
def test_a_permute_without_pairs_runs_and_is_explained():
    mesh = make_mesh(i=2)
    x = shard_rows(np.ones((2, 4), np.float32), mesh)
    compiled = compile_enabled(on_ranks(lambda x: lax.ppermute(x, "i", []), mesh), x)
    assert not jax.device_get(compiled(x)).any()
    assert [row.operation for row in jr.explain(compiled)] == ["ppermute"]


class Device(int):
    """Makes each comparison a step of Python's, also within `list.index`."""

    __hash__ = int.__hash__

    def __eq__(self, other):
        return int(self) == other


def test_the_work_for_a_ring_is_linear_in_its_devices(monkeypatch):
    def sorted_in_steps(values, **keywords):
        return sorted((value for value in values), **keywords)

    def steps_at(devices):
        ring = permute((i, (i + 1) % devices) for i in range(devices))
        members = [[*map(Device, range(devices))]]
        return steps(groups.of_permute, ring, devices) + steps(groups.sources, ring, members)

    monkeypatch.setattr(groups, "sorted", sorted_in_steps, raising=False)
    assert_linear(steps_at, 128)
