"""What one call does of the work around a small sum."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxreduce._src.passes.hlo.early.small.expressions import Array, Expression, walk
from jaxreduce._src.passes.hlo.early.small.products import Product, Weights
from jaxreduce._src.passes.hlo.early.small.regions import Region
from jaxreduce._src.passes.hlo.ir import schema

BEFORE, AFTER = "before", "after"  # the buffers of the matmuls' parts, as an Array names them


class Step(NamedTuple):
    region: Region
    upcoming: Sequence[Weights]


@dataclasses.dataclass(frozen=True)
class Form:
    """One way to run a sum with some of its neighbours."""

    term: Expression  # what a rank adds
    sum: Step
    before: Product | None = None
    after: Sequence[Product] = ()
    activation: Step | None = None

    @property
    def fused(self) -> tuple[str, ...]:
        """In the words of `explain`."""
        region = self.sum.region
        steps = [*walk(value for value, _ in region.stores)]
        added = (y.source for x in steps if x.operation == "add" for y in x.operands)
        does = {
            "cast": (self.term.source is None and not self.before)
            or any(x.shape.element_type == schema.E4M3 for x in region.results),
            "residual": any(isinstance(x, Array) and x.row_stride == region.width for x in added),
            "norm": any(x.operation == "row_sum" for x in steps),
            "prefetch": self.sum.upcoming or self.after,
            "matmul": self.before or self.after,
            "activation": self.activation,
        }
        return tuple(name for name, is_done in does.items() if is_done)
