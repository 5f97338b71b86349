"""The `jaxreduce` logger, and warnings about the machine."""

import functools
import logging
import os
import warnings

logger = logging.getLogger("jaxreduce")


@functools.cache
def warn_once(message: str) -> None:
    """For a problem with the machine, which every call in a program would otherwise report."""
    warnings.warn(message, RuntimeWarning, stacklevel=2)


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
