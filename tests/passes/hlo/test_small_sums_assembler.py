"""The assembler's code computes what its expressions say, on a model of the row machine."""

import os
import random

import numpy as np

from jaxreduce._src.core.constants import ROW_OPERATIONS
from jaxreduce._src.passes.hlo.early.small.assembling import (
    ROW_TYPES,
    Array,
    Assembler,
    Expression,
    Place,
    load,
)

COMMUTATIVE = "add", "multiply", "maximum", "minimum", "equal", "not_equal"
BINARY = (*COMMUTATIVE, "subtract", "divide", "less", "less_equal", "where", "unless")
UNARY = "convert", "negate", "sqrt", "row_sum"


def apply(operation, operands, rounding):
    """A value is a hash of how it came about, so no two mistakes cancel."""
    return hash(
        (operation, rounding, *(sorted(operands) if operation in COMMUTATIVE else operands))
    )


def initial(source):
    return hash(repr(source))


def interpret(assembler):
    """What it leaves in each array that it stores to."""
    slots, stored, value = [None] * assembler.slots, {}, None
    for number, rounding, swaps, place, operand in assembler.code:
        operation = ROW_OPERATIONS[number]
        if operation == "store" and place == Place.SLOT:
            slots[operand] = value
        elif operation == "store":
            stored[assembler.arrays[operand]] = value
        else:
            operands = [value, *read(assembler, slots, place, operand)][:: -1 if swaps else 1]
            is_load = operation == "load"
            value = operands[1] if is_load else apply(operation, operands, ROW_TYPES[rounding])
    return stored


def read(assembler, slots, place, operand):
    if place == Place.SLOT:
        yield slots[operand]
    elif place == Place.ARRAY:
        yield initial(assembler.arrays[operand])
    elif place == Place.CONSTANT:
        yield initial(float(np.int32(operand).view(np.float32)))
    elif place == Place.SUM:
        yield initial(Place.SUM)


def test_random_expressions():
    for seed in range(20_000 if "SEEDS" in os.environ else 1000):
        rng, assembler, expected = random.Random(seed), Assembler(), {}
        sources = [Place.SUM, 0.0, -0.0, 1.5, *(Array(name, 0, 8, True) for name in "ab")]
        values = {load(source): initial(source) for source in sources}
        for _ in range(rng.randint(0, 20)):
            operation, rounding = rng.choice(BINARY + UNARY), rng.choice(ROW_TYPES)
            operands = rng.choices(
                [*values][-rng.choice([2, 5, 99]) :], k=1 + (operation in BINARY)
            )
            value = apply(operation, [values[x] for x in operands], rounding)
            values[Expression(operation, operands, rounding)] = value
        for step in range(2):
            results = rng.choices([*values], k=rng.randint(1, 4))
            stores = [(x, Array((step, i), 0, 8, True)) for i, x in enumerate(results)]
            assembler.add(stores)
            expected |= {array: values[x] for x, array in stores}
        assert interpret(assembler) == expected, seed
