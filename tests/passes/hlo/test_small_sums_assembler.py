"""The assembler's code computes what its expressions say, on a model of the row machine.

SEEDS, with any value, tries many more expressions.
"""

import functools
import os
import random

import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from jaxreduce._src.core.constants import ROW_OPERATIONS
from jaxreduce._src.passes.hlo.early.small.assembling import (
    NO_ARRAY,
    ROW_TYPES,
    THE_KEPT,
    THE_ROW,
    THE_SUM,
    Assembler,
    fits,
)
from jaxreduce._src.passes.hlo.early.small.expressions import Array, Expression, Place, load

WIDTH = 16
ON_ROWS = "add", "subtract", "multiply", "divide", "maximum", "minimum"
TESTS = "less", "less_equal", "equal", "not_equal", "where", "unless"
UNARY = "convert", "negate", "sqrt", "rsqrt", "abs", "exponential", "tanh", "erf"
EXACT = "maximum", "minimum", "negate", "abs", *TESTS  # the pass gives these no rounding


def larger(a, b):
    return np.where((a > b) | np.isnan(a) | ((a == b) & np.signbit(b)), a, b)


FUNCTIONS = {
    "maximum": larger,
    "minimum": lambda a, b: -larger(-a, -b),
    "where": lambda a, b: np.where(b != 0, a, -0.0),
    "unless": lambda a, b: np.where(b != 0, -0.0, a),
    "convert": lambda a: a,
    "negate": lambda a: -a,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "exponential": np.exp,
    "erf": scipy.special.erf,
    "row_sum": np.sum,
    "row_max": np.max,
}


def apply(operation, *operands, rounding="float32"):
    function = FUNCTIONS.get(operation) or getattr(np, operation)
    exact = np.asarray(function(*map(np.float64, operands)))
    return exact.astype(np.float32).astype(jnp.dtype(rounding)).astype(np.float32)


class Machine:
    """It follows row_machine.cuh, but its quotients and roots are exact and -0 is less than 0."""

    def __init__(self, assembler, memory):
        self.memory, self.scalars = memory, [*np.float32(assembler.scalars)]
        self.arrays = {THE_SUM: Place.SUM, **dict(enumerate(assembler.arrays))}

    def run(self, code):
        """Only memory and the scalars last from one step to the next."""
        self.row = self.kept = None
        for x in code:
            if x.target != THE_ROW:
                self.scalars[x.target] = apply("convert", self.scalar(x), rounding=x.rounding)
            elif x.operation == "store":
                assert self.row.shape == (WIDTH,)
                self.memory[self.arrays[x.array]] = self.row
            elif x.operation == "keep":
                self.kept = self.row
            else:
                self.row = apply("convert", self.new_row(x), rounding=x.rounding)

    def new_row(self, x):
        if x.operation in ON_ROWS:
            return apply(x.operation, self.row, self.operand(x))
        if x.operation == "look_up":
            index = self.row.astype(jnp.dtype(x.array_rounding))
            assert np.array_equal(index.astype(np.float32), self.row, equal_nan=True)
            return self.arrays[x.array].buffer.entries()[index.view(np.uint16)]
        if x.operation == "load":
            return self.memory[self.arrays[x.array]]
        return {"recall": self.kept, "convert": self.row}[x.operation].copy()

    def operand(self, x):
        scalar = self.scalars[x.right]
        if x.array == NO_ARRAY:
            return scalar
        assert x.operation != "divide"
        if x.array == THE_KEPT:
            return self.kept * scalar
        array = self.arrays[x.array]
        assert isinstance(array.buffer, int) and array.parts == 1 and array.has_columns
        return apply("add", self.memory[array], x.offset, rounding=x.array_rounding) * scalar

    def scalar(self, x):
        a, b = self.scalars[x.left], self.scalars[x.right]
        if x.operation in ("load", "store"):
            array = self.arrays[x.array]
            assert not array.has_columns
            return self.memory[array] if x.operation == "load" else self.memory.setdefault(array, a)
        if x.operation == "row_sum":
            return apply("row_sum", self.row)
        if x.operation == "sum_of_squares":
            return apply("row_sum", apply("square", self.row, rounding=x.array_rounding))
        if x.operation == "largest_magnitude":
            return abs(self.row).max()
        is_unary = x.operation in ("convert", "sqrt", "rsqrt")
        assert is_unary or x.operation in (*ON_ROWS, *TESTS)
        return apply(x.operation, a) if is_unary else apply(x.operation, a, b)


ROWS = [*(Array(id, 0, WIDTH, True) for id in range(3)), Array(3, 0, WIDTH, True, parts=2)]
ROWS += [Array("before", 0, WIDTH, True), Place.SUM]
SCALARS = [Array(id, 0, 1, False) for id in (4, 5)]
CONSTANTS = 0.0, -0.0, 1.0, -1.0, 1.5, -0.375, float(np.float32(1e-3))


