"""Programs and shardings at random. Their values stay small integers, so every sum is exact."""

import dataclasses
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxreduce as jr

SIDE = 24  # of every matrix; each mesh's size divides it
# XLA's partitioner aborts on some shardings of a 2 x 3 mesh.
MESHES = [(2,), (3,), (4,), (2, 2), (6,), (4, 2), (2, 2, 2)]


@dataclasses.dataclass
class Generator:
    """Each method returns a function from a matrix to a matrix."""

    rng: random.Random
    mesh: Mesh

    @classmethod
    def on(cls, devices, seed):
        rng = random.Random(seed)
        shape = rng.choice([shape for shape in MESHES if math.prod(shape) <= len(devices)])
        chosen = rng.sample(list(devices), math.prod(shape))
        return cls(rng, Mesh(np.reshape(chosen, shape), tuple("abc"[: len(shape)])))

    def axes(self, least=0):
        names = self.mesh.axis_names
        return tuple(self.rng.sample(names, self.rng.randint(least, len(names))))

    def sharding(self):
        axes = self.axes()
        cut = self.rng.randint(0, len(axes))
        return NamedSharding(self.mesh, P(axes[:cut] or None, axes[cut:] or None))

    def program(self, length, depth=2):
        kinds = [self.reshard, self.matmul, self.statistic, self.manual, self.manual, self.pair]
        kinds += [self.loop, self.branch] * (depth > 0)
        steps = [self.rng.choice(kinds)(depth) for _ in range(length)]

        def run(x):
            for step in steps:
                x = step(x) % 7 - 3
            return x

        return run

    def reshard(self, _):
        before, after = self.sharding(), self.sharding()
        dtype = self.rng.choice([jnp.int8, jnp.float16, jnp.float32, jnp.float8_e4m3fn])

        def step(x):
            y = lax.optimization_barrier(lax.with_sharding_constraint(x.astype(dtype), before))
            return lax.with_sharding_constraint(y.T, after).astype(x.dtype)

        return step

    def matmul(self, _):
        w = np.random.default_rng(self.rng.getrandbits(32)).integers(-1, 2, (SIDE, SIDE))
        shardings, dtype = (
            [self.sharding() for _ in "xwy"],
            self.rng.choice(["float32", "bfloat16"]),
        )

        def step(x):
            lhs, rhs = lax.with_sharding_constraint([x, jnp.asarray(w, x.dtype)], shardings[:2])
            y = lax.with_sharding_constraint(lhs.astype(dtype) @ rhs.astype(dtype), shardings[2])
            return y.astype(x.dtype)

        return step

    def statistic(self, _):
        sharding, axis = self.sharding(), self.rng.choice([0, 1, None])
        reduce, dtype = self.rng.choice([jnp.sum, jnp.sum, jnp.max]), self.rng.choice("ffi")

        def step(x):
            y = lax.with_sharding_constraint(x, sharding).astype(dtype)
            return x + reduce(y, axis, keepdims=True).astype(x.dtype)

        return step

    def manual(self, _):
        axes, dimension = self.axes(least=1), self.rng.randint(0, 1)
        ranks = math.prod(self.mesh.shape[axis] for axis in axes)
        size = self.rng.choice([n for n in range(2, ranks + 1) if ranks % n == 0])
        groups = np.reshape(self.rng.sample(range(ranks), ranks), (-1, size)).tolist()
        given = {"axis_name": axes, "axis_index_groups": self.rng.choice([None, groups])}
        kind = self.rng.choice(["sum", "direct", "gather", "scatter"])

        def on_rank(x):  # every rank has the whole matrix, and makes its own of it
            x = jnp.roll(x, lax.axis_index(axes), 0)
            if kind in ("sum", "direct"):
                y = (lax if kind == "sum" else jr).psum(x, **given)
            elif kind == "gather":
                y = lax.all_gather(x[:5, :3], axis=dimension, tiled=True, **given)
            else:
                y = lax.psum_scatter(x, scatter_dimension=dimension, tiled=True, **given)
            return jnp.resize(y, (SIDE // ranks, SIDE))

        return jax.shard_map(
            on_rank, mesh=self.mesh, in_specs=P(), out_specs=P(axes), check_vma=False
        )

    def total(self):
        """A sum over the whole mesh."""
        axes = self.mesh.axis_names
        return jax.shard_map(
            lambda x: lax.psum(jnp.roll(x, lax.axis_index(axes), 0), axes),
            mesh=self.mesh,
            in_specs=P(),
            out_specs=P(),
        )

    def pair(self, _):
        """XLA can combine the collectives of the two."""
        first, second = self.program(1, 0), self.program(1, 0)
        return lambda x: first(x) + second(x.T)

    def loop(self, depth):
        body, turns = self.program(2, depth - 1), self.rng.randint(0, 3)
        return lambda x: lax.fori_loop(0, turns, lambda _, y: body(y), x)

    def branch(self, depth):
        branches = self.program(1, depth - 1), self.program(2, depth - 1)
        return lambda x: lax.cond(x.sum() % 2 == 0, *branches, x)
