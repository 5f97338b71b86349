"""Steps that several processes take together, through `jax.distributed`'s key-value store.

Each process posts a report, and the first one reads them all and posts the step's verdict. One that
runs out of time posts a verdict of its own. A key can be written only once, so all get the same.
"""

import collections
import contextlib
import functools
import hashlib
import json
import time
from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxreduce._src import compat

_held = collections.Counter[str]()


class RefusalError(Exception):
    """One process couldn't take a step. All of them get this error, with the same message."""


class Conference:
    def __init__(self, topic: str, processes: Iterable[int], timeout: float, advice: str) -> None:
        """`advice` ends the error that a missing process causes."""
        self._processes, self._timeout, self._advice = sorted(processes), timeout, advice
        name = hashlib.sha256(f"{topic} {self._processes}".encode()).hexdigest()[:16]
        while True:  # skip those that the others held without us, and gave up on
            _held[name] += 1
            self._prefix, self._steps = f"jaxreduce/{name}/{_held[name]}", 0
            if _peek(f"{self._prefix}/1/verdict") is None:
                return

    def step(self, work: Callable[[], Any]) -> Callable[[int], Any]:
        """Returns once all have done their `work`, with a way to read each one's result as JSON."""
        key, _ = self._take(work, merge=False)
        return functools.cache(lambda process: json.loads(_peek(f"{key}/{process}"))["result"])

    def union(self, work: Callable[[], list[str]]) -> list[str]:
        """A step whose results are merged."""
        return self._take(work, merge=True)[1]

    def _take(self, work: Callable[[], Any], merge: bool) -> tuple[str, Any]:
        try:
            report = {"result": work()}
        except RuntimeError as error:
            report = {"error": str(error).removeprefix("jaxreduce: ")}
        self._steps += 1
        key, store = f"{self._prefix}/{self._steps}", compat.distributed_store()
        store.key_value_set(f"{key}/{jax.process_index()}", json.dumps(report))
        deadline = time.monotonic() + self._timeout
        if jax.process_index() == self._processes[0] or not wait_for(f"{key}/verdict", deadline):
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # another process was first
                store.key_value_set(f"{key}/verdict", json.dumps(self._judge(key, deadline, merge)))
        verdict = json.loads(_peek(f"{key}/verdict") or '{"missing": 0}')  # 0 serves the store
        if "missing" in verdict:
            raise silence(verdict["missing"], self._advice)
        if "error" in verdict:
            raise RefusalError(verdict["error"])
        return key, verdict["union"]

    def _judge(self, key: str, deadline: float, merge: bool) -> dict[str, Any]:
        reports = {}
        for process in self._processes:
            if (text := wait_for(f"{key}/{process}", deadline)) is None:
                return {"missing": process}
            reports[process] = json.loads(text)
        for process, report in reports.items():
            if "error" in report:
                return {"error": f"in process {process}, {report['error']}"}
        return {"union": merge and sorted({x for r in reports.values() for x in r["result"]})}


def wait_for(key: str, deadline: float) -> Any:
    """The key's text, or None if it isn't there by the deadline."""
    milliseconds = min(round((deadline - time.monotonic()) * 1000), 2**31 - 1)
    if milliseconds > 0:
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            return compat.distributed_store().blocking_key_value_get(key, milliseconds)
    return _peek(key)


def silence(process: int, advice: str) -> RuntimeError:
    return RuntimeError(
        f"jaxreduce: process {process} did not answer within JAXREDUCE_TIMEOUT. {advice}."
    )


def _peek(key: str) -> Any:
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        return compat.distributed_store().key_value_try_get(key)
    return None
