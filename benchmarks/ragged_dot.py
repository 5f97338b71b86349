"""`jr.ragged_dot` and its gradients on one whole GPU, beside PyTorch's grouped matmul.

Each side replays a CUDA graph of calls, in which every call has another routing.
"""

import argparse
import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import jaxreduce as jr
from jaxreduce._src.tools.tables import format_table

# Rows, experts, k and n. The kernel was tuned on the first four, with an even routing.
SHAPES = [
    *(
        (64, 128, 2048, 768),
        (16384, 128, 2048, 768),
        (32768, 16, 2048, 1408),
        (32768, 8, 7168, 2048),
    ),
    *((16, 8, 4096, 14336), (512, 32, 2880, 2880), (8192, 64, 1024, 4096), (65536, 32, 4096, 1536)),
]
CALLS, ROUNDS, SECONDS_IN_A_TURN = 10, 5, 0.02
IN_ORDER = {"xla_gpu_command_buffer_scheduling_mode": "SERIALIZE"}  # as PyTorch's graph is

ours = functools.partial(jr.ragged_dot, implementation="native")
Side = tuple[Callable[[], Any], Callable[[Any], Any]]  # starts the calls, and waits for them


def routings(rows: int, experts: int, is_skewed: bool, multiple: int = 1) -> np.ndarray:
    """In a skewed one, the i-th most popular expert gets 1 / i of the first one's rows."""
    random, shares = np.random.default_rng(0), 1 / np.arange(1, experts + 1) ** is_skewed
    orders = [random.permutation(shares / shares.sum()) for _ in range(CALLS)]
    return (random.multinomial(rows // multiple, orders) * multiple).astype(np.int32)


def in_jax(function: Callable[..., Any], sizes: np.ndarray, *operands: jax.Array) -> Side:
    """Each call has arguments of its own, so XLA can't merge their quantizations."""
    calls = [(*operands, jnp.asarray(own)) for own in sizes]
    program = jax.jit(lambda calls: [function(*args) for args in calls]).lower(calls)
    return functools.partial(program.compile(IN_ORDER), calls), jax.block_until_ready


def in_torch(sizes: np.ndarray, lhs: torch.Tensor, rhs: torch.Tensor) -> Side:
    ends = [torch.tensor(x.cumsum(), dtype=torch.int32, device="cuda") for x in sizes]
    torch._grouped_mm(lhs, rhs, offs=ends[0])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        results = [torch._grouped_mm(lhs, rhs, offs=own) for own in ends]

    def replay(_held: Any = (lhs, rhs, ends)) -> list[torch.Tensor]:
        graph.replay()
        return results

    return replay, lambda _: torch.cuda.synchronize()


def microseconds(*sides: Side) -> list[float]:
    """They take turns, so that all meet the same clock."""

    def turn(side: Side, runs: int) -> float:
        begin = time.perf_counter()
        for _ in range(runs):
            result = side[0]()
        side[1](result)
        return (time.perf_counter() - begin) / runs

    runs = [int(SECONDS_IN_A_TURN / min(turn(side, 1) for _ in range(3))) + 1 for side in sides]
    rounds = [[*map(turn, sides, runs)] for _ in range(ROUNDS)]
    return [1e6 * statistics.median(times) / CALLS for times in zip(*rounds, strict=True)]


def check(side: Side, peer: Side, tolerance: float = 0.01) -> None:
    """Each row by itself."""
    actual = torch.from_dlpack(side[0]()[-1].block_until_ready()).float()
    expected = peer[0]()[-1].float()
    assert ((actual - expected).norm(dim=-1) <= tolerance * expected.norm(dim=-1)).all()


def gradient(which: int, x: jax.Array, w: jax.Array, dy: jax.Array, sizes: jax.Array) -> jax.Array:
    return jax.vjp(lambda x, w: ours(x, w, sizes), x, w)[1](dy)[which]


def measure(shape: Sequence[int], is_skewed: bool) -> list[Any]:
    m, experts, k, n = shape
    tx, tw, tdy = (
        torch.randn(s, dtype=torch.bfloat16, device="cuda")
        for s in [(m, k), (experts, k, n), (m, n)]
    )
    tw = (tw * 32).round().clamp(-127, 127)  # so that int8 holds the same weights
    torch.cuda.synchronize()
    x, w, dy = map(jnp.from_dlpack, (tx, tw, tdy))
    layouts = [tw, tw.mT.contiguous().mT]  # PyTorch gets the faster one

    sizes = routings(m, experts, is_skewed)
    peers = [in_torch(sizes, tx, weights) for weights in layouts]
    plain, int8 = in_jax(ours, sizes, x, w), in_jax(ours, sizes, x, w.astype(jnp.int8))
    fp8 = in_jax(functools.partial(ours, fp8=True), sizes, x, w)
    for side, tolerance in ((plain, 0.01), (int8, 0.01), (fp8, 0.06)):
        check(side, peers[0], tolerance)
    forward, of_int8, of_fp8, *theirs = microseconds(plain, int8, fp8, *peers)
    row = [forward, min(theirs) / forward]

    aligned = routings(m, experts, is_skewed, multiple=8)  # PyTorch's second gradient needs that
    for which, routing, pairs in (
        (0, sizes, [(tdy, weights.mT) for weights in layouts]),
        (1, aligned, [(tx.T, tdy)]),
    ):
        side = in_jax(functools.partial(gradient, which), routing, x, w, dy)
        peers = [in_torch(routing, *pair) for pair in pairs]
        check(side, peers[0])
        own, *theirs = microseconds(side, *peers)
        row += [own, min(theirs) / own]
    torch.cuda.empty_cache()
    return [*row, forward / of_int8, forward / of_fp8]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", type=int, nargs="*", default=range(len(SHAPES)), help="by position"
    )
    parser.add_argument(
        "--routings", nargs="*", choices=["even", "skewed"], default=["even", "skewed"]
    )
    args, rows = parser.parse_args(), []
    print(f"{jax.devices()[0].device_kind}, jax {jax.__version__}, PyTorch {torch.__version__}")
    try:
        for routing in args.routings:
            for shape in (SHAPES[i] for i in args.shapes):
                rows.append([str(shape), routing, *measure(shape, routing == "skewed")])
    finally:
        header = ["shape", "routing", "us", "speedup", "rows' gradient", "speedup"]
        print(format_table([*header, "weights' gradient", "speedup", "int8", "FP8"], rows))


if __name__ == "__main__":
    main()
