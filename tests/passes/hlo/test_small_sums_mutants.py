"""The named cases catch a matcher of small sums that has lost one of its checks or steps."""

import graphlib

import fusable
import pytest
import small_sum_programs
from harness import ON_GPU
from mutants import each_of, mutate
from small_sum_cases import CASES

from jaxreduce._src.passes.hlo.early.small import matching, products, regions
from jaxreduce._src.passes.hlo.early.small.matching import Matcher
from jaxreduce._src.passes.hlo.early.small.regions import Region

pytestmark = [
    fusable.can_fuse,
    pytest.mark.skipif(ON_GPU, reason="the emulator is enough"),
    pytest.mark.usefixtures("default_modes"),
]

# Each has a case, a function, a piece of its source and what takes the place of that.
WITH_WRONG_RESULTS = [
    ("FP8", regions._elementwise, "x.opcode in _EXACT", 'x.opcode in (*_EXACT, "convert")'),
    ("a layer for 3 with biases", matching._load_parts, "regions.name_of(like)", '"float32"'),
    ("every operation in a table", regions._elementwise, "operands[::-1]", "operands"),
    ("scalars", regions._elementwise, "operands[::-1]", "operands"),
    ("columns of a square", regions.reduces_rows, "kept == long[: len(kept)] != long and", ""),
    ("columns of a square", Region._operand, "own is spread", "True"),
    ("a transposed square", products._of_a_dot, "side == 0 and", "False and"),
    ("near miss: transposed weights", products._of_a_dot, "contracted[side] != [0]", "False"),
    ("a layer for [1, 1]", Matcher._activation, "first + start + offset", "first"),
    ("indexed layers", products._weights, "source.slice_dimensions[0].start", "0"),
]
# These leave a program that lacks a value.
WITH_BROKEN_PROGRAMS = [
    ("gathered weights", regions.can_look_through, '"all-gather"', '""'),
    ("a widened operand", Matcher._after, "x.x.id in results", "x.x in region"),
    ("a widened operand before", Matcher._before, "product.x.id in self._hidden", "False"),
]


@pytest.fixture
def mutant(request, monkeypatch):
    """Edits the function, and gives the case's program."""
    name, *edit = request.param
    mutate(monkeypatch, *edit)
    return CASES[name].program()


@each_of(WITH_WRONG_RESULTS)
def test_the_results_differ(mutant):
    compiled = fusable.compile_fused(mutant).compiled
    with pytest.raises(AssertionError, match="results differ"):
        small_sum_programs.assert_right(mutant, compiled)


@each_of(WITH_BROKEN_PROGRAMS)
def test_the_pass_fails(mutant):
    with pytest.raises((KeyError, graphlib.CycleError)):
        fusable.compile_fused(mutant)
