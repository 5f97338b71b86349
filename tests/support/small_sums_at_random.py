"""Generates programs around a small sum. Many of them only look like a norm or an MLP."""

import random

import jax
import jax.numpy as jnp
from jax import lax
from small_sum_cases import silu, total
from small_sum_programs import BF16, F16, F32, step


def program(seed):
    ranks = random.Random(seed).choice([2, 2, 2, 3, 4])
    return step(lambda new: _Writer(random.Random(seed), new, ranks).write(), {"i": ranks})


class _Writer:
    """Values keep a size near 1. The last dimension of each is its columns."""

    def __init__(self, rng, new, ranks):
        self.rng, self.new, self.results, self.earlier = rng, new, [], []
        self.half = rng.choice([BF16, BF16, F16]) if ranks == 2 else BF16  # CPUs add in float16
        self.oddness = rng.choice([0.25, 1])  # the plainer ones get as far as an activation
        self.stored = rng.choice([self.half] * 3 + [jnp.int8])
        self.tokens = rng.choice([(1,), (1,), (1, 1), (3,), (8,), (8,), (16,), (2, 4), (8, 1)])

    def write(self):
        x = self.new(*self.tokens, self.width(), dtype=self.half)
        for _ in range(self.rng.choice([1, 2, 2, 3])):
            x = self.some(self.after_a_sum(total(self.term(x))), self.matmuls, 0.8)
        return [*self.results, x]

    def maybe(self, chance):
        return self.rng.random() < chance * (self.oddness if chance <= 0.2 else 1)

    def width(self):
        """Often as many as there are rows."""
        return self.rng.choice([8, 8, 8, 16, 16, 24])

    def some(self, x, change, chance):
        x = change(x) if self.maybe(chance) else x
        self.earlier.append(x)
        self.results += [x] * self.maybe(0.08)
        return x

    def term(self, x):
        x = self.some(x, self.matmul, 0.8)
        x = self.some(x, self.combine, 0.25)
        x = self.some(x, self.move, 0.08)
        if self.maybe(0.15):
            axis = self.rng.choice([0, 0, 0, 1])
            parts = self.new(*x.shape[:axis], 3, *x.shape[axis:], dtype=F32)
            x = (parts * jnp.expand_dims(x, axis)).sum(axis)
        return x.astype(self.rng.choice([self.half, self.half, self.half, F32]))

    def after_a_sum(self, x):
        changes = [self.combine] * 4 + [self.norm] * 3 + [self.cast, self.unary, self.select]
        for _ in range(self.rng.randint(1, 4)):
            x = self.some(x, self.rng.choice([*changes, self.move]), 1)
        return self.some(x, self.norm, 0.6)

    def cast(self, x):
        return x.astype(self.rng.choice([BF16, F16, F32]))

    def unary(self, x):
        softened = [jnp.tanh, lambda x: jnp.exp(-abs(x)), lambda x: jnp.sqrt(abs(x) + 1)]
        clipped = [jax.nn.relu, lambda x: jnp.clip(x, -1, 2)]
        return self.rng.choice([*softened, *clipped, silu, jnp.negative, jnp.sin])(x)

    def move(self, x):
        """Keeps the shape."""
        flat = x.reshape(-1, x.shape[-1])
        options = [flat.T, flat[::-1], flat.reshape(flat.shape[::-1]).T, jnp.roll(flat, 1, 1)]
        return self.rng.choice(options).reshape(x.shape)

    def other(self, x):
        """An operand to go with it."""
        rng, (*tokens, width), rows = self.rng, x.shape, x.size // x.shape[-1]
        earlier = [y for y in self.earlier if y.shape == x.shape and y is not x]
        if earlier and self.maybe(0.3):
            return rng.choice(earlier).astype(x.dtype)
        if self.maybe(0.1):  # what the sum would have to wait for
            late = self.new(*tokens, 8, dtype=self.half)
            late = total(late) if self.maybe(0.5) else late
            return self.matmul(late, width).astype(x.dtype)
        whole, dtype = rng.choice([x.shape] * 3 + [(width, rows), (rows * 2, width // 2)]), x.dtype
        shape = rng.choice(
            [whole, whole[-1:], (*whole[:-1], 1), [rng.choice([1, n]) for n in whole]]
        )
        y = self.new(*shape, dtype=rng.choice([dtype, dtype, BF16, F32]))
        y = abs(y) + self.new(*shape, dtype=y.dtype) if self.maybe(0.25) else y
        return jnp.broadcast_to(y.astype(dtype), whole).reshape(x.shape)

    def combine(self, x):
        y = self.other(x)
        options = [x + y, y + x, x - y, y - x, x * y, x / (abs(y) + 1), y / (abs(x) + 1)]
        return self.rng.choice([*options, jnp.maximum(x, y), jnp.minimum(y, x)])

    def select(self, x):
        compare = self.rng.choice([lax.lt, lax.le, lax.gt, lax.ge, lax.eq, lax.ne])
        condition = compare(*self.rng.sample([x, self.other(x)], 2))
        self.results += [condition.astype(self.rng.choice([bool, F32]))] * self.maybe(0.2)
        return jnp.where(condition, x, self.other(x))

    def norm(self, x):
        rng, wide = self.rng, x.astype(F32).reshape(-1, x.shape[-1])
        axis, rows = rng.choice([1] * 6 + [0, None]), len(wide)
        if self.maybe(0.15):
            wide = wide.reshape(rng.choice([(-1, 4), (-1, rows), (rows, -1)]))

        def statistic(reduce, y):
            found = reduce(y, axis, keepdims=True)
            self.results += [found] * self.maybe(0.1)
            return found.T if len({*y.shape}) == 1 and self.maybe(0.2) else found

        if self.maybe(0.3):
            wide -= statistic(rng.choice([jnp.mean, jnp.mean, jnp.max, jnp.min]), wide) / 2
        start = rng.choice([None] * 5 + [1.0])
        squares = statistic(lambda *a, **k: jnp.sum(*a, **k, initial=start), wide * wide)
        squares = squares / (wide.size / squares.size) + 0.1
        unit = wide * lax.rsqrt(squares) if self.maybe(0.5) else wide / jnp.sqrt(squares)
        return self.some(unit.reshape(x.shape).astype(x.dtype), self.combine, 0.5)

    def weights(self, depth, columns, dtype):
        rng = self.rng
        if self.maybe(0.15):
            stack = self.new.weights(3, depth, columns, dtype=dtype)
            layer = rng.randrange(3) if self.maybe(0.5) else self.new(1, dtype=jnp.int32)[0] % 5
            return lax.dynamic_index_in_dim(stack, layer, keepdims=False)
        if self.maybe(0.1):
            return self.new(columns, depth, dtype=dtype, depth=depth).T
        if self.maybe(0.1):
            axis, shape = rng.choice([(0, (depth // 2, columns)), (1, (depth, columns // 2))])
            halves = [self.new(*shape, dtype=dtype, depth=depth) for _ in range(2)]
            return jnp.concatenate(halves, axis)
        if self.maybe(0.1):
            return self.new(depth, 2, columns // 2, dtype=dtype, depth=depth).reshape(depth, -1)
        if self.maybe(0.05):
            return self.new.weights(depth, 2 * columns, dtype=dtype)[:, columns:]
        return self.new.weights(depth, columns, dtype=dtype)

    def matmul(self, x, columns=None):
        rng, half, columns = self.rng, self.half, columns or self.width()
        stored = rng.choice([jnp.int8, jnp.int8, BF16, F32]) if self.maybe(0.2) else self.stored
        stored = half if stored == jnp.int8 and x.size == x.shape[-1] else stored  # see `Step`
        x, weights = x.astype(half), self.weights(x.shape[-1], columns, stored).astype(half)
        options = {"preferred_element_type": rng.choice([half, half, F32])}
        if self.maybe(0.2):
            y = jnp.einsum("kn,mk->nm", weights, x.reshape(-1, x.shape[-1]), **options)
            y = (y.T if self.maybe(0.5) else y).reshape(*x.shape[:-1], columns)
        else:
            y = jnp.dot(x, weights, **options)
        return y / 256 if stored == jnp.int8 else y

    def matmuls(self, x):
        rng, columns = self.rng, self.width()
        if self.maybe(0.3):
            both = self.matmul(x, 2 * columns)
            halves = rng.choice([jnp.split(both, 2, -1)] * 3 + [(both[..., ::2], both[..., 1::2])])
            products = rng.sample([*halves], 2)
        else:
            inputs = [
                self.some(x, self.combine, 0.1) for _ in range(rng.choice([1, 1, 2, 2, 3, 5]))
            ]
            products = [self.matmul(y, columns) for y in inputs]
        first, *others = (self.some(y, self.combine, 0.2) for y in products)
        y = self.some(first, self.unary, 0.7)
        for other in others:
            y = rng.choice([lax.sub, lambda a, b: a * jnp.tanh(b)])(y, other.astype(y.dtype))
        return self.some(y, self.norm, 0.1)
