"""Fusing does not keep XLA from making fewer or smaller collectives of a program's."""

import absent_gpus
import fusable
import pytest
from fusable_cases import CASES

import jaxreduce as jr

pytestmark = absent_gpus.needs_plugin

NAMES = [name for name, case in CASES.items() if "XLA merges" in case.reason]
NAMES += ["a sum over one axis after the other", "automatic sum for uneven shards"]


@pytest.mark.parametrize("name", NAMES)
def test_no_more_bytes_are_sent(name, monkeypatch):
    devices = absent_gpus.pretend(monkeypatch).devices

    def bytes_sent(fuse):
        with (
            fusable.at_any_size(),
            jr.enable(implementation="native", algorithm="two_shot", fuse=fuse),
        ):
            rows = jr.explain(CASES[name].program.lower(devices).compile())
        return sum(row.bytes_sent * row.count for row in rows)

    assert 0 < bytes_sent(True) <= bytes_sent(False)
