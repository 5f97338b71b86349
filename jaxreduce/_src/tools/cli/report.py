"""What `run` prints. Whatever happens here, the program goes on, and is hardly delayed."""

import collections
import dataclasses
import math
import sys
import time
from typing import Any

from jaxreduce._src.core.log import logger
from jaxreduce._src.tools import explain_compiled
from jaxreduce._src.tools.explain import (
    Explanation,
    count_ragged_dots,
    describe_ragged_dots,
    describe_share,
    percent,
    runs,
)
from jaxreduce._src.tools.explain_rows import Row

_FIRST_SECONDS, _SHARE_OF_TIME = 1.0, 0.01  # what reading the programs may cost


@dataclasses.dataclass
class Report:
    """It keeps only totals, because a program may compile without end."""

    prints_tables: bool = False
    programs: int = 0
    unread: int = 0
    native_bytes: int = 0
    total_bytes: int = 0
    native_calls: int = 0
    total_calls: int = 0
    our_ragged_dots: int = 0
    ragged_dots: int = 0
    bytes_by_reason: collections.Counter[str] = dataclasses.field(
        default_factory=collections.Counter
    )
    _start: float = dataclasses.field(default_factory=time.monotonic)
    _spent: float = 0

    def add(self, executable: Any) -> None:
        began = time.thread_time()
        allowed = _FIRST_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._start) - self._spent
        try:
            rows = _read(executable, math.inf if self.prints_tables else began + allowed)
            self._count(rows)
            if rows and self.prints_tables:
                name = executable.hlo_modules()[0].name
                print(f"jaxreduce: the calls of {name}\n{rows}", file=sys.stderr, flush=True)
        except Exception as error:
            logger.debug("run can't count a program's collectives: %r", error)
            self.unread += 1
        self._spent += time.thread_time() - began

    def summary(self) -> str:
        parts = [f"{self.unread} program(s) could not be counted"] if self.unread else []
        if self.programs:
            calls = (
                f"{percent(self.native_calls, self.total_calls)} of {self.total_calls:,} call(s)"
            )
            bytes_sent = describe_share(self.native_bytes, self.total_bytes)
            parts.append(
                f"over one run of each of {self.programs} program(s), {bytes_sent}, in {calls}"
            )
        parts += [f"most of the rest: {why}" for why, _ in self.bytes_by_reason.most_common(1)]
        if self.ragged_dots:
            parts.append(describe_ragged_dots(self.our_ragged_dots, self.ragged_dots))
        return "; ".join(parts) or "no compiled program had a collective or a ragged matmul"

    def _count(self, rows: Explanation) -> None:
        ours, total = count_ragged_dots(rows)
        self.our_ragged_dots += ours
        self.ragged_dots += total
        rows = Explanation(row for row in rows if row.operation != "ragged_dot")
        self.programs += bool(rows)
        self.native_bytes += rows.native_bytes
        self.total_bytes += rows.total_bytes
        for row in rows:
            self.total_calls += runs(row)
            if row.implementation == "native":
                self.native_calls += runs(row)
            else:
                self.bytes_by_reason[str(row.reason)] += runs(row) * (row.bytes_sent or 0)


def _read(executable: Any, deadline: float) -> Explanation:
    rows, unread = list[Row](), explain_compiled.rows(executable)
    while time.thread_time() < deadline:
        if (row := next(unread, None)) is None:
            return Explanation(rows)
        rows.append(row)
    raise TimeoutError("it would slow the program")
