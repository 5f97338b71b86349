"""A function of one 16-bit value, such as an activation, is a table of 65,536 results."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreduce._src.passes.hlo.early.small.expressions import REDUCTIONS, Expression


def _larger(a: Any, b: Any) -> Any:
    """Which of two zeros NumPy takes depends on the host."""
    return np.where((a == 0) & (b == 0), a + b, np.maximum(a, b))


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "divide", "abs")},
    **{name: getattr(np, name) for name in ("sqrt", "tanh")},
    **{name: getattr(np, name) for name in ("less", "less_equal", "equal", "not_equal")},
    "maximum": _larger,
    "minimum": lambda a, b: -_larger(-a, -b),
    "convert": np.positive,
    "negate": np.negative,
    "exponential": np.exp,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "erf": np.vectorize(math.erf),
    "where": lambda x, condition: np.where(condition, x, -0.0),
    "unless": lambda x, condition: np.where(condition, -0.0, x),
}


class Table(NamedTuple):
    argument: Expression
    steps: tuple[Expression, ...]  # from that to the result, in order

    def entries(self) -> np.ndarray:
        """Each step is computed in float64, so its float32 is the same on every host."""
        every = np.arange(2**16, dtype=np.uint16).view(jnp.dtype(self.argument.rounding))
        with np.errstate(all="ignore"):
            values: dict[Expression, Any] = {self.argument: every.astype(np.float32)}
            for x in self.steps:
                operands = (np.float64(values.get(y, y.source)) for y in x.operands)
                exact = np.broadcast_to(_FUNCTIONS[x.operation](*operands), every.shape)
                values[x] = (
                    exact.astype(np.float32).astype(jnp.dtype(x.rounding)).astype(np.float32)
                )
        return values[self.steps[-1]]


def longest(result: Expression) -> Table | None:
    """The one that ends with this value, and takes over the most steps."""
    found, steps, needed = None, dict[Expression, None](), {result: None}
    while needed:
        x = max(needed, key=lambda y: (y.is_constant, y.depth))
        if x.source is not None or x.operation in REDUCTIONS:
            break
        steps[x] = None
        del needed[x]
        needed |= {y: None for y in x.operands if not isinstance(y.source, float)}
        if len(needed) == 1 and (argument := next(iter(needed))).rounding != "float32":
            found = Table(argument, tuple(sorted(steps, key=lambda y: y.depth)))
    return found
