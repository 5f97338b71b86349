"""What `enable` was given."""

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Iterator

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


class _Switch:
    """Changes the settings of all threads, and keeps JAX's caches true to them.

    A jitted function's key is read when it is called, and the settings when it is compiled. If
    another thread changes them in between, the executable is stored under the old ones. So if a
    thread compiles after another's change, the next change begins a new generation of keys.
    """

    def __init__(self) -> None:
        self._lock, self._generation = threading.Lock(), jax.make_user_context(0)
        self._changer: threading.Thread | None = None
        self._keys_may_lie = False

    def change_to(self, new: Settings | None) -> Settings | None:
        """Returns the old ones."""
        with self._lock:
            if (old := current.get_global()) is not new:
                self._generation.set_global(self._generation.get_global() + self._keys_may_lie)
                self._changer, self._keys_may_lie = threading.current_thread(), False
                current.set_global(new)
            return old

    @contextlib.contextmanager
    def pinned(self) -> Iterator[Settings | None]:
        """For a compilation, which then sees no other thread's change."""
        with self._lock:
            self._keys_may_lie |= self._changer not in (None, threading.current_thread())
            chosen = current.value
        with current(chosen):
            yield chosen


switch = _Switch()
