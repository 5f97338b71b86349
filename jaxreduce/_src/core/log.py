"""The `jaxreduce` logger, and warnings."""

import functools
import inspect
import logging
import os
import traceback
import warnings

from jaxreduce._src import compat

logger = logging.getLogger("jaxreduce")


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the user's line, however many frames of JAX and jaxreduce lie in between."""
    files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(inspect.currentframe()))
    levels = (level for level, file in enumerate(files, 1) if compat.is_user_file(file))
    warnings.warn(message, category, stacklevel=next(levels, 1))


@functools.cache
def warn_once(message: str) -> None:
    """For a problem with the machine, which every call in a program would otherwise report."""
    warn(message, RuntimeWarning)


def _configure(setting: str) -> None:
    if setting.lower() in ("1", "true"):
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(name)s: %(message)s"))
        handler.addFilter(lambda _: not logging.root.handlers)  # those would print it again
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
    elif setting.lower() not in ("", "0", "false"):
        warn_once(f"jaxreduce: JAXREDUCE_DEBUG is {setting!r}. Set it to 1 or 0, or unset it.")


_configure(os.environ.get("JAXREDUCE_DEBUG", ""))
