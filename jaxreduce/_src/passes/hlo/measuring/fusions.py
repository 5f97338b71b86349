"""The programs that time and check a collective and its matmul, fused and in turn.

They are plain JAX, and the pass fuses them as it does any program.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreduce._src.core.collectives import ALL_REDUCE
from jaxreduce._src.core.options import Options
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes.hlo.late import finding
from jaxreduce._src.passes.hlo.measuring.programs import (
    AXIS,
    GroupPrograms,
    module_of,
    small_integers,
)
from jaxreduce._src.passes.hlo.settings import Settings
from jaxreduce._src.planning.fusions import Fusion
from jaxreduce._src.planning.plans import Trial

_TOLERANCE, _LOSSY_TOLERANCE = 2**-6, 2**-2  # of the largest value


class FusionPrograms(GroupPrograms):
    calls = 4

    def __init__(self, fusion: Fusion, devices: Sequence[Any], flags: Mapping[str, Any]) -> None:
        # cuBLAS is the one to beat at these sizes, and tuning XLA's own matmuls takes seconds.
        super().__init__(fusion.request, devices, {**flags, "xla_gpu_enable_triton_gemm": False})
        self._fusion, self._spec = fusion, fusion.request.spec
        (m, k, n, run, *is_transposed, _), ranks = fusion.matmul, fusion.request.ranks
        width = fusion.width
        # A rank's part of the matrix that travels, and the dimension in which the parts join.
        self._part = (m * width // ranks // run, run // width, width)
        self._part, self._axis = (
            (self._part, 1) if run >= width else ((m, width // ranks // run, run), 2)
        )
        a, b = (
            x[::-1] if is_it else x
            for x, is_it in zip([(m, k), (k, n)], is_transposed, strict=True)
        )
        shapes = self._part if self._spec.is_gather else a, b
        self._operands = [jax.ShapeDtypeStruct(x, fusion.request.operands[0].dtype) for x in shapes]
        scatters = self._spec.operand_has_ranks
        self._result = self._operands[0].update(shape=self._part if scatters else (m, n))

    def contenders(self, trial: Trial) -> dict[str, Settings]:
        codec: Any = self._fusion.launch.codec
        options = Options(compression=codec, implementation="native")
        apart = Settings(options, "all" if codec else None, "", trial=trial)
        return {trial.kernel.name: apart, self._fusion.name: dataclasses.replace(apart, fuse=True)}

    def compile_fill(self) -> Any:
        return self._compile(lambda seed: self._values(seed, self._rank()), self._seed)

    def compile_check(self) -> Any:
        tolerance = _LOSSY_TOLERANCE if codecs.lossy(self._fusion.launch.codec) else _TOLERANCE

        def check(seed: jax.Array, result: jax.Array) -> jax.Array:
            expected = self._expected(seed)
            errors = abs(result - expected)
            return (errors <= tolerance * abs(expected).max()).all()[None]

        return self._compile(check, self._seed, self._on_each(self._result))

    def compile_chain(self, chosen: Settings | None) -> Any:
        """None if the pass has not put that kernel there."""

        def chain(operands: Sequence[jax.Array]) -> tuple[jax.Array, list[jax.Array]]:
            def again(_: jax.Array, state: Any) -> Any:
                a, last = state  # the update changes nothing, but has to wait for the last call
                a = a.at[(0,) * a.ndim].add(jnp.isnan(last[(0,) * last.ndim]))
                return a, self._call(a, operands[1])

            zeros = jnp.zeros(self._result.shape, self._result.dtype)
            _, result = lax.fori_loop(0, self.calls, again, (operands[0], zeros))
            return result, [result.ravel()[-1:]]

        compiled = self._compile(chain, [*map(self._on_each, self._operands)], chosen=chosen)
        if not chosen:
            return compiled
        program = module_of(compiled)
        is_fused = any(finding.has_a_matmul(x) for c in program.reachable() for x in c.instructions)
        return compiled if is_fused == chosen.fuse and not finding.sites(program) else None

    def _call(self, a: jax.Array, b: jax.Array) -> jax.Array:
        within: dict[str, Any] = {"axis_name": AXIS, "axis_index_groups": self._groups}
        if self._spec.is_gather:
            return self._multiply(lax.all_gather(a, axis=self._axis, tiled=True, **within), b)
        if self._spec is ALL_REDUCE:
            return lax.psum(self._multiply(a, b), **within)
        whole = self._in_parts(self._multiply(a, b))
        return lax.psum_scatter(whole, scatter_dimension=self._axis, tiled=True, **within)

    def _expected(self, seed: jax.Array) -> jax.Array:
        """Without a collective, from the operands of every rank."""
        ranks, rank = self._request.ranks, self._rank()
        if self._spec.is_gather:
            whole = jnp.concatenate(
                [self._values(seed, np.int32(i))[0] for i in range(ranks)], self._axis
            )
            return self._multiply(whole, self._values(seed, rank)[1]).astype(np.float32)

        def add(i: jax.Array, total: jax.Array) -> jax.Array:
            product = self._multiply(*self._values(seed, i))
            if self._spec is not ALL_REDUCE:
                length = self._part[self._axis]
                product = lax.dynamic_slice_in_dim(
                    self._in_parts(product), rank * length, length, self._axis
                )
            return total + product

        return lax.fori_loop(0, ranks, add, jnp.zeros(self._result.shape, np.float32))

    def _multiply(self, a: jax.Array, b: jax.Array) -> jax.Array:
        matmul = self._fusion.matmul
        a = a.T if matmul.column_major_a else a.reshape(matmul.m, matmul.k)
        return lax.dot(a, b.T if matmul.column_major_b else b, precision="default")

    def _in_parts(self, product: jax.Array) -> jax.Array:
        return product.reshape(*self._part[: self._axis], -1, *self._part[self._axis + 1 :])

    def _values(self, seed: jax.Array, rank: Any) -> list[jax.Array]:
        """Their mean is zero and they are small, so that sums fit in float16."""
        first = seed * 64 + rank.astype(np.uint32)
        return [(small_integers(x, first + 8 * i) + 0.5) / 8 for i, x in enumerate(self._operands)]
