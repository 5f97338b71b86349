"""Runs a user's program for `python -m jaxreduce run`: launcher.py OPTIONS [-m] NAME ARGS...

JAX reads its settings when it is imported, and the program may set them first. So this file is run
by its path in a new interpreter, and imports neither JAX nor jaxreduce until the program does.
"""

import atexit
import importlib.util
import json
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any


class _AfterImport:
    """A finder for `sys.meta_path`. Each of the two packages can be what imports the other."""

    def __init__(self, action: Callable[[], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        if name not in ("jax", "jaxreduce") or self not in sys.meta_path:
            return None
        position = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        sys.meta_path.insert(position, self)  # a program can ask for the spec, and import later
        execute = spec.loader.exec_module

        def execute_and_act(module: Any) -> None:
            sys.meta_path.remove(self)
            execute(module)
            self._action()

        spec.loader.exec_module = execute_and_act
        return spec


def main() -> None:
    _, options, *command = sys.argv
    summaries = [lambda: "the program did not import JAX"]

    def enable() -> None:
        from jaxreduce._src.tools.cli import run

        summaries.append(run.enable_and_watch(json.loads(options)))

    sys.meta_path.insert(0, _AfterImport(enable))
    atexit.register(lambda: print(f"jaxreduce: {summaries[-1]()}.", file=sys.stderr))
    sys.path.append(str(Path(__file__).parents[4]))  # `-m` may have found jaxreduce only in here

    is_module = command[0] == "-m"
    sys.argv = command[is_module:]
    if not sys.flags.safe_path:  # the first entry is this file's folder
        sys.path[0] = os.getcwd() if is_module else str(Path(sys.argv[0]).resolve().parent)
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
