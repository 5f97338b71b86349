"""Times versions of a step against each other."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax

WARM_UP_STEPS = 3  # XLA builds its CUDA graphs in the second run, and our calls are warm after it
FEWEST_LOOPS, MOST_LOOPS, SECONDS = 5, 15, 3.0
FEWEST_STEPS, MOST_STEPS = 2, 20


def warm_up(step: Callable[[], Any]) -> None:
    for _ in range(WARM_UP_STEPS):
        jax.block_until_ready(step())


def seconds_in_a_loop(
    versions: Sequence[Callable[[], Any]], loop_seconds: float = 0.1
) -> list[float]:
    """A step's median time where the host does not wait for each. The versions take turns."""
    for step in versions:
        warm_up(step)
    fitting = round(loop_seconds / _loop(versions[0], 1))
    length = min(max(fitting, FEWEST_STEPS), MOST_STEPS)
    rounds, deadline = list[list[float]](), time.perf_counter() + SECONDS
    while len(rounds) < (FEWEST_LOOPS if time.perf_counter() > deadline else MOST_LOOPS):
        rounds.append([_loop(step, length) for step in versions])
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def _loop(step: Callable[[], Any], length: int) -> float:
    start = time.perf_counter()
    for _ in range(length):
        result = step()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / length
