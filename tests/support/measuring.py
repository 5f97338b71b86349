"""Lets `enable` measure, with times that the test dictates and kernels that it has broken."""

import dataclasses
import math

import jax

from jaxreduce._src.lowering import custom_calls
from jaxreduce._src.passes.hlo.measuring import collectives, contest, session
from jaxreduce._src.runtime import backends, measurements

SMALL, TWO_TRIPS = "peer one_shot low_latency", "peer two_shot low_latency"


class Stopwatch:
    """Every contender still runs. It then gets the seconds in `seconds`, or else one."""

    def __init__(self, monkeypatch, folder, **seconds):
        self.seconds, self.contests = {"xla": 2} | seconds, []
        monkeypatch.setenv("JAXREDUCE_MEASURE", "1")
        monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
        monkeypatch.setattr(collectives, "_MOST_CALLS", 1)
        monkeypatch.setattr(contest, "_ROUNDS", 2)
        monkeypatch.setattr(session, "SECONDS", 1000)
        time = contest.Contest._time

        def dictated(running, chains, rounds, runs):
            if rounds > 1:
                self.contests.append([*chains])
            real = time(running, chains, 1, 1)
            return {n: real[n] if math.isinf(real[n]) else self.seconds.get(n, 1) for n in real}

        monkeypatch.setattr(contest.Contest, "_time", dictated)
        self.restart()

    def restart(self):
        """As if the process were a new one."""
        measurements._known.clear()
        measurements._new_faults.clear()
        backends._gpus.clear()
        self.contests.clear()
        jax.clear_caches()


def sabotage(monkeypatch, fault, *names):
    """Those kernels of a sum then give the mean, or wait for a device that never comes."""
    describe = custom_calls.describe_launch

    def broken(name, launch, *args, **attributes):
        native = launch.native
        if native.kernel.name in names and fault == "wrong":
            attributes["mean"] = True
        elif native.kernel.name in names:
            groups = tuple((*group, max(group) + 1) for group in native.groups)
            native = dataclasses.replace(native, groups=groups)
        return describe(name, dataclasses.replace(launch, selection=native), *args, **attributes)

    monkeypatch.setattr(custom_calls, "describe_launch", broken)
