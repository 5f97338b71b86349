"""What `enable` was given."""

import dataclasses
import functools

import jax

from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.where import Where
from jaxreduce._src.runtime import tuning


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """JAX compares these at every call of a jitted function, so equal ones are one object."""

    options: Options
    where: Where
    tuning_checksum: str

    @classmethod
    def of(cls, options: Options, where: Where) -> "Settings":
        return _interned(options, where, tuning.checksum())


_interned = functools.lru_cache(Settings)

# Settings, or None. It is part of the key of each of JAX's caches in memory.
current = jax.make_user_context(None)
