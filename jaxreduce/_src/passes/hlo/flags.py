"""The flags of XLA's that the pass sets or heeds. `options` are those of one compilation."""

from typing import Any

import jax

from jaxreduce._src import compiler_compat
from jaxreduce._src.runtime import peer_info


def obstacle(options: Any) -> str | None:
    """Why the kernels can't be put into the program."""
    if peer_info.runs_calls_at_once(options):
        return f"XLA would run several calls at once under {peer_info.CONCURRENT}"
    if jax.config.values["jax_share_binary_between_hosts"] and jax.process_count() > 1:
        return "only one process compiles under jax_share_binary_between_hosts"
    if options.num_replicas > 1:
        return "the program has replicas instead of partitions"
    return None


def has_one_stream(options: Any) -> bool:
    """For all collectives."""
    name = "xla_gpu_experimental_enable_collective_multi_streaming"
    return compiler_compat.xla_flags(options).get(name, "false").lower() in ("false", "0")


def leave_sums_unpacked(options: Any, link: str) -> None:
    """XLA would copy the operands of a combined sum into one buffer, and the results out again.

    Such a sum starts only with its last gradient, and a slow link should not idle until then.
    """
    compiler_compat.disable_xla_pass(options, "all-reduce-contiguous")
    if link == "pcie":
        compiler_compat.default_xla_flag(
            options, "xla_gpu_all_reduce_combine_threshold_bytes", 4 << 20
        )


def use_no_graphs(options: Any) -> None:
    compiler_compat.set_xla_flag(options, "xla_gpu_enable_command_buffer", "")


def serialize_graphs(options: Any) -> None:
    """From jax 0.12, a graph runs a call beside its window, and ranks that share a GPU stall."""
    compiler_compat.default_xla_flag(options, "xla_gpu_command_buffer_scheduling_mode", "SERIALIZE")


def recompute_late(options: Any) -> None:
    """On CPUs, jax 0.10 drops the barrier of a `checkpoint`, and its scheduler starts all it can.

    A recomputed collective of lax's is merged with its original, but ours would be held beside it.
    """
    if jax.__version_info__ < (0, 11):
        compiler_compat.default_xla_flag(options, "xla_cpu_scheduler_type", 1)  # it saves memory
