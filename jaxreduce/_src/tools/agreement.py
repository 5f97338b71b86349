"""Judges whether two versions of a step agree. Each leaf of their results is judged alone.

A leaf that replaces an argument is judged by its change, because a training step moves its weights
so little that they would agree without it. Some leaves magnify any rounding: a gradient that is
zero in theory, its update under Adam, or an argmax near a tie. Those are found by experiment.
If most of the results are that unsteady, as a long sampled decode is, nothing can be concluded.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreduce._src.numerics import codecs

Nudge = Callable[[np.ndarray], np.ndarray]

_ROUNDING_TOLERANCE = 2**-5  # a step may add in bfloat16, whatever the dtype of its results
_EXPERIMENTS = 4
_WIDEST_TOLERANCE = 0.5  # beyond it, a leaf could hold anything
_MOST_LAYERS, _SMALLEST_LAYER = 256, 1024  # of a leaf that may be a stack, and in elements
_SAMPLE = 1024  # elements that are enough to recognize an argument


@dataclasses.dataclass(frozen=True)
class Verdict:
    """On the leaf that is furthest beyond its tolerance, or else nearest to it."""

    error: float
    tolerance: float
    leaf: str | None = None  # None if all are equal
    is_conclusive: bool = True

    @property
    def agrees(self) -> bool:
        return self.is_conclusive and self.error <= self.tolerance


def judge(
    arguments: Any,
    expected: Any,
    actual: Any,
    *,
    compression: str | None = None,
    rerun: Callable[[Nudge], Any] | None = None,
) -> Verdict:
    """Compares two pytrees of results, of steps that both started from the pytree `arguments`.

    Args:
      compression: the codec behind `actual`.
      rerun: computes `expected` again, from arguments that have each gone through `nudged`.
        Without it, no leaf is excused for magnifying rounding.
    """
    codec = codecs.lossy(compression)
    tolerance = _ROUNDING_TOLERANCE + (codec.tolerance if codec else 0)
    theirs, ours = _by_path(expected), _by_path(actual)
    if unpaired := theirs.keys() ^ ours.keys():
        return Verdict(math.inf, tolerance, min(unpaired))

    candidates = [*_by_path(arguments).values()]
    pairs = {
        path: (to_host(x), to_host(ours[path])) for path, x in theirs.items() if x is not ours[path]
    }
    leaves = {
        path: _Leaf(x, _replaced(x, candidates, is_lossy=bool(codec)))
        for path, (x, y) in pairs.items()
        if not np.array_equal(x, y)
    }
    verdicts = [Verdict(x.error(pairs[path][1]), tolerance, path) for path, x in leaves.items()]

    doubted = {x.leaf: leaves[x.leaf] for x in verdicts if x.leaf and not x.agrees}
    if rerun and (doubted or jax.process_count() > 1):  # processes must run the same steps
        noise = _noise(doubted, rerun, tolerance / 4)
        verdicts = [_excused(x, noise.get(x.leaf or "", 0)) for x in verdicts]
    unsteady = {x.leaf for x in verdicts if x.agrees and x.tolerance > _WIDEST_TOLERANCE}
    if sum(x.size * (1 if path in unsteady else -1) for path, (x, _) in pairs.items()) > 0:
        verdicts = [dataclasses.replace(x, is_conclusive=x.leaf not in unsteady) for x in verdicts]
    return worst([Verdict(0.0, tolerance), *verdicts])


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=lambda x: (not x.agrees, x.error / x.tolerance, x.leaf is not None))


def to_host(x: Any) -> np.ndarray:
    """With several processes, it has the shards of this one."""
    if not isinstance(x, jax.Array):
        return np.asarray(x)
    if jnp.issubdtype(x.dtype, jax.dtypes.prng_key):
        x = jax.random.key_data(x)
    if x.is_fully_addressable:
        return np.asarray(x)
    distinct = {str(shard.index): shard.data for shard in x.addressable_shards}
    return np.concatenate([np.ravel(data) for data in distinct.values()] or [np.empty(0)])


def nudged(x: Any, nudge: Nudge) -> Any:
    """An array of floats with slightly other values, on the same devices. Others are returned."""
    is_array = isinstance(x, np.ndarray | jax.Array) and not getattr(x, "weak_type", False)
    if not (is_array and x.ndim and jnp.issubdtype(x.dtype, jnp.floating)):
        return x
    if isinstance(x, np.ndarray):
        return nudge(x)
    if not x.committed:
        return jax.device_put(nudge(np.asarray(x)))
    shards = [
        jax.device_put(nudge(np.asarray(s.data)), s.data.sharding) for s in x.addressable_shards
    ]
    y = jax.make_array_from_single_device_arrays(x.shape, x.sharding, shards, dtype=x.dtype)
    return y if y.format == x.format else jax.device_put(y, x.format)


@dataclasses.dataclass(frozen=True)
class _Leaf:
    expected: np.ndarray
    before: np.ndarray | None  # the argument that it replaces

    def error(self, actual: np.ndarray) -> float:
        if actual.shape != self.expected.shape:
            return math.inf
        x, y = _widened(self.expected), _widened(actual)
        finite = np.isfinite(x) & np.isfinite(y)
        if not np.array_equal(x[~finite], y[~finite], equal_nan=True):
            return math.inf
        return self.relative(_finite(y) - _finite(x))

    def relative(self, difference: np.ndarray) -> float:
        """A change is measured in the L1 norm. In L2, a few of Adam's signs would outweigh all."""
        x, distance = _finite(self.expected), np.abs(difference)
        if self.before is None:
            return _ratio(np.linalg.norm(distance), np.linalg.norm(x))
        change = np.abs(x - _finite(self.before))
        # Where an update is near one ulp, its error shows in how many elements round the other way.
        # That count is random, so it is taken two standard deviations lower.
        flipped = (distance > 0) & (distance <= _ulp(self.expected))
        flips = np.maximum(_by_layer(flipped), 1)
        certain = np.maximum(0, 1 - 2 / np.sqrt(flips))
        totals = _by_layer(distance * ~flipped) + certain * _by_layer(distance * flipped)
        changes = np.maximum(_by_layer(change), _by_layer(change).mean())
        outliers = distance[~flipped & (distance > 4 * change.max())]
        return max(
            *map(_ratio, totals, changes), _ratio(np.linalg.norm(outliers), np.linalg.norm(change))
        )


