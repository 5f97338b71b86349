"""The named cases catch a matcher that has lost one of its checks or steps."""

import graphlib

import fusable
import pytest
from fusable_cases import CASES
from harness import ON_GPU
from jax.extend.mlir import ir
from mutants import each_of, mutate

from jaxreduce._src.passes.hlo.early import gathers, repeats, sums, views
from jaxreduce._src.passes.hlo.ir import indices

pytestmark = [fusable.can_fuse, pytest.mark.skipif(ON_GPU, reason="the emulator is enough")]

GatherMatch = gathers.GatherMatch
OWN_SLICES = "(starts[members] == np.arange(ranks) * taken[cut[0]]).all()"

# Each has a case, a function, a piece of its source and what takes the place of that.
WITH_WRONG_RESULTS = [
    ("sum, then rotated slices", sums._scattered_dimension, OWN_SLICES, "True"),
    ("sum, then reversed slices", sums._scattered_dimension, "is not None and", "is None or"),
    (
        "sum, then slices that ignore the group's order",
        sums._scattered_dimension,
        "starts[members]",
        "starts[np.sort(members)]",
    ),
    ("sum, then slices from a table", indices.on_each_device, "take(table,", "take(sorted(table),"),
    ("maximum", sums._why_not, '!= "add"', "is None"),
    ("scatter a square gradient", sums._match, "contracted[0] == 0", "False"),
    ("scatter a sequence", sums._match, "Matmul(m, k, n, run,", "Matmul(m, k, n, m * n // ranks,"),
    (
        "gather a sequence",
        gathers._match,
        "Matmul(m, k, n, run,",
        "Matmul(m, k, n, m * k // ranks,",
    ),
    ("gather a transposed square", gathers._match, "contracted[side] == 0", "False"),
    ("gather for transposed weights", gathers._match, "contracted[1 - side] == 1", "False"),
    ("gather the weights' rows", GatherMatch.replace, "if self.is_swapped", "if False"),
    (
        "gather a transposed square that is returned",
        GatherMatch.replace,
        "x.whole.inverse",
        "View()",
    ),
    ("gather with a user in float32", gathers._match, "map(graph.only_user,", "map(id,"),
    (
        "weights that are joined from two orders",
        gathers._why_not_together,
        "groups.members(x)",
        "groups.members(gather)",
    ),
    (
        "gather a cube in another order",
        views.View.inverse.fget,
        "np.argsort(order).tolist()",
        "order",
    ),
    ("gathers in two orders", repeats.merge, "sorted(members)", "[*map(sorted, members)]"),
    ("gathers in two pairings", repeats.merge, "sorted(members)", "len(members)"),
]
# These leave a program that can't be put in order, lacks a value, or has a wrong shape.
WITH_BROKEN_PROGRAMS = [
    ("gathers in two dimensions", repeats.merge, "*x.dimensions,", ""),
    ("gather for both operands", GatherMatch.claim, "return False", "pass"),
    ("two gathers for each other's matmuls", GatherMatch.claim, "graph.add_need", "print"),
    ("scatter a product with a second user", sums._why_not, "graph.only_user(x) and", ""),
]
WITH_OTHER_DECISIONS = [
    ("a repeated gather", repeats.merge, "merged[x.id] = first.id", "pass"),
    ("a gather that the backward pass repeats", repeats._is_backward, "in users", "in ()"),
    ("accumulated sums", sums.is_merged_by_xla, "graph.carried(y) is user", "False"),
    ("accumulated masked sums", sums.is_merged_by_xla, ', "select"', ""),
    ("a sum of scatters", sums.is_merged_by_xla, "_is_sum(graph, y)", "False"),
]


@pytest.fixture
def mutant(request, monkeypatch):
    """Edits the function, and gives the case."""
    name, *edit = request.param
    mutate(monkeypatch, *edit)
    return CASES[name]


@each_of(WITH_WRONG_RESULTS)
def test_the_results_differ(mutant):
    compiled = fusable.compile_fused(mutant.program).compiled
    with pytest.raises(AssertionError, match="differ, first at"):
        fusable.assert_right(mutant.program, compiled)


@each_of(WITH_BROKEN_PROGRAMS)
def test_the_pass_fails(mutant):
    with pytest.raises((graphlib.CycleError, KeyError, ir.MLIRError)):
        fusable.compile_fused(mutant.program)


@each_of(WITH_OTHER_DECISIONS)
def test_the_decision_differs(mutant):
    outcome = fusable.compile_fused(mutant.program)
    assert outcome.fused != mutant.fused or mutant.gathers not in (None, outcome.gathers)
