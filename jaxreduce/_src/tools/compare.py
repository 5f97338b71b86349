"""`compare`: times a step with XLA's collectives and with ours, and checks that they agree."""

import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jaxreduce._src.core.log import warn
from jaxreduce._src.core.options import Algorithm, Compression, Implementation, Options
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes.hlo import api, compiling, settings
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.passes.where import Where
from jaxreduce._src.runtime import lifecycle
from jaxreduce._src.tools import agreement, explain_compiled, tables
from jaxreduce._src.tools.contents import Contents
from jaxreduce._src.tools.step_state import State

_WARM_UP_RUNS = 3  # XLA builds its CUDA graphs in the second run, and our calls are warm after it
_FEWEST_ROUNDS, _MOST_ROUNDS, _SECONDS = 7, 200, 2.0
_ROUNDS_WITH_PEERS = 20  # processes must run the same steps, so no clock can decide
_LONGEST_PATH = 256  # characters, each of which takes up to 12 bytes in JSON


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found. It prints as a table.

    Attributes:
      xla_seconds: the median time of a step with XLA's collectives.
      seconds: the same under `enable`.
      error: the relative L2 distance between the two steps' values of `leaf`. If the leaf replaces
        an argument, it is the relative L1 distance between its two changes.
      tolerance: the largest error of that leaf that rounding and the compression explain.
      leaf: the path of the result that is worst for its tolerance, such as `result[0]['w']` or
        `args[0].linear.kernel`. None if all results are equal.
      is_conclusive: False if most results differ, but magnify rounding so much that this shows
        nothing. `agrees` is then False too.
    """

    xla_seconds: float
    seconds: float
    error: float
    tolerance: float
    leaf: str | None = None
    is_conclusive: bool = True

    @property
    def speedup(self) -> float:
        """Above 1 if the step is faster with jaxreduce."""
        return self.xla_seconds / self.seconds

    @property
    def agrees(self) -> bool:
        return self.is_conclusive and self.error <= self.tolerance

    def __repr__(self) -> str:
        finding = "DISAGREES" if self.is_conclusive else "INCONCLUSIVE"
        verdict = f"{self.error:.1e}, {'agrees' if self.agrees else f'{finding} in {self.leaf}'}"
        rows = [
            ["xla", self.xla_seconds * 1e3, 1.0, None],
            ["jaxreduce", self.seconds * 1e3, self.speedup, verdict],
        ]
        return tables.format_table(["collectives", "ms a step", "speedup", "relative error"], rows)


def compare(
    fn: Callable[..., Any],
    /,
    *args: Any,
    where: Where = None,
    fuse: bool = True,
    tune: bool = True,
    compression: Compression | None = None,
    forward_compression: Compression | None = None,
    deterministic: bool = False,
    algorithm: Algorithm | None = None,
    implementation: Implementation | None = None,
) -> Comparison:
    """Times `fn(*args)` without and with `enable`, compares the results, and prints both.

    The two versions take turns, and each step is timed until its results are ready. Every step
    starts from the same state, and yours stays as it is. That covers donated arrays, refs, NNX
    objects and other Python objects, among the arguments or in what `fn` closes over. What the step
    changes in them counts as a result.

    It warns if any leaf of the results differs by more than rounding and the compression explain.
    A leaf that replaces an argument, such as a weight, is judged by its change. Before it warns, it
    runs XLA's version on slightly different floats, to excuse the leaves that magnify rounding.

    With several processes, call it in each. All get the same verdict.

    Args:
      fn: a jitted function, or one that calls jitted functions.

    The other arguments are those of `enable`.

    Raises:
      ValueError: if both versions are the same, because `fn` is compiled, or has nothing for
        `enable` to replace. With a single device, the latter gives only a warning.
    """
    options = Options(
        compression=compression,
        forward_compression=forward_compression,
        deterministic=deterministic,
        algorithm=algorithm,
        implementation=implementation,
    )
    comparison = measure(fn, args, api.checked_settings(options, where, fuse, tune))
    if jax.process_index() == 0:
        print(comparison)
    if not comparison.agrees:
        difference = f"the results differ by {comparison.error:.1e} in {comparison.leaf}"
        if not comparison.is_conclusive:
            difference += ", as they would after any rounding. Compare one step, or its logits"
        warn(f"jaxreduce.compare: {difference}.", RuntimeWarning)
    return comparison


def measure(fn: Callable[..., Any], args: Sequence[Any], chosen: Settings) -> Comparison:
    chosen = dataclasses.replace(chosen)  # JAX has no program for these, so each one is observed
    step, versions = _Step(fn, args), (None, chosen)
    verdict = _judge(step, chosen)
    for version in versions * _WARM_UP_RUNS:
        step.seconds(version)

    rounds, deadline = list[list[float]](), time.perf_counter() + _SECONDS
    while not _has_enough(len(rounds), deadline):
        rounds.append([step.seconds(version) for version in versions])
    lifecycle.check()
    theirs, ours = map(statistics.median, zip(*rounds, strict=True))
    return Comparison(theirs, ours, *dataclasses.astuple(verdict))


def _judge(step: "_Step", chosen: Settings) -> agreement.Verdict:
    expected, executables = step.results(None), list[Any]()
    compiling.observers.append(executables.append)
    try:
        actual = step.results(chosen)
    finally:
        compiling.observers.remove(executables.append)
    own = agreement.judge(
        step.state.arrays,
        expected,
        actual,
        compression=codecs.coarsest(chosen.options.compressions.values()),
        rerun=lambda nudge: step.results(None, nudge),
    )
    verdict = agreement.worst(_of_all_processes(own))
    if verdict.leaf is None and step.state.has_executable:
        raise ValueError(
            "jaxreduce.compare: the step holds a program that is already compiled, which would be "
            "compared with itself. Pass the jitted function, without .lower(...).compile()."
        )
    if verdict.leaf is None and not any(map(explain_compiled.had_calls_to_replace, executables)):
        problem = "jaxreduce.compare: the step has no collective of XLA's and no lax.ragged_dot"
        if jax.device_count() > 1:
            raise ValueError(
                f"{problem}, so it would be compared with itself. Pass a jitted function without "
                "swap_psum, and shard its arguments over several devices."
            )
        warn(f"{problem}, because JAX has one device. Both versions are the same.")
    return verdict


def _of_all_processes(own: agreement.Verdict) -> list[agreement.Verdict]:
    if jax.process_count() == 1:
        return [own]
    text = json.dumps(
        [own.error, own.tolerance, own.leaf and own.leaf[-_LONGEST_PATH:], own.is_conclusive]
    )
    padded = np.frombuffer(text.encode().ljust(16 * _LONGEST_PATH), np.uint8)
    with settings.in_this_thread(None):
        texts = multihost_utils.process_allgather(padded)
    return [agreement.Verdict(*json.loads(x.tobytes())) for x in texts]


def _has_enough(rounds: int, deadline: float) -> bool:
    if jax.process_count() > 1:
        return rounds >= _ROUNDS_WITH_PEERS
    return rounds >= (_FEWEST_ROUNDS if time.perf_counter() > deadline else _MOST_ROUNDS)


class _Step:
    def __init__(self, fn: Callable[..., Any], args: Sequence[Any]) -> None:
        self._fn, self.state = fn, State(fn, args)
        self._may_donate = type(fn) is not type(jax.jit(len)) or _donates(fn, args)
        self._donated: set[str] = set()
        self._stores = False  # results in its state, which take time to find

    def results(self, chosen: Settings | None, nudge: agreement.Nudge | None = None) -> Any:
        """What it returns, and its state afterwards. New arrays are moved to the host."""
        given = {
            path: _copy(x) if self._may_donate and isinstance(x, jax.Array | np.ndarray) else x
            for path, x in self.state.arrays.items()
        }
        if nudge:
            given = {path: agreement.nudged(x, nudge) for path, x in given.items()}
        with self.state.lent(given) as args:
            with settings.in_this_thread(chosen):
                returned = self._fn(*args)
            self._donated |= {path for path, x in given.items() if _is_deleted(x)}
            self._stores |= not {*map(id, self.state.pending())} <= {*map(id, given.values())}
            results = {"result": jax.tree.map(_to_host, returned)}
            for path, x in self.state.read(args).items():
                is_kept = x is given.get(path) and isinstance(x, jax.Array)
                results[path] = self.state.arrays[path] if is_kept else _to_host(x)
            return results

    def seconds(self, chosen: Settings | None) -> float:
        given = {
            path: _copy(x)
            for path, x in self.state.arrays.items()
            if path in self._donated or (self._may_donate and isinstance(x, np.ndarray))
        }
        with self.state.lent(given) as args, settings.in_this_thread(chosen):
            _wait_for([*given.values(), *self.state.pending()])
            start = time.perf_counter()
            returned = self._fn(*args)
            _wait_for([*jax.tree.leaves(returned), *(self.state.pending() if self._stores else ())])
            return time.perf_counter() - start


def _donates(fn: Any, args: Sequence[Any]) -> bool:
    with settings.in_this_thread(None):
        return any(x.donated for x in jax.tree.leaves(fn.trace(*args).args_info))


def _copy(x: Any) -> Any:
    if isinstance(x, np.ndarray):
        return x.copy()
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):  # jax 0.10 would return the same buffer
        return jax.random.wrap_key_data(_copy(jax.random.key_data(x)), impl=jax.random.key_impl(x))
    return jax.device_put(x, may_alias=False)


def _is_deleted(x: Any) -> bool:
    return isinstance(x, jax.Array) and x.is_deleted()


def _wait_for(values: list[Any]) -> None:
    jax.block_until_ready([x for x in values if isinstance(x, jax.Array) and not x.is_deleted()])


def _to_host(x: Any) -> Any:
    if isinstance(x, jax.Ref):
        x = x[...]
    if _is_deleted(x):
        return None
    if isinstance(x, jax.Array | np.ndarray):
        return agreement.to_host(x).copy()
    arrays = Contents({"": x}).arrays  # in an object that is no pytree
    return {path: _to_host(array) for path, array in arrays.items()} or x
