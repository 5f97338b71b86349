"""What `enable` was given."""

import contextlib
import contextvars
import dataclasses
import functools
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager

import jax

from jaxreduce._src import compiler_compat
from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.where import Where
from jaxreduce._src.planning.plans import Trial
from jaxreduce._src.runtime import tuning


@dataclasses.dataclass(frozen=True, eq=False)
class Settings:
    """JAX compares these at every call of a jitted function, so equal ones are one object."""

    options: Options
    where: Where
    tuning_checksum: str
    fuse: bool = False
    tune: bool = False
    trial: Trial | None = None  # if the program only serves to time that kernel

    @classmethod
    def of(cls, options: Options, where: Where, fuse: bool, tune: bool) -> "Settings":
        return _interned(options, where, tuning.checksum(), fuse, tune)


_interned = functools.lru_cache(Settings)

# Settings, or None. It is part of the key of each of JAX's caches in memory.
current = jax.make_user_context(None)

_ASSUMED = "jaxreduce: settings"  # among a pending call's locals: those in its key

_lock = threading.Lock()
_open: list["Block"] = []
_own = contextvars.ContextVar("has own settings", default=False)


class Block:
    """Making one changes the settings of all threads. A `with` statement then undoes that."""

    def __init__(self, new: Settings | None) -> None:
        with _lock:
            self._earlier = _change_to(new)

    def __enter__(self) -> None:
        with _lock:
            _open.append(self)

    def __exit__(self, *_: object) -> None:
        with _lock:
            later = _open[_open.index(self) + 1 :]
            _open.remove(self)
            if later:  # another thread's block began within this one, and outlasts it
                later[0]._earlier = self._earlier
            else:
                _change_to(self._earlier)


@contextlib.contextmanager
def in_this_thread(chosen: Settings | None) -> Iterator[Settings | None]:
    outer = _own.set(True)
    try:
        with current(chosen):
            yield chosen
    finally:
        _own.reset(outer)


def of_this_compilation() -> AbstractContextManager[Settings | None]:
    """Those under which JAX will store the executable, whatever other threads have done since."""
    with _lock:
        call = None if _own.get() else next(compiler_compat.pending_calls(sys._getframe()), None)
        return in_this_thread(call.f_locals.get(_ASSUMED, current.value) if call else current.value)


def _change_to(new: Settings | None) -> Settings | None:
    """Returns the old ones. A call that is under way has already put them in its key."""
    old = current.get_global()
    current.set_global(new)
    for top in sys._current_frames().values():
        for call in compiler_compat.pending_calls(top):
            call.f_locals.setdefault(_ASSUMED, old)
    return old
