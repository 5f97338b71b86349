"""The numeric contract, in NumPy. Inputs are stacked: `xs[r]` is what rank r holds."""

import numpy as np


def total(xs):
    """The sum before its one rounding."""
    wide = np.float32 if xs.dtype.itemsize < 4 else xs.dtype
    with np.errstate(all="ignore"):
        result = xs[0].astype(wide)
        for x in xs[1:]:
            result = result + x.astype(wide)
    return result


def psum(xs):
    with np.errstate(all="ignore"):
        return total(xs).astype(xs.dtype)


def pmean(xs):
    with np.errstate(all="ignore"):
        return (total(xs) / np.float32(len(xs))).astype(xs.dtype)


def in_groups(reduce, xs, groups):
    """What each rank gets when `reduce` runs in each group of ranks."""
    results = {rank: reduce(xs[list(group)]) for group in groups for rank in group}
    return np.stack([results[rank] for rank in range(len(xs))])
