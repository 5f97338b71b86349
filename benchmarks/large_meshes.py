"""What `enable` makes of a training step for a cluster of H100s, and how long that takes.

The GPUs need not exist, and nothing runs. That takes JAX's CUDA plugin.
"""

import argparse
import collections
import dataclasses
import time
from typing import Any

import clusters
import exposure
import jax
import pytest
from models.llama import Llama

import jaxreduce as jr
from jaxreduce._src.passes.hlo import compiling
from jaxreduce._src.tools import tables

HEADER = ["GPUs", "layout", "codec", "compilation s", "pass s", "rows", "MiB between hosts"]
ON_A_HOST = 8
SECONDS = collections.defaultdict[str, float](float)  # by the name of a function in `compiling`


def time_calls_of(name: str) -> None:
    function = getattr(compiling, name)

    def timed(*args: Any) -> Any:
        start = time.perf_counter()
        result = function(*args)
        SECONDS[name] += time.perf_counter() - start
        return result

    setattr(compiling, name, timed)


def row(gpus: int, layout: str, codec: str) -> list[Any]:
    """The pass's time is that of both stages, and of all that prepares them."""
    SECONDS.clear()
    with pytest.MonkeyPatch.context() as patch:
        hosts = gpus // ON_A_HOST
        mesh = clusters.mesh_of(layout, exposure.absent_gpus(patch, gpus, hosts), hosts)
        step = dataclasses.replace(clusters.STEP, model=Llama(32))
        options, _ = clusters.VERSIONS[codec]
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh), jr.enable(**options):
            rows = jr.explain(clusters.compile_step(step, mesh))
    whole = SECONDS["_compile_enabled"]
    own = whole - SECONDS["_attempt"] + SECONDS["_transform"]
    crossing = clusters.mib_between_hosts(rows)
    return [gpus, layout, codec, f"{whole:.1f}", f"{own:.2f}", len(rows), crossing]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpus", type=int, default=2048)
    gpus = parser.parse_args().gpus
    for name in ("_compile_enabled", "_attempt", "_transform"):
        time_calls_of(name)
    rows = [row(gpus, layout, codec) for layout in clusters.LAYOUTS for codec in ("none", "q8")]
    print(f"jax {jax.__version__}\n{tables.format_table(HEADER, rows)}")


if __name__ == "__main__":
    main()
