"""The programs that time and check a small sum with its neighbours, fused and in turn.

A usual norm and a usual activation stand in for the program's own. The matmuls have the real sizes,
and take turns with enough weights that those are never in the cache.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.options import Options
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.measuring.programs import (
    AXIS,
    GroupPrograms,
    module_of,
    small_integers,
)
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.planning.fused_sums import FusedSum
from jaxreduce._src.planning.plans import Trial

_TOLERANCE = 2**-5  # of the largest value
_BEYOND_THE_CACHE = 96 << 20
_IN_A_TURN, _TURNS = 4, 8  # of the chain's loop


class Layer(NamedTuple):
    scale: Any
    before: Any  # None if there is no such matmul
    after: Sequence[Any]
    narrowing: Any  # stands for the matmul after the activation


class FusedSumPrograms(GroupPrograms):
    calls, shares_matmuls = _IN_A_TURN * _TURNS, True

    def __init__(self, fused: FusedSum, devices: Sequence[Any], flags: Mapping[str, Any]) -> None:
        super().__init__(fused.request, devices, flags)
        self._fused, (self._residual,) = fused, fused.request.operands
        _, _, depth, columns, has_int8, *_ = fused.neighbours
        self._does = [*fused.forms.values()][-1]
        (rows, width), dtype = self._residual.shape, self._residual.dtype
        self._half = jnp.dtype(jnp.bfloat16) if dtype == jnp.float32 else dtype

        def weights(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, jnp.int8 if has_int8 else self._half)

        self._is_gated = len(columns) == 2 and columns[0] == columns[1]
        hidden = sum(columns) // (1 + self._is_gated)
        layer = Layer(
            jax.ShapeDtypeStruct((width,), dtype),
            weights(depth, width) if depth else None,
            [weights(width, count) for count in columns],
            weights(hidden, 8) if "activation" in self._does else None,
        )
        copies = min(math.ceil(_BEYOND_THE_CACHE / fused.whole_bytes), _IN_A_TURN)
        x = jax.ShapeDtypeStruct((rows, depth), self._half) if depth else self._residual
        self._operands = x, self._residual, [layer] * copies
        alone = functools.partial(self._layer, total=lambda term: term)
        self._results = jax.eval_shape(alone, x, self._residual, layer)

    def contenders(self, trial: Trial) -> dict[str, Settings]:
        apart = Settings(Options(implementation="native"), None, "", trial=trial)
        return {trial.kernel.name: apart} | {
            name: dataclasses.replace(apart, fuse=True, trial=trial._replace(form=name))
            for name in self._fused.forms
        }

    def compile_fill(self) -> Any:
        def fill(seed: jax.Array) -> Any:
            x, *rest = self._values(seed)
            return x * (1 + self._rank() % 2).astype(x.dtype), *rest

        return self._compile(fill, self._seed)

    def compile_check(self) -> Any:
        """A rank's term is that of the first rank or twice that, so the sum is a multiple of it."""
        factor = self._request.ranks + self._request.ranks // 2

        def check(seed: jax.Array, results: Sequence[jax.Array]) -> jax.Array:
            x, residual, layers = self._values(seed)
            expected = self._layer(x, residual, layers[0], lambda term: term * factor)
            errors = [
                abs(actual - right).max() <= _TOLERANCE * abs(right).max()
                for actual, right in zip(results, expected, strict=True)
            ]
            return jnp.stack(errors).all()[None]

        results = [*map(self._on_each, self._results)]
        return self._compile(check, self._seed, results, xla_gpu_autotune_level=0)

    def compile_chain(self, chosen: Settings | None) -> Any:
        """None if the pass has not put that kernel there. Each turn begins anew, but waits."""

        def chain(operands: Any) -> tuple[Sequence[jax.Array], list[jax.Array]]:
            x, residual, layers = operands

            def turn(_: jax.Array, state: Any) -> Any:
                _, last = state
                for i in range(_IN_A_TURN):
                    waiting = x + jnp.isnan(last.sum(1, np.float32, keepdims=True)).astype(x.dtype)
                    results = self._layer(waiting, residual, layers[i % len(layers)], total)
                    state = (results if i == 0 else state[0]), (last := results[-1])
                return state

            zeros = [jnp.zeros(y.shape, y.dtype) for y in self._results]
            results, last = lax.fori_loop(0, _TURNS, turn, (zeros, zeros[-1]))
            return results, [last.ravel()[-1:]]

        def total(term: jax.Array) -> jax.Array:
            return lax.psum(term, AXIS, axis_index_groups=self._groups)

        compiled = self._compile(chain, jax.tree.map(self._on_each, self._operands), chosen=chosen)
        if not chosen:
            return compiled
        program = module_of(compiled)
        targets = {x.custom_call_target for c in program.reachable() for x in c.instructions}
        is_fused = finding.FUSED_SUM in targets
        return compiled if is_fused == chosen.fuse and not finding.sites(program) else None

    def _layer(
        self,
        x: jax.Array,
        residual: jax.Array,
        layer: Layer,
        total: Callable[[jax.Array], jax.Array],
    ) -> list[jax.Array]:
        """The new residual, and what comes of it."""
        term = x if layer.before is None else self._multiply(x, layer.before, residual.dtype)
        y = residual = residual + total(term)
        if "norm" in self._does:
            wide = y.astype(np.float32)
            wide *= lax.rsqrt(jnp.mean(wide * wide, 1, keepdims=True) + 1e-5)
            y = wide.astype(y.dtype) * layer.scale[None]
        ys = [self._multiply(y.astype(self._half), w, self._half) for w in layer.after] or [y]
        if layer.narrowing is None:
            return [residual, jnp.concatenate(ys, 1)]
        y = jnp.tanh(ys[0] / 64) * ys[1] if self._is_gated else jnp.tanh(jnp.hstack(ys) / 64)
        return [residual, self._multiply(y / 64, layer.narrowing, self._half)]

    @staticmethod
    def _multiply(x: jax.Array, weights: jax.Array, dtype: Any) -> jax.Array:
        y = lax.dot(x, weights.astype(x.dtype), precision="default", preferred_element_type=dtype)
        return y / 32 if weights.dtype == jnp.int8 else y

    def _values(self, seed: jax.Array) -> Any:
        """The same on every rank. Their mean is near zero, and their products fit in float16."""
        types, structure = jax.tree.flatten(self._operands)

        def draw(i: int, x: jax.ShapeDtypeStruct) -> jax.Array:
            values = small_integers(x, seed * 64 + i)
            return 2 * values + 1 if x.dtype == jnp.int8 else (values + 0.5) / 16

        return jax.tree.unflatten(structure, [draw(i, x) for i, x in enumerate(types)])
