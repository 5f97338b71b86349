"""Which equations a call of `swap_psum` asks for, and with which options."""

import dataclasses
import warnings
from collections.abc import Hashable, Iterable
from typing import Any

from jax.extend.core import JaxprEqn, Literal

from jaxreduce._src.core.options import NATIVE_DTYPES, Options
from jaxreduce._src.numerics import codecs
from jaxreduce._src.passes.jaxpr import lax_collectives
from jaxreduce._src.passes.jaxpr.lax_collectives import is_inexact

# These primitives only change a value's type, but their gradient is a sum.
MARKS = ("pvary", "preduced")


@dataclasses.dataclass(frozen=True)
class SwapConfig:
    axes: tuple[Hashable, ...] | None  # None is all
    options: Options
    differentiated: bool = False  # the result is known to run under `grad`
    bucketed: bool = True

    def among(self, axes: Iterable[Hashable]) -> tuple[Hashable, ...]:
        return tuple(axis for axis in axes if self.axes is None or axis in self.axes)

    def axes_of(self, eqn: JaxprEqn) -> tuple[Hashable, ...]:
        """The axes along which `eqn` becomes ours. There are none if it stays."""
        if eqn.primitive.name in MARKS:
            wanted = has_gradient(eqn.invars[0])
        else:
            known = eqn.primitive.name in lax_collectives.SPECS
            wanted = known and lax_collectives.why_left(eqn) is None
        return self.among(lax_collectives.mesh_axes(eqn)) if wanted else ()

    def options_for(self, chunk: Any) -> Options:
        """For a call whose operand or result, whichever is smaller, has the type `chunk`."""
        if not self.options.compression:
            return self.options
        # Losses, norms and counts do not fill a block, and their errors would not average out.
        block = codecs.block_size(self.options.compression)
        tiny = isinstance(chunk.size, int) and chunk.size < block
        if not tiny and chunk.dtype in NATIVE_DTYPES:
            return self.options
        if not tiny and is_inexact(chunk):
            warnings.warn(
                f"jaxreduce.swap_psum sums {chunk.dtype} values without "
                f"compression={self.options.compression!r}, which takes float32, float16 or "
                "bfloat16. Cast them to have them compressed.",
                stacklevel=1,
            )
        return dataclasses.replace(self.options, compression=None)


def has_gradient(atom: Any) -> bool:
    return not isinstance(atom, Literal) and is_inexact(atom.aval)
