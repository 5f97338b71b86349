"""Fast, reproducible collectives for JAX on GPU meshes."""

from jaxreduce._src.backends import check
from jaxreduce._src.barrier import barrier
from jaxreduce._src.psum import pmean, psum, pvary

__all__ = ["barrier", "check", "pmean", "psum", "pvary"]
