"""One description of each collective. Dispatch, tuning, `explain`, the swap and the CLI read it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CollectiveSpec:
    """What a collective computes, apart from how it is lowered.

    Attributes:
      name: the FFI target is `jaxreduce_<name>`, and XLA's opcode is the name with dashes.
      function: its name in `jaxreduce` and `jax.lax`, in `explain` and in the tuning file.
      reducer: XLA's opcode for how it combines the ranks' values. None if it only moves them.
      is_exchange: whether each rank gets other data from a sender.
      operand_has_ranks: whether the primitive's operand has a leading dimension for the ranks.
      result_has_ranks: the same for its result.
      algorithms: those of the native kernels.
      is_hierarchical: whether it has a form for groups that span hosts.
      bytes_sent: by one rank under a ring algorithm, from its operand's bytes and the group's size.
      lax_primitives: the names of JAX's primitives that `swap_psum` replaces with it.
      example_arguments: the keywords with which `doctor` and `bench` call `function` on a matrix,
        from the group's size.
      reference: the results of that call in NumPy or JAX, from and to the ranks' values, stacked.
    """

    name: str
    function: str
    reducer: str | None = None
    is_exchange: bool = False
    operand_has_ranks: bool = False
    result_has_ranks: bool = False
    algorithms: tuple[str, ...]
    is_hierarchical: bool = False
    bytes_sent: Callable[[float, int], float]
    lax_primitives: tuple[str, ...]
    example_arguments: Callable[[int], Mapping[str, Any]] = lambda ranks: {}
    reference: Callable[[Any], Any]

    @property
    def is_reduction(self) -> bool:
        return self.reducer is not None

    @property
    def is_sum(self) -> bool:
        """Only a sum has an order that matters."""
        return self.reducer == "add"

    @property
    def compresses(self) -> bool:
        return self.is_sum or not self.is_reduction

    @property
    def is_gather(self) -> bool:
        return not (self.is_reduction or self.is_exchange)

    def growth(self, ranks: int) -> int:
        """How many times its operand's size the larger of its operand and its result has."""
        return ranks if self.result_has_ranks and not self.operand_has_ranks else 1

    def result_shape(self, shape: tuple[int, ...], ranks: int) -> tuple[int, ...]:
        return (ranks,) * self.result_has_ranks + shape[self.operand_has_ranks :]

    def __repr__(self) -> str:
        return self.function


def _total(xs: Any) -> Any:
    return xs.sum(0, np.promote_types(xs.dtype, np.float32))


ALL_REDUCE = CollectiveSpec(
    name="all_reduce",
    function="psum",
    reducer="add",
    algorithms=("one_shot", "two_shot", "direct", "pairwise"),
    is_hierarchical=True,
    bytes_sent=lambda size, ranks: size * (ranks - 1) / ranks * 2,
    lax_primitives=(
        *("psum", "psum_invariant", "unreduced_psum"),
        *("psum_start", "psum_invariant_start", "unreduced_psum_start"),
    ),
    reference=lambda xs: _total(xs)[None],
)

REDUCE_SCATTER = CollectiveSpec(
    name="reduce_scatter",
    function="psum_scatter",
    reducer="add",
    operand_has_ranks=True,
    algorithms=("two_shot", "direct", "pairwise"),
    is_hierarchical=True,
    bytes_sent=lambda size, ranks: size * (ranks - 1) / ranks,
    lax_primitives=(
        *("reduce_scatter", "unreduced_reduce_scatter"),
        *("reduce_scatter_start", "unreduced_reduce_scatter_start"),
    ),
    example_arguments=lambda ranks: {"tiled": True},
    reference=lambda xs: _total(xs).reshape(len(xs), -1, xs.shape[-1]),
)

ALL_GATHER = CollectiveSpec(
    name="all_gather",
    function="all_gather",
    result_has_ranks=True,
    algorithms=("two_shot", "direct", "pairwise"),
    is_hierarchical=True,
    bytes_sent=lambda size, ranks: size * (ranks - 1),
    lax_primitives=(
        *("all_gather", "all_gather_invariant", "all_gather_reduced"),
        *("all_gather_start", "all_gather_reduced_start"),
    ),
    example_arguments=lambda ranks: {"tiled": True},
    reference=lambda xs: xs.reshape(1, -1, xs.shape[-1]),
)

ALL_MAX = dataclasses.replace(
    ALL_REDUCE,
    function="pmax",
    reducer="maximum",
    is_hierarchical=False,
    lax_primitives=("pmax",),
    reference=lambda xs: xs.max(0)[None],
)

ALL_MIN = dataclasses.replace(
    ALL_MAX,
    function="pmin",
    reducer="minimum",
    lax_primitives=("pmin",),
    reference=lambda xs: xs.min(0)[None],
)

# XLA makes these two from an extremum whose result is sharded. They have no function.
MAX_SCATTER = dataclasses.replace(
    REDUCE_SCATTER,
    function="pmax_scatter",
    reducer="maximum",
    is_hierarchical=False,
    lax_primitives=(),
    reference=lambda xs: xs.max(0).reshape(len(xs), -1, xs.shape[-1]),
)

MIN_SCATTER = dataclasses.replace(
    MAX_SCATTER,
    function="pmin_scatter",
    reducer="minimum",
    reference=lambda xs: xs.min(0).reshape(len(xs), -1, xs.shape[-1]),
)

ALL_TO_ALL = CollectiveSpec(
    name="all_to_all",
    function="all_to_all",
    is_exchange=True,
    operand_has_ranks=True,
    result_has_ranks=True,
    algorithms=("two_shot", "direct", "pairwise"),
    bytes_sent=lambda size, ranks: size * (ranks - 1) / ranks,
    lax_primitives=("all_to_all", "all_to_all_start"),
    example_arguments=lambda ranks: {"split_axis": 0, "concat_axis": 0, "tiled": True},
    reference=lambda xs: xs.reshape(len(xs), len(xs), -1).swapaxes(0, 1).reshape(xs.shape),
)

PERMUTE = CollectiveSpec(
    name="collective_permute",
    function="ppermute",
    is_exchange=True,
    algorithms=("two_shot", "direct", "pairwise"),
    bytes_sent=lambda size, ranks: size,
    lax_primitives=("ppermute", "ppermute_start"),
    example_arguments=lambda ranks: {"perm": [(r, (r + 1) % ranks) for r in range(ranks)]},
    reference=lambda xs: xs[np.arange(len(xs)) - 1],
)

# Its bytes and its example are those of a call that sends its whole operand, evenly.
RAGGED_ALL_TO_ALL = dataclasses.replace(
    ALL_TO_ALL,
    name="ragged_all_to_all",
    function="ragged_all_to_all",
    operand_has_ranks=False,
    result_has_ranks=False,
    lax_primitives=("ragged_all_to_all",),
)

# These take one array and return one.
COLLECTIVES = (ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER, ALL_MAX, ALL_MIN, ALL_TO_ALL, PERMUTE)
# The passes find these in a program.
REPLACEABLE = (*COLLECTIVES, MAX_SCATTER, MIN_SCATTER, RAGGED_ALL_TO_ALL)
