"""One description of each collective. Dispatch, tuning, `explain`, the swap and the CLI read it."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CollectiveSpec:
    """What a collective computes, apart from how it is lowered.

    Attributes:
      name: the FFI target is `jaxreduce_<name>`. cpp/core/collective.h has the same name.
      function: its name in `jaxreduce` and `jax.lax`, in `explain` and in the tuning file.
      is_reduction: whether it adds values. Only a reduction has a summation order or a codec.
      operand_has_ranks: whether the primitive's operand has a leading dimension for the ranks.
      result_has_ranks: the same for its result.
      algorithms: those of the native kernels.
      is_hierarchical: whether it has a form for groups that span hosts.
      bytes_sent: by one rank under a ring algorithm, from its operand's bytes and the group's size.
      lax_primitives: the names of JAX's primitives that `swap_psum` replaces with it.
      example_arguments: the keywords with which `doctor` and `bench` call `function` on a matrix.
      reference: the results of that call in NumPy, from and to the ranks' values, stacked.
    """

    name: str
    function: str
    is_reduction: bool
    operand_has_ranks: bool = False
    result_has_ranks: bool = False
    algorithms: tuple[str, ...]
    is_hierarchical: bool = False
    bytes_sent: Callable[[float, int], float]
    lax_primitives: tuple[str, ...]
    example_arguments: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    reference: Callable[[np.ndarray], np.ndarray]

    def result_shape(self, shape: tuple[int, ...], ranks: int) -> tuple[int, ...]:
        return (ranks,) * self.result_has_ranks + shape[self.operand_has_ranks :]

    def __repr__(self) -> str:
        return self.name


ALL_REDUCE = CollectiveSpec(
    name="all_reduce",
    function="psum",
    is_reduction=True,
    algorithms=("one_shot", "two_shot", "direct", "pairwise"),
    is_hierarchical=True,
    bytes_sent=lambda size, ranks: size * (ranks - 1) / ranks * 2,
    lax_primitives=(
        *("psum", "psum_invariant", "unreduced_psum"),
        *("psum_start", "psum_invariant_start", "unreduced_psum_start"),
    ),
    reference=lambda xs: xs.sum(0, np.float32, keepdims=True),
)

REDUCE_SCATTER = CollectiveSpec(
    name="reduce_scatter",
    function="psum_scatter",
    is_reduction=True,
    operand_has_ranks=True,
    algorithms=("two_shot", "direct", "pairwise"),
    is_hierarchical=True,
    bytes_sent=lambda size, ranks: size * (ranks - 1) / ranks,
    lax_primitives=(
        *("reduce_scatter", "unreduced_reduce_scatter"),
        *("reduce_scatter_start", "unreduced_reduce_scatter_start"),
    ),
    example_arguments={"tiled": True},
    reference=lambda xs: xs.sum(0, np.float32).reshape(len(xs), -1, xs.shape[-1]),
)

ALL_GATHER = CollectiveSpec(
    name="all_gather",
    function="all_gather",
    is_reduction=False,
    result_has_ranks=True,
    algorithms=("two_shot", "direct", "pairwise"),
    is_hierarchical=True,
    bytes_sent=lambda size, ranks: size * (ranks - 1),
    lax_primitives=(
        *("all_gather", "all_gather_invariant", "all_gather_reduced"),
        *("all_gather_start", "all_gather_reduced_start"),
    ),
    example_arguments={"tiled": True},
    reference=lambda xs: xs.reshape(1, -1, xs.shape[-1]),
)

COLLECTIVES = (ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER)
