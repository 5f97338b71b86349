"""The platforms that have native kernels."""

import dataclasses

from jaxreduce._src.core import constants


@dataclasses.dataclass(frozen=True, kw_only=True)
class Platform:
    extension: str  # the module in jaxreduce._src
    xla_name: str
    vector_bytes: int  # a collective's operand is padded to a multiple of this
    # If true, ranks exchange data through a communicator's workspaces. Groups can then span
    # processes, and each program runs a prologue. If false, ranks share one address space.
    has_communicators: bool


# By JAX's name.
PLATFORMS = {
    "cpu": Platform(extension="_cpu", xla_name="cpu", vector_bytes=1, has_communicators=False),
    "cuda": Platform(
        extension="_cuda",
        xla_name="CUDA",
        vector_bytes=constants.VECTOR_BYTES,
        has_communicators=True,
    ),
}
