"""Random programs around a gather that feeds a matmul, or a matmul that feeds a sum.

Most are near a pattern and some just beside it. Only their results say whether the pass is right.
"""

import math
import random

import jax.numpy as jnp
import numpy as np
from fusable import Input, Program
from jax import lax
from jax.sharding import PartitionSpec as P

_MESHES = [{"i": 2}, {"i": 4}, {"i": 4}, {"i": 2, "j": 2}, {"j": 2, "i": 2}]


def program(seed):
    generator = _Generator(seed)
    return generator.sum() if seed % 2 else generator.gather()


class _Generator:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.axes = self.rng.choice(_MESHES)
        self.is_manual = self.chance(0.7)
        self.half = self.rng.choice([jnp.bfloat16, jnp.bfloat16, jnp.float16])
        self.ranks, self.groups = self.axes["i"], None
        if self.is_manual and self.chance(0.3):
            order = self.rng.sample(range(self.ranks), self.ranks)
            self.ranks = self.rng.choice([2, self.ranks])
            self.groups = np.reshape(order, (-1, self.ranks)).tolist()

    def chance(self, probability):
        return self.rng.random() < probability

    def shuffled(self, letters):
        return "".join(self.rng.sample(letters, len(letters))) if self.chance(0.5) else letters

    def matmul(self, travels):
        """Subscripts for einsum, the letters' lengths, and the letter that the ranks divide.

        Rows are a and b, the depth is k and l, columns are m and n, and z is a batch.
        """
        rows, depth, columns = (x[self.chance(0.5) :] for x in ("ab", "kl", "mn"))
        lengths = {x: self.rng.choice([1, 2, 3]) for x in "akmz"}
        lengths |= {x: self.rng.choice([8, 32, 32, 40]) for x in "bln"}
        divided = self.rng.choice([x for x in rows + depth + columns if x in travels])
        if divided in "bln":
            lengths[divided] = self.rng.choice([128, 128, 128, 128, 32, 24])
        else:
            lengths["bln"["akm".index(divided)]] = self.rng.choice([128, 128, 64])
        lengths[divided] *= self.ranks
        z = "z" * self.chance(0.05)
        terms = z + rows + depth, z + depth + columns, z + rows + columns
        return [*map(self.shuffled, terms)], lengths, divided

    def multiply(self, terms):
        is_swapped, precision = self.chance(0.3), self.rng.choice([None, None, "highest"])
        result_type = self.rng.choice([None, None, jnp.float32])

        def function(x, w):
            pairs = [(terms[0], x), (terms[1], w)][:: -1 if is_swapped else 1]
            (lhs, x), (rhs, w) = pairs
            options = {"precision": precision, "preferred_element_type": result_type}
            return jnp.einsum(f"{lhs},{rhs}->{terms[2]}", x, w, **options)

        return function

    def views(self, shape, dimension):
        """Steps from that shape, their inverses, the last shape, and where the dimension went."""
        steps, inverses = [], []
        for _ in range(self.rng.choice([0, 0, 1, 2, 3])):
            d, old = self.rng.randrange(len(shape)), shape
            if self.chance(0.5):
                order = self.rng.sample(range(len(shape)), len(shape))
                shape, dimension = [shape[d] for d in order], order.index(dimension)
                steps.append(lambda x, order=order: x.transpose(order))
                inverses.append(lambda x, order=order: x.transpose(np.argsort(order)))
                continue
            if self.chance(0.5) and d + 1 < len(shape):
                shape = [*shape[:d], shape[d] * shape[d + 1], *shape[d + 2 :]]
                dimension -= dimension > d
            else:
                factor = math.gcd(shape[d], self.rng.choice([1, 2, 4, 12]))
                shape = [*shape[:d], factor, shape[d] // factor, *shape[d + 1 :]]
                dimension += dimension > d or (dimension == d and factor % self.ranks > 0)
            steps.append(lambda x, shape=shape: x.reshape(shape))
            inverses.append(lambda x, shape=old: x.reshape(shape))
        if shape[dimension] % self.ranks or self.chance(0.1):
            fitting = [d for d, length in enumerate(shape) if length % self.ranks == 0]
            dimension = self.rng.choice(fitting or [dimension])
        return (
            (steps, inverses[::-1], shape, dimension)
            if shape[dimension] % self.ranks == 0
            else None
        )

    def some_views(self, shape, dimension):
        return self.views(shape, dimension) or self.some_views(shape, dimension)

    def own(self, shape, dtype):
        """An input of which each device has another value."""
        return Input((math.prod(self.axes.values()) * shape[0], *shape[1:]), self.every, dtype)

    @property
    def every(self):
        return P(tuple(self.axes))

    def gather(self):
        terms, lengths, divided = self.matmul(travels="abkl")
        lhs, rhs = ([lengths[x] for x in term] for term in terms[:2])
        _, steps, shape, dimension = self.some_views(lhs, terms[0].index(divided))
        dtype = self.rng.choice([self.half] * 5 + [jnp.float32] * 2 + [jnp.int8])
        steps.insert(self.rng.randint(0, len(steps)), lambda x: x.astype(self.half))
        multiply, is_rounded = self.multiply(terms), self.chance(0.9)
        shown = [i for i in range(len(steps) + 2) if self.chance(0.15)]

        def function(x, w):
            if self.is_manual:
                x = lax.all_gather(
                    x, "i", axis=dimension, tiled=True, axis_index_groups=self.groups
                )
            values = [x if self.is_manual else lax.with_sharding_constraint(x, P())]
            for step in (*steps, lambda x: multiply(x, w)):
                values.append(step(values[-1]))
            product = values[-1].astype(self.half) if is_rounded else values[-1]
            return [product, *(values[i] for i in shown)]

        if self.is_manual:
            part = [n // self.ranks if d == dimension else n for d, n in enumerate(shape)]
            inputs, spec = [self.own(part, dtype), self.own(rhs, self.half)], self.every
        else:
            inputs = [Input(shape, _along(dimension), dtype), Input(rhs, P(), self.half)]
            spec = P()
        return Program(function, inputs, [spec] * (1 + len(shown)), self.is_manual, self.axes)

    def sum(self):
        terms, lengths, divided = self.matmul(travels="abmn")
        lengths["l"] *= 1 if self.is_manual else self.ranks
        lhs, rhs, product = ([lengths[x] for x in term] for term in terms)
        steps, _, shape, dimension = self.some_views(product, terms[2].index(divided))
        if self.chance(0.9):
            steps.insert(self.rng.randint(0, len(steps)), lambda x: x.astype(self.half))
        multiply, reduce = self.multiply(terms), self.reduction(shape, dimension)
        shown = [i for i in range(len(steps) + 1) if self.is_manual and self.chance(0.05)]

        def function(x, w):
            values = [multiply(x, w)]
            for step in steps:
                values.append(step(values[-1]))
            total = reduce(values[-1]) if self.is_manual else values[-1]
            return [total, *(values[i] for i in shown)]

        if self.is_manual:
            inputs, spec = [self.own(x, self.half) for x in (lhs, rhs)], self.every
        else:
            pairs = zip((lhs, rhs), terms, strict=False)
            inputs = [Input(x, _along(term.index("l")), self.half) for x, term in pairs]
            spec = self.rng.choice([P(), _along(dimension), _along(dimension)])
        return Program(function, inputs, [spec] * (1 + len(shown)), self.is_manual, self.axes)

    def reduction(self, shape, dimension):
        among = {"axis_name": "i", "axis_index_groups": self.groups}
        length, ranks = shape[dimension] // self.ranks, self.ranks
        table = np.argsort(self.groups or range(ranks), axis=None).astype(np.int32) % ranks
        place = self.rng.choice(
            [
                lambda i: i,
                lambda i: lax.dynamic_index_in_dim(table, i, keepdims=False),
                lambda i: i & ranks - 1,
                lambda i: lax.shift_right_logical(i, 1),
                lambda i: i + 1 & ranks - 1,
                lambda i: ranks - 1 - i,
            ]
        )
        axis = self.rng.choice([*self.axes, "i"])

        def scatter(x):
            return lax.psum_scatter(x, scatter_dimension=dimension, tiled=True, **among)

        def take_a_slice(x):
            start = place(lax.axis_index(axis)) * length
            total = lax.psum(x, **among)
            return lax.dynamic_slice_in_dim(
                total, start, length, dimension, allow_negative_indices=False
            )

        whole = [lambda x: lax.psum(x, **among)] * 2 + [lambda x: lax.pmax(x, **among)]
        return self.rng.choice([scatter] * 5 + [take_a_slice] * 4 + whole)


def _along(dimension):
    return P(*[None] * dimension, "i")
