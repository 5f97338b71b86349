"""Prints the default kernel for each call of the CUDA benchmarks, on 8 H100s with NVLink.

plans.h reads the lines. The ranks are in one process, in one each, or go through host memory.
"""

import dataclasses
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from jaxreduce._src.core.collectives import ALL_REDUCE, COLLECTIVES
from jaxreduce._src.core.options import Options
from jaxreduce._src.core.programs import PREFIX
from jaxreduce._src.core.topology import Colocation, Device, Gpu, Topology
from jaxreduce._src.planning import policy
from jaxreduce._src.planning.request import Request
from jaxreduce._src.runtime import backends

# In the order of the enumerators in cpp/core/collective.h.
ALGORITHMS, PROTOCOLS = ("one_shot", "two_shot", "pairwise"), ("low_latency", "simple", "direct")


def machines() -> dict[str, Topology]:
    h100, grid = Colocation(1, 132, 36), vars(backends.import_module("cuda"))["low_latency_grid"]
    gpus = [Gpu(str(i), h100, {}, has_nvlink=True) for i in range(8)]
    node = Topology(
        "cuda",
        {i: Device(gpu=gpu) for i, gpu in enumerate(gpus)},
        low_latency_grids={ranks: grid(ranks, h100) for ranks in (2, 4, 8)},
    )
    apart = {i: Device(i, gpu=gpu) for i, gpu in enumerate(gpus)}
    return {
        "nvlink": node,
        "processes": dataclasses.replace(node, devices=apart),
        "host": dataclasses.replace(node, transport="host"),
    }


def requests(ranks: int, size: int) -> Iterator[tuple[str, Request]]:
    groups = (tuple(range(ranks)),)
    for spec in COLLECTIVES:
        if spec.is_sum or not spec.is_reduction:
            x = jax.ShapeDtypeStruct((size // 2 // spec.growth(ranks),), jnp.bfloat16)
            yield PREFIX + spec.name, Request(spec, groups, [x])
    for width in (4096, 8192):
        if rows := size // 2 // width:
            x = jax.ShapeDtypeStruct((rows, width), jnp.bfloat16)
            yield f"norm_of_{width}", Request(ALL_REDUCE, groups, [x], "norm")


def lines() -> Iterator[str]:
    sizes = [1 << power for power in range(12, 27)]
    for (machine, topology), ranks, size in itertools.product(machines().items(), (2, 4, 8), sizes):
        for call, request in requests(ranks, size):
            chosen = policy.plan(request, topology, Options(implementation="native")).native
            assert chosen.kernel
            numbers = (
                ALGORITHMS.index(chosen.kernel.algorithm),
                PROTOCOLS.index(chosen.kernel.protocol),
            )
            yield "{}/{}/{}/{} {} {} {:d}".format(
                call, ranks, size, machine, *numbers, chosen.link == "pcie"
            )


if __name__ == "__main__":
    print(*lines(), sep="\n")
