"""Fast, reproducible collectives for JAX on GPU meshes."""

from jaxreduce._src.backends import check
from jaxreduce._src.barrier import barrier
from jaxreduce._src.halves import all_gather, psum_scatter
from jaxreduce._src.psum import pmean, psum, pvary

__all__ = ["all_gather", "barrier", "check", "pmean", "psum", "psum_scatter", "pvary"]
