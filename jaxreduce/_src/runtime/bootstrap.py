"""Steps that several processes take together, through `jax.distributed`'s key-value store.

Each process posts a report. The lowest-numbered process reads all reports and posts the step's
outcome. A process that times out posts an outcome of its own. A key can be written only once, so
all processes read the same outcome.
"""

import collections
import contextlib
import functools
import json
import time
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax

from jaxreduce._src import compat
from jaxreduce._src.core.digests import digest

_begun = collections.Counter[str]()  # how many bootstraps of each name have begun
_erased = collections.Counter[str]()  # and how many have had their keys deleted

_SLICE = 1.0  # seconds; Python hears Ctrl-C only between waits


class SetupError(Exception):
    """One process couldn't take a step. All of them get this error, with the same message."""


class FatalSetupError(Exception):
    """Like `SetupError`, for a problem that a fallback to XLA must not hide."""


class Bootstrap:
    """A context manager. An interruption, by Ctrl-C say, fails a step in every process.

    An interruption that comes after a step's outcome is raised at the next step or at the end of
    the `with` block, so that the processes still agree on what has been done.
    """

    def __init__(self, topic: str, processes: Iterable[int], timeout: float, advice: str) -> None:
        """`advice` ends the error that a missing process causes."""
        self._processes, self._timeout, self._advice = sorted(processes), timeout, advice
        if not compat.distributed_store():
            raise RuntimeError(
                f"jaxreduce: processes {self._processes} must take this step together, and "
                "jax.distributed is not running. Take it before jax.distributed.shutdown()."
            )
        self._interruption: BaseException | None = None
        self._leads = jax.process_index() == self._processes[0]
        self._name = digest(topic, self._processes)
        while True:  # skip the bootstraps in which the others timed out without this process
            _begun[self._name] += 1
            self._prefix, self._steps = f"jaxreduce/{self._name}/{_begun[self._name]}", 0
            if _peek(f"{self._prefix}/1/outcome") is None:
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._raise_interruption()

    def step(self, work: Callable[[], Any]) -> Callable[[int], Any]:
        """Returns once all have done their `work`, with a way to read each one's result as JSON."""
        key, _ = self._take(work, merge=False)
        return functools.cache(lambda process: json.loads(_peek(f"{key}/{process}"))["result"])

    def union(self, work: Callable[[], list[str]]) -> list[str]:
        """A step that returns the union of all processes' results."""
        return self._take(work, merge=True)[1]

    def _take(self, work: Callable[[], Any], merge: bool) -> tuple[str, Any]:
        self._steps += 1
        key = f"{self._prefix}/{self._steps}"
        try:
            self._raise_interruption()
            compat.distributed_store().key_value_set(f"{key}/{jax.process_index()}", _report(work))
            deadline = time.monotonic() + self._timeout
            if self._leads or not wait_for(f"{key}/outcome", deadline):
                _post_outcome(key, self._decide(key, deadline, merge))
        except BaseException as interruption:
            self._interruption = interruption
            _post_outcome(key, {"missing": jax.process_index()})
        outcome = json.loads(_peek(f"{key}/outcome") or '{"missing": 0}')  # 0 serves the store
        if "missing" in outcome:
            self._raise_interruption()
            raise timeout_error(outcome["missing"], self._advice)
        self._erase_earlier_ones()
        if "error" in outcome:
            raise (FatalSetupError if outcome["fatal"] else SetupError)(outcome["error"])
        return key, outcome["union"]

    def _raise_interruption(self) -> None:
        interruption, self._interruption = self._interruption, None
        if interruption:
            raise interruption

    def _erase_earlier_ones(self) -> None:
        """Deletes earlier bootstraps' keys. Every process has reached this one."""
        while self._leads and _erased[self._name] + 1 < _begun[self._name]:
            _erased[self._name] += 1
            key = f"jaxreduce/{self._name}/{_erased[self._name]}"
            compat.distributed_store().key_value_delete(key)

    def _decide(self, key: str, deadline: float, merge: bool) -> dict[str, Any]:
        reports = {}
        for process in self._processes:
            if (text := wait_for(f"{key}/{process}", deadline, f"{key}/outcome")) is None:
                return {"missing": process}
            reports[process] = json.loads(text)
        for process, report in reports.items():
            if "error" in report:
                return report | {"error": f"in process {process}, {report['error']}"}
        return {"union": merge and sorted({x for r in reports.values() for x in r["result"]})}


def _report(work: Callable[[], Any]) -> str:
    try:
        return json.dumps({"result": work()})
    except (RuntimeError, FatalSetupError) as error:
        text = str(error).removeprefix("jaxreduce: ")
        return json.dumps({"error": text, "fatal": isinstance(error, FatalSetupError)})


def _post_outcome(key: str, outcome: dict[str, Any]) -> None:
    with contextlib.suppress(jax.errors.JaxRuntimeError):  # another process was first
        compat.distributed_store().key_value_set(f"{key}/outcome", json.dumps(outcome))


def first_answer(topic: str, answer: Callable[[], str]) -> str:
    """Every process gets the answer of the first that asks. None waits for another."""
    key = f"jaxreduce/answers/{topic}"
    if _peek(key) is None:
        with contextlib.suppress(jax.errors.JaxRuntimeError):  # another process was first
            compat.distributed_store().key_value_set(key, json.dumps(answer()))
    return json.loads(_peek(key) or '""')


def wait_for(key: str, deadline: float, unless: str | None = None) -> Any:
    """The key's text, or None if it isn't there by the deadline, or once the key `unless` is."""
    while (milliseconds := round(min(deadline - time.monotonic(), _SLICE) * 1000)) > 0:
        try:
            return compat.distributed_store().blocking_key_value_get(key, milliseconds)
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error) or (unless and _peek(unless)):
                break
    return _peek(key)


def timeout_error(process: int, advice: str) -> RuntimeError:
    return RuntimeError(
        f"jaxreduce: process {process} did not answer within JAXREDUCE_TIMEOUT. {advice}."
    )


def _peek(key: str) -> Any:
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return compat.distributed_store().key_value_try_get(key)
    return None
