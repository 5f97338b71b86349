"""Counts the steps that Python takes, which no load on the machine changes."""

import sys


def steps(function, *args):
    """Each line that runs, and each call and return."""
    count, outer = 0, sys.gettrace()

    def note(*_):
        nonlocal count
        count += 1
        return note

    sys.settrace(note)
    try:
        function(*args)
    finally:
        sys.settrace(outer)
    return count


def assert_linear(steps_at, size):
    """A quadratic number of steps would grow 16 times."""
    assert steps_at(4 * size) <= 5 * steps_at(size)
