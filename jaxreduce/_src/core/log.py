"""Warnings about the machine, which would otherwise come from every call in a program."""

import functools
import warnings


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
