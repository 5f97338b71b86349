"""Runs a test in several processes of one `jax.distributed` job, all on this machine."""

import contextlib
import dataclasses
import os
import random
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import oracle
import pytest
from harness import IS_SPLIT, ON_GPU, assert_same_bits, finish, make_mesh, start_python

from jaxreduce._src.runtime import discovery


def _free_port():
    """Below the ports that the system hands out, one of which another test could get meanwhile."""
    while True:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port := random.SystemRandom().randrange(10_000, 16_000)))
            return port


def run_processes(code, devices, environments=None, succeed=True, **environment):
    """Process p has `devices[p]` devices, and the variables `environments[p]` too."""
    address = f"127.0.0.1:{_free_port()}"
    processes = []
    for p, count in enumerate(devices):
        first = sum(devices[:p])
        own = {"EMULATOR_FIRST_GPU": str(first), "NCCL_SOCKET_IFNAME": "lo", **environment}
        own |= environments[p] if environments else {}
        ids, disguise = None, ""
        if ON_GPU and IS_SPLIT:
            ids = list(range(count))
            if max(devices) == 1:
                own["LD_LIBRARY_PATH"] = os.environ["LD_LIBRARY_PATH"].partition(":")[2]  # no shim
                own["CUDA_DEVICE_MAX_CONNECTIONS"] = "8"  # a GPU has only so many for all processes
                # Any NCCL lets processes share a GPU if it takes them for hosts. It reads this
                # later than jaxreduce does, which still sees the hosts that the test has named.
                disguise = f"jax.devices(); import os; os.environ['NCCL_HOSTID'] = 'process {p}'"
        elif ON_GPU:
            if sum(devices) > jax.device_count():
                pytest.skip(f"needs {sum(devices)} devices")
            ids = list(range(first, first + count))
        join = (
            f"jax.config.update('jax_num_cpu_devices', {count})\n"
            f"jax.distributed.initialize('{address}', {len(devices)}, {p}, {ids}, "
            "initialization_timeout=100, heartbeat_timeout_seconds=20)\n"
            f"{disguise}\nfrom cluster import assert_own_shards"
        )
        processes.append(start_python(code, join, **own))
    with ThreadPoolExecutor(len(processes)) as pool:
        results = list(pool.map(finish, processes))
    if succeed:
        report = "\n".join(result.stdout + result.stderr for result in results)
        assert [result.returncode for result in results] == [0] * len(devices), report
    return results


def on_hosts(*names):
    return [{"NCCL_HOSTID": name} for name in names]


def assert_own_shards(actual, expected):
    """`expected` is broadcast over the ranks."""
    expected = np.broadcast_to(expected, actual.shape)
    for shard in actual.addressable_shards:
        assert_same_bits(np.asarray(shard.data), expected[shard.index])


def pose(monkeypatch, hosts):
    """This process's first devices then seem to be on these hosts. Returns their mesh."""
    real = discovery.topology_of

    def disguised(devices):
        topology = real(devices)
        moved = {id: dataclasses.replace(x, host=hosts[id]) for id, x in topology.devices.items()}
        return dataclasses.replace(topology, devices=moved)

    monkeypatch.setattr(discovery, "topology_of", disguised)
    return make_mesh(i=len(hosts))


def of_each_host(xs, hosts):
    """The sums that cross between hosts: the ranks' own values, if the hosts have no hierarchy."""
    ranks = [[r for r, host in enumerate(hosts) if host == name] for name in dict.fromkeys(hosts)]
    if len({*map(len, ranks)}) > 1 or len(ranks) == len(hosts):
        return xs
    return np.stack(
        [(oracle.total if xs.dtype == np.float16 else oracle.psum)(xs[r]) for r in ranks]
    )
