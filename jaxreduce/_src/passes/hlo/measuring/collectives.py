"""The programs that time and check one kind of collective. They are plain JAX.

The pass puts a kernel into them as it does into any program, so the call has the aliasing, the
stream and the graphs that it will have in use.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.hlo.late import finding, levels
from jaxreduce._src.passes.hlo.measuring.programs import (
    AXIS,
    GroupPrograms,
    module_of,
    small_integers,
)
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.planning.plans import Trial
from jaxreduce._src.planning.request import Request

# A run has enough calls that its start hardly counts. XLA compiles only one turn of their loop.
_MOST_CALLS, _CALLS_IN_A_TURN, _BYTES_IN_A_RUN = 256, 16, 128 << 20
# XLA has combined the real call's arrays, so it has to combine these.
_COMBINING = {
    f"xla_gpu_{name}_combine_threshold_bytes": 1 << 30
    for name in ("all_reduce", "all_gather", "reduce_scatter")
}


class CollectivePrograms(GroupPrograms):
    def __init__(self, request: Request, devices: Sequence[Any], flags: Mapping[str, Any]) -> None:
        super().__init__(
            request, devices, {**flags, **_COMBINING} if devices[0].platform == "gpu" else flags
        )
        wanted = min(max(_BYTES_IN_A_RUN // request.whole_bytes, 1), _MOST_CALLS)
        self._unrolled = min(wanted, _CALLS_IN_A_TURN)
        self._turns = wanted // self._unrolled
        self.calls = 1 + self._turns * self._unrolled

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """The user may have turned x64 on only in the thread that has traced the real call."""
        is_wide = self._request.operands[0].dtype in (np.float64, np.complex128)
        with super().in_use(), jax.enable_x64(is_wide):
            yield

    def compile_fill(self) -> Any:
        return self._compile(lambda seed: self._values(seed, self._rank()), self._seed)

    def compile_check(self) -> Any:
        def check(seed: jax.Array, results: Sequence[jax.Array]) -> jax.Array:
            ranks, is_right = self._request.ranks, jnp.ones(1, bool)
            every_rank = jax.vmap(functools.partial(self._values, seed))(jnp.arange(ranks))
            for stacked, result in zip(every_rank, results, strict=True):
                expected = self._request.spec.reference(stacked[..., None])
                own = expected[self._rank() % len(expected)]
                is_right &= (own.ravel().astype(result.dtype) == result).all()
            return is_right

        return self._compile(check, self._seed, self._types(self._result_length))

    def compile_chain(self, trial: Trial | None) -> Any:
        """None if the pass has not put that kernel everywhere."""
        chosen = trial and Settings(Options(), None, "", trial=trial)
        compiled = self._compile(self._chain, self._types(lambda length: length), chosen=chosen)
        left = finding.sites(module_of(compiled)) if trial else ()
        return compiled if all(levels.is_a_step(site.collective) for site in left) else None

    def _chain(self, xs: list[jax.Array]) -> tuple[list[jax.Array], list[jax.Array]]:
        def follow(xs: list[jax.Array], ys: list[jax.Array]) -> list[jax.Array]:
            """The next operands come from a small kernel that needs the results."""
            ys = lax.optimization_barrier(ys)
            pairs = zip(ys if ys[0].shape == xs[0].shape else xs, ys, strict=True)
            return [x.at[0].set(jnp.sign(y[0])) for x, y in pairs]

        first = self._call(xs)
        last = lax.fori_loop(
            0,
            self.calls - 1,
            lambda _, xs: follow(xs, self._call(xs)),
            follow(xs, first),
            unroll=self._unrolled,
        )
        return first, [x[:1] for x in last]

    def _call(self, xs: list[jax.Array]) -> list[jax.Array]:
        spec = self._request.spec
        arguments = spec.example_arguments(self._request.ranks)
        if perm := arguments.get("perm"):
            return lax.ppermute(xs, AXIS, [(g[a], g[b]) for g in self._groups for a, b in perm])
        return getattr(lax, spec.function)(xs, AXIS, axis_index_groups=self._groups, **arguments)

    def _values(self, seed: jax.Array, rank: jax.Array) -> list[jax.Array]:
        first = seed * 64 + rank.astype(np.uint32)

        def fill(i: int, x: jax.ShapeDtypeStruct) -> jax.Array:
            real = small_integers(x, first + 8 * i)
            return real + 1j * small_integers(x, ~first + 8 * i) if x.dtype.kind == "c" else real

        return [fill(i, x) for i, x in enumerate(self._request.operands)]

    def _result_length(self, length: int) -> int:
        spec, ranks = self._request.spec, self._request.ranks
        return length * ranks**spec.result_has_ranks // ranks**spec.operand_has_ranks

    def _types(self, length: Callable[[int], int]) -> list[jax.ShapeDtypeStruct]:
        types = (jax.ShapeDtypeStruct((length(x.size),), x.dtype) for x in self._request.operands)
        return [*map(self._on_each, types)]
