"""Prepares an interpreter for `python -m jaxreduce run`. Python itself then runs the program.

`run` puts this folder on PYTHONPATH, so `site` imports this file. It removes its own traces first.
JAX reads its settings when it is imported, and the program may set them or bring a module of its
own under any name. So only what Python has built in or has loaded anyway is imported here.
"""

import _signal  # type: ignore[import-not-found]
import atexit
import marshal
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STDERR = 2


class _Run:
    """A finder for `sys.meta_path`, which enables jaxreduce once the program has imported JAX."""

    def __init__(self, options: "dict[str, Any]", root: str) -> None:
        self._options, self._root = options, root
        self._process, self._stderr = os.getpid(), _identity(_STDERR)
        self._is_importing = False
        self._summary = lambda: "the program did not import JAX"

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name not in ("jax", "jaxreduce"):
            return None
        places = [path, [self._root]] if name == "jaxreduce" else [path]
        finders = [x for x in sys.meta_path if x is not self and hasattr(x, "find_spec")]
        specs = (finder.find_spec(name, place, target) for place in places for finder in finders)
        # Each of the two packages can be what imports the other.
        if (spec := next((x for x in specs if x and x.loader), None)) and not self._is_importing:
            self._enable_after(spec.loader)
        return spec

    def _enable_after(self, loader: "Any") -> None:
        def exec_module(module: "Any") -> None:
            del loader.exec_module
            self._is_importing = True
            try:
                loader.exec_module(module)
                if os.getpid() == self._process:
                    from jaxreduce._src.tools.cli import run

                    self._summary = run.enable_and_watch(self._options)
            finally:
                self._is_importing = False
            sys.meta_path[:] = [x for x in sys.meta_path if x is not self]

        loader.exec_module = exec_module

    def report(self) -> None:
        """The program may have closed stderr, and a file of its own may have that number now."""
        if os.getpid() == self._process and self._stderr and _identity(_STDERR) == self._stderr:
            _signal.signal(_signal.SIGPIPE, _signal.SIG_IGN)
            try:  # noqa: SIM105, contextlib is not loaded
                os.write(_STDERR, f"jaxreduce: {self._summary()}.\n".encode())
            except OSError:
                pass


def _identity(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _start() -> None:
    given = marshal.loads(bytes.fromhex(os.environ.pop("JAXREDUCE_RUN")))
    del os.environ["PYTHONPATH"]
    os.environb.update(given["environment"])
    sys.path.remove(folder := os.path.dirname(__file__))
    sys.path_importer_cache.pop(folder, None)
    sys.orig_argv[:] = given["orig_argv"]
    if given["flags"]:  # multiprocessing passes them on
        import collections

        flags = {name: getattr(sys.flags, name) for name in type(sys.flags).__match_args__}
        vars(sys)["flags"] = collections.namedtuple("flags", flags)(**flags | given["flags"])

    run = _Run(given["options"], given["root"])
    sys.meta_path.insert(0, run)
    atexit.register(run.report)  # the first, so it runs last

    # The user's own takes this module's place. If there is none, `site` expects that error.
    del sys.modules[__name__]
    __import__(__name__)


if __name__ == "sitecustomize":
    _start()
