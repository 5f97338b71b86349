"""Compiles for H100s on a machine that has none. It takes JAX's CUDA plugin, but no driver."""

import dataclasses
import functools

import jax
import machines
import numpy as np
import pytest
from jax.experimental import topologies
from jax.sharding import Mesh

from jaxreduce._src.core.programs import PREFIX, PROLOGUE
from jaxreduce._src.passes.hlo.late.finding import FUSED_SUM, WITH_A_MATMUL
from jaxreduce._src.runtime import backends, communicators, discovery

needs_plugin = pytest.mark.for_gpus  # conftest.py skips these tests without it

# XLA's GpuTargetConfigProto, with the figures of the H100 SXM's data sheet.
_H100 = """
platform_name: "CUDA"
device_description_str: "H100"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  name: "H100"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0"
  runtime_version: "13.0.0"
  device_interconnect_info { active_links: 18 }

  core_count: 132
  fpus_per_core: 128
  clock_rate_ghz: 1.98
  device_memory_size: 80000000000
  memory_bandwidth: 3350000000000
  l2_cache_size: 50000000

  threads_per_warp: 32
  threads_per_core_limit: 2048
  registers_per_core_limit: 65536
  shared_memory_per_core: 233472

  threads_per_block_limit: 1024
  registers_per_block_limit: 65536
  shared_memory_per_block: 49152
  shared_memory_per_block_optin: 232448
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""


@functools.cache
def devices(count, hosts=1):
    return topologies.get_topology_desc(
        platform="cuda", target_config=_H100, topology=f"1x{hosts}x{count // hosts}"
    ).devices


@functools.cache
def _register_targets():
    """XLA wants a handler for each target, though none will run. Any handler will do."""
    targets = backends.load("cpu").targets
    fused = [FUSED_SUM, *(PREFIX + name for name in WITH_A_MATMUL.values())]
    for name in {*targets, PROLOGUE, "jaxreduce_ragged_dot", "jaxreduce_quantize_weights", *fused}:
        jax.ffi.register_ffi_target(name, targets["jaxreduce_all_reduce"]["execute"], "CUDA")


def pretend(monkeypatch, transport="auto", count=4, hosts=1, **gpu):
    """Returns a mesh of the devices. jaxreduce then takes a host's for GPUs that NVLink joins."""
    _register_targets()
    extension = backends.load("cpu")
    names = [f"{i * hosts // count:04}" for i in range(count)]
    topology = dataclasses.replace(machines.describe(hosts=names, **gpu), transport=transport)
    monkeypatch.setattr(backends, "platform_of", lambda c: c.platform.replace("gpu", "cuda"))
    monkeypatch.setattr(backends, "load", lambda _: extension)
    monkeypatch.setattr(discovery, "topology_of", lambda _: topology)
    monkeypatch.setattr(discovery, "why_no_gemm", lambda _: None)
    monkeypatch.setattr(communicators, "ensure", lambda *_, **__: None)
    return Mesh(np.array(devices(count, hosts)), ("i",))
