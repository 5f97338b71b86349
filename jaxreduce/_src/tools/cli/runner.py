"""Runs one case on the devices: checked, and timed."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr
from jaxreduce._src.core.platforms import PLATFORMS
from jaxreduce._src.planning import transports
from jaxreduce._src.runtime import backends, discovery
from jaxreduce._src.tools.cli import cases
from jaxreduce._src.tools.cli.cases import AXIS, Case, Variant

Function = Callable[..., jax.Array]


class WrongResultError(RuntimeError):
    pass


def xla_collectives_run() -> bool:
    """NCCL refuses ranks that share a GPU, unless a recent one is specially set up."""
    devices = jax.local_devices()
    if (platform := backends.platform_of(devices[0].client)) not in backends.loaded():
        return True
    gpus = backends.local_gpus(platform, [device.id for device in devices])
    return all(gpu.colocation.ranks_per_gpu == 1 for gpu in gpus.values())


def variants_of(case: Case, ranks: int) -> dict[str, Variant]:
    """Those that run different kernels on groups of this size, and might be the fastest."""
    devices = _mesh(ranks).devices
    platform = backends.platform_of(devices[0, 0].client)
    has_direct = has_choice = is_crowded = False
    if platform in backends.loaded() and PLATFORMS[platform].has_communicators:
        topology = discovery.topology_of([*devices.flat])
        groups = [tuple(device.id for device in group) for group in devices]
        routes = [] if topology.obstacle else transports.routes(groups, topology, {})
        if any(route.transport == "peer" for route in routes):
            has_direct = not topology.why_not_direct(groups)
            over_pcie = transports.link("peer", groups, topology) == "pcie"
            has_choice = len(routes) > 1 and (over_pcie or not xla_collectives_run())
            is_crowded = over_pcie and ranks > 2
    wanted = {
        "two_shot": has_direct or has_choice or "" not in case.variants,
        "direct": has_direct,
        "pairwise": is_crowded,
        "host": has_choice,
    }
    return {
        label: dataclasses.replace(variant, transport="peer")
        if has_choice and "algorithm" in variant.options
        else variant
        for label, variant in case.variants.items()
        if wanted.get(label, True)
    }


def _mesh(ranks: int) -> Mesh:
    """Every process has to take part in a program, so with several, all their groups run."""
    devices = jax.devices()[: ranks if jax.process_count() == 1 else None]
    return Mesh(np.reshape(devices, (-1, ranks)), ("groups", AXIS))


def outcome_of(row: jr.Row) -> str:
    return f"{row.implementation}: {row.reason}" if row.reason else row.implementation


class Runner:
    def __init__(self, case: Case, ranks: int, size: int) -> None:
        self.case, self.mesh = case, _mesh(ranks)
        stacked = cases.operands(case, ranks, size)
        self.size = stacked[0][0].nbytes
        self._expected = case.expected(stacked[0])
        sharding = NamedSharding(self.mesh, P(AXIS))
        self._operands = [
            jax.make_array_from_callback(x.shape, sharding, x.__getitem__) for x in stacked
        ]
        self._transports: dict[Function, str | None] = {}

    def ours(self, variant: Variant) -> tuple[Function, jr.Row]:
        """The case's function, on the native kernels if they can run, and its row in `explain`."""
        function = functools.partial(self.case.ours, **variant.options, implementation="native")
        with discovery.forcing(variant.transport):
            try:
                self._program(function, 1).lower(*self._operands)  # this sets up the communicators
            except ValueError:
                function = functools.partial(function, implementation=None)
            row = jr.explain(self._program(function, 1), *self._operands)[-1]
        if variant.transport and row.reason:  # the user has set nothing
            reason = row.reason.replace(f", because {transports.REQUESTED}", "")
            row = dataclasses.replace(row, reason=reason)
        self._transports[function] = variant.transport
        return function, row

    def compiled(self, function: Function, calls: int = 1) -> Any:
        with discovery.forcing(self._transports.get(function)):
            return self._program(function, calls).lower(*self._operands).compile()

    def check(self, function: Function, tolerance: float = 0) -> None:
        result = jax.block_until_ready(self.compiled(function)(*self._operands)[0])
        jr.check()
        for shard in result.addressable_shards:
            rank = shard.index[0].start or 0
            wide = np.promote_types(self.case.dtype, np.float32)
            expected = self._expected[rank % len(self._expected)].astype(wide)
            error = np.linalg.norm(np.asarray(shard.data[0]).astype(wide) - expected)
            if not error <= max(tolerance, self.case.rounding) * np.linalg.norm(expected):
                raise WrongResultError(
                    f"{self.case.name} of {self.size} bytes is wrong on rank {rank}: "
                    f"the relative error is {error / np.linalg.norm(expected):.3g}"
                )

    def microseconds(
        self, functions: Sequence[Function], calls: Sequence[int], repeats: int
    ) -> list[float]:
        """Each function's median time per call, in a program of its `calls`. They alternate."""
        programs = list(map(self.compiled, functions, calls))
        times: list[list[float]] = [[] for _ in programs]
        for _ in range(2 + repeats):  # the first runs record graphs
            for program, samples in zip(programs, times, strict=True):
                start = time.perf_counter()
                jax.block_until_ready(program(*self._operands))
                samples.append(time.perf_counter() - start)
        jr.check()
        return [
            statistics.median(samples[2:]) / n * 1e6
            for samples, n in zip(times, calls, strict=True)
        ]

    def _program(self, function: Function, calls: int) -> Any:
        def chain(*stacked: jax.Array) -> list[jax.Array]:
            """Each call waits for the one before it, so that XLA can neither merge nor drop any."""
            x, *rest = (operand[0] for operand in stacked)
            results = []
            for _ in range(calls):
                y = function(x, *rest)
                if (y.shape, y.dtype) == (x.shape, x.dtype):
                    x, results = y, [y]
                else:
                    x = x.at[0, 0].set(jnp.sign(y[0, 0].astype(x.dtype)))
                    results.append(y)
            return [y[None] for y in results]

        spec = P(AXIS)
        return jax.jit(
            jax.shard_map(chain, mesh=self.mesh, in_specs=spec, out_specs=spec, check_vma=False)
        )
