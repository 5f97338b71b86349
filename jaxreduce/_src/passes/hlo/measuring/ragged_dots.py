"""The programs that time and check one kind of ragged matmul. Each device runs its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.ragged_dots import RaggedDot
from jaxreduce._src.ops.ragged_dot import rules
from jaxreduce._src.passes.hlo.measuring.programs import Programs, small_integers
from jaxreduce._src.planning.plans import Launch

_TOLERANCE = 2**-6  # of the largest value; XLA may round the parts of a split sum


class RaggedDotPrograms(Programs):
    """The first groups have equally many rows, so a batched matmul gives the right result.

    They are as many as a random routing would reach, because ours skips the others' weights.
    """

    calls = 8

    def __init__(self, call: RaggedDot, devices: Sequence[Any], flags: Mapping[str, Any]) -> None:
        super().__init__(devices, flags)
        self._call, self._used = call, round(call.groups * (1 - (1 - 1 / call.groups) ** call.m))
        self._rows = call.m // self._used

    def compile_fill(self) -> Any:
        return self._compile(self._operands, self._seed)

    def compile_check(self) -> Any:
        def check(seed: jax.Array, result: jax.Array) -> jax.Array:
            call, rows = self._call, self._used * self._rows
            lhs, rhs, _ = self._operands(seed)
            lhs = lhs[:rows].reshape(self._used, self._rows, -1)
            rhs = (
                rhs[:rows].reshape(*lhs.shape[:2], -1) if call.contracts_rows else rhs[: self._used]
            )
            expected = jax.vmap(call.into(np.float32).of_a_group)(lhs, rhs).ravel()
            errors = result.ravel() - jnp.pad(expected, (0, result.size - expected.size))
            return (abs(errors) <= _TOLERANCE * abs(expected).max()).all()[None]

        return self._compile(check, self._seed, self._on_each(self._call.result))

    def compile_chain(self, launch: Launch | None) -> Any:
        def chain(operands: Sequence[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            *pair, sizes = operands

            def again(_: jax.Array, last: jax.Array) -> jax.Array:
                same = sizes + jnp.isnan(last.ravel()[0])  # which makes it wait for the last call
                if launch:
                    return rules.as_planned(self._call, launch, *pair, same)
                return self._call.with_lax([*pair, same])

            zeros = jnp.zeros(self._call.result.shape, self._call.result.dtype)
            return lax.fori_loop(0, self.calls, again, zeros), [jnp.zeros(1)]

        types = [*self._call.operands, jax.ShapeDtypeStruct((self._call.groups,), np.int32)]
        return self._compile(chain, [*map(self._on_each, types)])

    def _operands(self, seed: jax.Array) -> list[jax.Array]:
        sizes = jnp.where(jnp.arange(self._call.groups) < self._used, self._rows, 0)
        values = (small_integers(x, 2 * seed + i) for i, x in enumerate(self._call.operands))
        return [*values, sizes.astype(np.int32)]
