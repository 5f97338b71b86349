"""Checks and times the contenders for one kind of call. All of its processes keep in step."""

import dataclasses
import itertools
import json
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from typing import Any

import jax
import numpy as np

from jaxreduce._src.core.log import logger
from jaxreduce._src.passes.hlo.measuring.programs import Programs
from jaxreduce._src.planning.implementations import XLA

_WARM_UP_RUNS = 2  # XLA builds its CUDA graphs in the second
_ROUNDS, _FEWEST_ROUNDS, _SECONDS_IN_ALL_ROUNDS = 7, 2, 0.2  # the last is for each contender
_SECONDS_IN_A_ROUND = 0.002  # for each contender, in runs that follow each other without a wait
_MOST_RUNS_IN_A_ROUND = 4

# Calls a function in every process, and gives each the union of the results. If the function
# raises in one process, this raises in all.
Together = Callable[[Callable[[], list[str]]], list[str]]


class KernelFault(Exception):
    """Its arguments are the kernel's name, and what it did."""


@dataclasses.dataclass
class Contest:
    """Making one begins its compilations."""

    programs: Programs
    contenders: Mapping[str, Any]  # by name, except for XLA
    compilers: Executor

    def __post_init__(self) -> None:
        self._seeds = itertools.count(1)
        submit = self.compilers.submit
        of_xla = submit(self.programs.compile_chain, None)
        self._fill = submit(self.programs.compile_fill)
        self._check = submit(self.programs.compile_check)

        def chain(contender: Any) -> Any:
            if self.programs.shares_matmuls:
                of_xla.result()
            return self.programs.compile_chain(contender)

        self._chains = {name: submit(chain, x) for name, x in self.contenders.items()}
        self._chains[XLA] = of_xla

    def run(self, together: Together) -> dict[str, float]:
        """The microseconds of a call, for each contender that can run."""
        missing = together(lambda: [n for n, chain in self._chains.items() if not chain.result()])
        with self.programs.in_use():
            chains = {}
            for name, chain in self._chains.items():
                if name not in missing and self._passes(name, chain.result(), together):
                    chains[name] = chain.result()
            slowest = max(self._seconds(chains, 1, 1, together).values(), default=1)
            rounds = int(np.clip(_SECONDS_IN_ALL_ROUNDS // slowest, _FEWEST_ROUNDS, _ROUNDS))
            runs = int(np.clip(_SECONDS_IN_A_ROUND // slowest, 1, _MOST_RUNS_IN_A_ROUND))
            seconds = self._seconds(chains, rounds, runs, together)
        return {name: float(f"{1e6 * x / self.programs.calls:.3g}") for name, x in seconds.items()}

    def _seconds(
        self, chains: Mapping[str, Any], rounds: int, runs: int, together: Together
    ) -> dict[str, float]:
        """Those of each contender's slowest process."""
        found = together(lambda: [json.dumps(self._time(chains, rounds, runs))])
        seconds = {name: max(json.loads(text)[name] for text in found) for name in chains}
        if stalled := [name for name in chains if seconds[name] == np.inf]:
            raise KernelFault(stalled[0], "stalled while it was timed")
        return seconds

    def _passes(self, name: str, chain: Any, together: Together) -> bool:
        """XLA can fail too, as when NCCL refuses the devices. It is then no contender."""
        if not (findings := together(lambda: self._examine(name, chain))):
            return True
        if name != XLA:
            raise KernelFault(name, findings[0])
        logger.debug("XLA's call can't be timed, because it %s", findings[0])
        return False

    def _examine(self, name: str, chain: Any) -> list[str]:
        """Each run has new values, because a buffer may still hold an earlier right result."""
        try:
            are_right = [self._is_right(chain) for _ in range(_WARM_UP_RUNS + 1)]
            if not all(are_right):
                self._is_right(chain)  # if the last run has stalled, this one raises
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            if name != XLA:
                _raise_unless_ours(error)
            return [f"failed: {str(error).splitlines()[0]}"]
        return [] if all(are_right) else ["gave a wrong result"]

    def _is_right(self, chain: Any) -> bool:
        seed = self.programs.seed(next(self._seeds))
        results, _ = jax.block_until_ready(chain(self._fill.result()(seed)))
        verdict = self._check.result()(seed, results)
        return all(np.asarray(shard.data).all() for shard in verdict.addressable_shards)

    def _time(self, chains: Mapping[str, Any], rounds: int, runs: int) -> dict[str, float]:
        """The least seconds of a run, since all that disturbs one adds time. They take turns.

        A kernel that stalls gets an infinite time. That ends the turns, as its peers have failed.
        """
        operands = jax.block_until_ready(self._fill.result()(self.programs.seed(0)))
        least = dict.fromkeys(chains, np.inf)
        for _, (name, chain) in itertools.product(range(rounds), chains.items()):
            start = time.perf_counter()
            try:
                *_, last = jax.block_until_ready([chain(operands)[1] for _ in range(runs)])
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                _raise_unless_ours(error)
                last = None
            least[name] = min(least[name], (time.perf_counter() - start) / runs)
            if name != XLA and (not last or _has_nan(last[0])):
                return dict.fromkeys(chains, 1.0) | {name: np.inf}
        return least


def _has_nan(x: jax.Array) -> bool:
    return any(np.isnan(np.asarray(shard.data)).any() for shard in x.addressable_shards)


def _raise_unless_ours(error: Exception) -> None:
    """A lack of memory, say, is no kernel's fault."""
    if "jaxreduce:" not in str(error):
        raise RuntimeError(str(error)) from error
