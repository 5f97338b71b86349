"""The last line of `run`. Whatever happens here, the program goes on, and is hardly delayed."""

import dataclasses
import time
from typing import Any

from jaxreduce._src.core.log import logger
from jaxreduce._src.tools import explain_compiled
from jaxreduce._src.tools.explain import Explanation, describe_share
from jaxreduce._src.tools.explain_rows import Row

_FIRST_SECONDS, _SHARE_OF_TIME = 1.0, 0.01  # what reading the programs may cost


@dataclasses.dataclass
class Report:
    """It keeps only totals, because a program may compile without end."""

    programs: int = 0
    unread: int = 0
    native_bytes: int = 0
    total_bytes: int = 0
    _start: float = dataclasses.field(default_factory=time.monotonic)
    _spent: float = 0

    def add(self, executable: Any) -> None:
        began = time.thread_time()
        allowed = _FIRST_SECONDS + _SHARE_OF_TIME * (time.monotonic() - self._start) - self._spent
        try:
            rows = _read(executable, began + allowed)
            self.native_bytes += rows.native_bytes
            self.total_bytes += rows.total_bytes
            self.programs += bool(rows)
        except Exception as error:
            logger.debug("run can't count a program's collectives: %r", error)
            self.unread += 1
        self._spent += time.thread_time() - began

    def summary(self) -> str:
        bytes_sent = describe_share(self.native_bytes, self.total_bytes)
        parts = [f"{self.unread} program(s) could not be counted"] if self.unread else []
        if self.programs:
            parts.append(f"over one run of each of {self.programs} program(s), {bytes_sent}")
        return "; ".join(parts) or "no compiled program had a collective"


def _read(executable: Any, deadline: float) -> Explanation:
    rows, unread = list[Row](), explain_compiled.rows(executable)
    while time.thread_time() < deadline:
        if (row := next(unread, None)) is None:
            return Explanation(rows)
        rows.append(row)
    raise TimeoutError("it would slow the program")