def _by_layer(x: np.ndarray) -> np.ndarray:
    """Its sums. One layer of a stack for `scan` must not hide among the others."""
    is_stack = x.ndim > 1 and len(x) <= min(_MOST_LAYERS, x.size // _SMALLEST_LAYER)
    return x.reshape(len(x) if is_stack else 1, -1).sum(1)


def _replaced(result: np.ndarray, arguments: Iterable[Any], *, is_lossy: bool) -> np.ndarray | None:
    """The nearest argument of its shape, unless zero is nearer."""
    stride = max(1, result.size // _SAMPLE) | 1
    sample = _finite(result.flat[::stride])

    def distance(x: np.ndarray) -> float:
        return float(np.linalg.norm(_finite(x.flat[::stride]) - sample))

    alike = (to_host(x) for x in arguments if _may_have_shape(x, result.shape))
    nearest = min((x for x in alike if x.shape == result.shape), key=distance, default=None)
    if nearest is None or distance(nearest) > np.linalg.norm(sample):
        return None
    is_only_sent = is_lossy and np.array_equal(nearest, result)  # as by a gather
    return None if is_only_sent else nearest


def _may_have_shape(x: Any, shape: tuple[int, ...]) -> bool:
    return np.shape(x) == shape or not getattr(x, "is_fully_addressable", True)


def _noise(
    leaves: dict[str, _Leaf], rerun: Callable[[Nudge], Any], size: float
) -> dict[str, float]:
    """By how much each leaf jumps when the arguments move a little.

    They move both ways, so the smooth part of the response cancels. Rounding and ties remain.
    """
    noise = dict.fromkeys(leaves, 0.0)
    for seed in range(_EXPERIMENTS):
        up, down = (
            _by_path(rerun(functools.partial(_nudge, seed=seed, size=size, sign=sign)))
            for sign in (1, -1)
        )
        for path in leaves.keys() & up.keys() & down.keys():
            x, above, below = leaves[path].expected, to_host(up[path]), to_host(down[path])
            if x.shape == above.shape == below.shape:
                with np.errstate(invalid="ignore"):
                    jump = _widened(above) + _widened(below) - 2 * _widened(x)
                noise[path] = max(noise[path], leaves[path].relative(_finite(jump)))
    return noise


def _nudge(x: np.ndarray, *, seed: int, size: float, sign: int) -> np.ndarray:
    """The direction is a hash of the value, so replicas stay equal. Whole numbers may be labels."""
    values = _finite(x)
    bits = values.view(np.uint64) >> np.uint64(21)
    is_odd = (bits * np.random.default_rng(seed).integers(2**64, dtype=np.uint64)) >> np.uint64(63)
    step = np.abs(_finite((values * (1 + size)).astype(x.dtype)) - values)
    moved = _finite((values + sign * np.where(is_odd, step, -step)).astype(x.dtype))
    return np.where((values == np.round(values)) | (moved == 0), x, moved.astype(x.dtype))


def _excused(verdict: Verdict, noise: float) -> Verdict:
    """A leaf that is all noise may have any finite error."""
    if verdict.error == math.inf:
        return verdict
    tolerance = verdict.tolerance + 2 * noise if noise < 1 else math.inf
    return dataclasses.replace(verdict, tolerance=tolerance)


def _by_path(tree: Any) -> dict[str, Any]:
    """Its leaves of numbers. The keys of a dictionary at the root are not quoted."""
    roots = tree if type(tree) is dict else {"result": tree}
    return {
        f"{name}{jax.tree_util.keystr(path)}": x
        for name, root in roots.items()
        for path, x in jax.tree.leaves_with_path(root)
        if _is_numeric(x)
    }


def _is_numeric(x: Any) -> bool:
    if isinstance(x, np.ndarray | np.generic):
        return jnp.issubdtype(x.dtype, jnp.number) or x.dtype == bool
    return isinstance(x, jax.Array | int | float | complex)


def _widened(x: np.ndarray) -> np.ndarray:
    return np.atleast_1d(x).astype(complex if np.iscomplexobj(x) else float)


def _finite(x: np.ndarray) -> np.ndarray:
    return np.nan_to_num(_widened(x), copy=False, nan=0, posinf=0, neginf=0)


def _ulp(x: np.ndarray) -> Any:
    is_inexact = jnp.issubdtype(x.dtype, jnp.inexact)
    return np.abs(_finite(x)) * float(jnp.finfo(x.dtype).eps) if is_inexact else 0


def _ratio(difference: Any, size: Any) -> float:
    return float(difference / size) if size else math.inf if difference else 0.0