def random_stores(rng, step):
    """Most of its operations are ones that the machine has, or that end in a table."""
    rows = [*map(load, rng.sample(ROWS, rng.randint(1, 3)))]
    scalars = [*map(load, SCALARS)]

    def make(operation, *operands):
        rounding = "float32" if operation in EXACT else rng.choice(["float32", *ROW_TYPES])
        return Expression(operation, operands, rounding)

    def pick(values):
        return rng.choice(values[-rng.choice([1, 2, 4, 99]) :])

    def constant():
        value = load(rng.choice(CONSTANTS))
        return make("convert", value) if rng.random() < 0.1 else value

    def scalar():
        return constant() if rng.random() < 0.3 else pick(scalars)

    def operand():
        x = load(rng.choice(ROWS))
        for _ in range(rng.randint(0, 2)):
            operation = rng.choice(["add", "multiply", "convert"])
            x = make(operation, *rng.sample([x, scalar()], 2) if operation != "convert" else [x])
        return x

    def combine():
        operation, other = rng.choice(ON_ROWS), rng.choice([scalar, operand, lambda: pick(rows)])
        if operation == "divide" and rng.random() < 0.9:
            return make(operation, pick(rows), scalar())
        return make(operation, *rng.sample([pick(rows), other()], 2))

    def any_operation(first, second):
        operation = rng.choice([*ON_ROWS, *TESTS, *UNARY])
        return make(operation, *[first] if operation in UNARY else rng.sample([first, second], 2))

    def activation():
        steps = [Expression("convert", [pick(rows)], rng.choice(ROW_TYPES[1:]))]
        for _ in range(rng.randint(1, 4)):
            steps.append(any_operation(steps[-1], rng.choice([constant(), *steps])))
        rows.append(rng.choice(steps))
        return steps[-1]

    def reduction():
        x = pick(rows)
        squares, magnitudes = make("multiply", x, x), make("abs", x)
        return make(*rng.choice([("row_sum", x), ("row_sum", squares), ("row_max", magnitudes)]))

    def move():
        return make(rng.choice(["convert", "convert", "negate"]), pick(rows))

    def on_scalars():
        return any_operation(pick(scalars), scalar())

    makers = [*[combine] * 8, *[reduction, move, on_scalars] * 3, activation]
    made = [*rows, constant()]
    for _ in range(rng.randint(0, 12)):
        made.append(x := rng.choice(makers)())
        (rows if x.has_columns else scalars).append(x)
    results = rng.sample([made[-1], *rng.choices(made, k=3)], rng.randint(1, 4))
    return [(x, Array((step, i), 0, WIDTH, x.has_columns)) for i, x in enumerate(results)]


def check(steps, seed=0):
    """Returns the code."""
    draw = np.random.default_rng(seed).standard_normal
    memory = {x: draw(WIDTH, np.float32) for x in ROWS} | {x: np.float32(draw()) for x in SCALARS}

    @functools.cache
    def value(x):
        if x.source is not None:
            return np.float32(memory.get(x.source, x.source))
        return apply(x.operation, *map(value, x.operands), rounding=x.rounding)

    assembler, pieces = Assembler(), []
    for stores in steps:
        start = len(assembler.code)
        assembler.add(stores)
        pieces.append(assembler.code[start:])
    machine = Machine(assembler, dict(memory))
    with np.errstate(all="ignore"):
        for stores, code in zip(steps, pieces, strict=True):
            machine.run(code)
            for x, array in stores:
                assert np.array_equal(machine.memory[array], value(x), equal_nan=True), seed
    assert all(len(x.words) == 3 for x in assembler.code)
    return assembler.code


def test_random_expressions():
    count, fitting, used = 12_000 if "SEEDS" in os.environ else 500, 0, set()
    for seed in range(count):
        rng = random.Random(seed)
        steps = [random_stores(rng, step) for step in range(rng.choice([1, 1, 2]))]
        if fits(*steps):
            fitting += 1
            used |= {x.operation for x in check(steps, seed)}
    assert fitting > count / 2
    assert used == {*ROW_OPERATIONS}


@pytest.mark.parametrize("half", ROW_TYPES[1:])
@pytest.mark.parametrize("operation", [*ON_ROWS, *TESTS, *UNARY])
def test_any_function_of_a_16_bit_value_fits(operation, half):
    x = Expression("convert", [load(Place.SUM)], half)
    constant = Expression("convert", [load(0.3125)], half)
    y = Expression(operation, [x] if operation in UNARY else [constant, x])
    check([[(y, Array("result", 0, WIDTH, True))]])


def test_a_table_orders_the_zeros():
    """Or else its entries would depend on the host's instructions."""
    x = Expression("convert", [load(Place.SUM)], "bfloat16")
    zero = Expression("multiply", [x, load(0.0)])
    for operation in ("maximum", "minimum"):
        y = Expression(operation, [zero, Expression("negate", [zero])])
        check([[(Expression("divide", [load(1.0), y]), Array("result", 0, WIDTH, True))]])
