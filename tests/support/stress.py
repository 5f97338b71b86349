"""Seeded random programs, in which every result of every call is checked. `make stress` runs it.

A program loops over a few random calls on a random mesh, with ranks delayed at random points. Its
inputs change from call to call, so a stale value is a wrong one.
"""

import argparse
import dataclasses
import random
import sys

import conftest  # noqa: F401  (sets up the devices)
import jax
import jax.numpy as jnp
import numpy as np
import oracle
from harness import DTYPES, NATIVE, normal, on_ranks, shard_rows
from jax import lax
from jax.sharding import Mesh
from random_exchanges import EXCHANGES
from tqdm import tqdm

import jaxreduce as jr

INPUTS = 3  # not 2, which is the period of the buffers
CALLS_IN_A_LOOP = 4
WORDS = [np.float64, np.int8, np.int64]  # which another set of kernels reduces


@dataclasses.dataclass(frozen=True)
class Call:
    operation: str
    dtype: str
    length: int
    groups: list
    options: dict

    @classmethod
    def draw(cls, dice, ranks, largest):
        operation = dice.choice(["psum", "psum", "pmean", "psum_scatter", "all_gather", "norm"])
        size = dice.choice([size for size in range(2, ranks + 1) if ranks % size == 0])
        order = dice.sample(range(ranks), ranks)
        groups = [order[first : first + size] for first in range(0, ranks, size)]
        options = dice.choice(
            [{}, {}, {"compression": dice.choice(["q8", "q6", "q4", "fp8", "q4x"])}]
        )
        if not options:
            one_shot = [] if operation in ("psum_scatter", "all_gather") else ["one_shot"]
            options = {"algorithm": dice.choice([None, "two_shot", "direct", *one_shot])}
        length = round(largest ** dice.random())
        if operation == "norm":  # a token is whole blocks of any codec
            groups, length = [list(range(ranks))], min(-(-length // 128) * 128, 4096)
        dtype = dice.choice(DTYPES)
        if operation not in ("norm", "pmean") and "compression" not in options and length % 2:
            dtype = WORDS[length % len(WORDS)]
        return cls(operation, np.dtype(dtype).name, length, groups, options)

    @property
    def shape(self):
        return len(self.groups[0]), self.length

    def run(self, x):
        if self.operation == "norm":
            return jr.psum_rms_norm(x, x, x[0], "i", **self.options, **NATIVE)[0]
        function = getattr(jr, self.operation)
        return function(x, "i", axis_index_groups=self.groups, **self.options, **NATIVE)

    def expected(self, xs):
        """For all ranks."""
        results = {}
        for group in self.groups:
            results |= zip(group, self._in_group(xs[group]), strict=True)
        return np.stack([results[rank] for rank in range(len(xs))])

    def _in_group(self, xs):
        if self.operation == "all_gather":
            return [xs] * len(xs)
        codec = self.options.get("compression")
        if self.operation == "psum_scatter":
            return oracle.compressed_psum_scatter(xs, codec) if codec else oracle.psum(xs)
        mean = self.operation == "pmean"
        if codec:
            total = oracle.compressed_psum(xs, codec, len(xs) if mean else 1)
        else:
            total = oracle.pmean(xs) if mean else oracle.psum(xs)
        if self.operation == "norm":
            return [oracle.rms_norm(total, x, x[0])[0] for x in xs]
        return [total] * len(xs)


def draw_any(dice, ranks, largest):
    draw = dice.choice(EXCHANGES) if dice.random() < 0.5 else Call.draw
    return draw(dice, ranks, largest)


@jax.enable_x64()
def count_wrong(seed, loops, largest, delays=CALLS_IN_A_LOOP, draw=draw_any):
    """Runs the program of this seed. Returns its calls, and how many values each got wrong."""
    dice = random.Random(seed)
    ranks = dice.randint(2, min(8, jax.device_count()))
    mesh = Mesh(np.array(dice.sample(jax.devices()[:8], ranks)), ("i",))
    calls = [draw(dice, ranks, largest) for _ in range(CALLS_IN_A_LOOP)]
    delayed = dice.sample(range(CALLS_IN_A_LOOP), delays)
    inputs = [normal((ranks, INPUTS, *call.shape), call.dtype, seed) for call in calls]
    expected = [
        np.stack([call.expected(xs[:, k]) for k in range(INPUTS)], 1)
        for call, xs in zip(calls, inputs, strict=True)
    ]

    def bits(x):
        return lax.bitcast_convert_type(x, f"uint{8 * x.dtype.itemsize}")

    def program(inputs, expected):
        def linger(turn, wrong):
            """Takes long on some rank, at some turns. Returns 0."""
            luck, rank = (turn + seed) * 40503 % 65521, lax.axis_index("i")
            spins = jnp.where(luck % (3 * ranks) == rank.astype(turn.dtype), luck % 23, 0)
            value = lax.fori_loop(0, spins, lambda _, v: jnp.sin(v), wrong.sum().astype(np.float32))
            return (value < -2).astype(turn.dtype)

        def loop(i, wrong):
            for c, call in enumerate(calls):
                k = (i + (linger(i * CALLS_IN_A_LOOP + c, wrong) if c in delayed else 0)) % INPUTS
                differs = bits(call.run(inputs[c][k])) != bits(expected[c][k])
                wrong = wrong.at[c].add(differs.sum(dtype=wrong.dtype))
            return wrong

        return lax.fori_loop(0, loops, loop, jnp.zeros(CALLS_IN_A_LOOP, jnp.int32))

    wrong = jax.jit(on_ranks(program, mesh, check_vma=False))(*shard_rows((inputs, expected), mesh))
    wrong = np.asarray(wrong).sum(0)
    jr.check()
    return calls, wrong


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--programs", type=int, default=200)
    parser.add_argument("--calls", type=int, default=1_000_000, help="in all")
    parser.add_argument("--largest", type=int, default=1 << 14, help="values in a chunk")
    parser.add_argument(
        "--delays", type=int, default=CALLS_IN_A_LOOP, help="calls of a loop that may be late"
    )
    args = parser.parse_args()
    loops = -(-args.calls // (args.programs * CALLS_IN_A_LOOP))
    made = 0
    for seed in tqdm(range(args.seed, args.seed + args.programs)):
        # Every tenth program has few, large calls, which the others make up for.
        large = seed % 10 == 9
        share = -(-loops // 64) if large else -(-loops * 10 // 9)
        calls, wrong = count_wrong(seed, share, args.largest * (64 if large else 1), args.delays)
        for call, count in zip(calls, wrong, strict=True):
            if count:
                sys.exit(f"seed {seed}: {count} wrong values from {call}")
        made += share * CALLS_IN_A_LOOP
        jr.release()
    print(f"No wrong bit in {made:,} calls.")


if __name__ == "__main__":
    main()
