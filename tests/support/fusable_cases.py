"""Programs around each pattern of the early stage, each with what must become of it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from fusable import GATHER, SCATTER, SUM, Input, Program
from jax import lax
from jax.sharding import PartitionSpec as P

BF16, F16, F32 = jnp.bfloat16, jnp.float16, jnp.float32
M, K, N = 512, 128, 256  # four ranks can divide each of them
ROWS, COLUMNS, WHOLE, MIDDLE = P("i"), P(None, "i"), P(), P(None, "i", None)
SQUARE = {"i": 2, "j": 2}
SHUFFLED, PAIRS, CROSSED = [[2, 0, 3, 1]], [[0, 1], [2, 3]], [[3, 0], [1, 2]]


class Case(NamedTuple):
    program: Program
    fused: list[str]
    allows_more: bool
    reason: str  # a part of a near miss's
    gathers: int | None  # how many remain, if that matters


CASES: dict[str, Case] = {}


def case(name, function, inputs, outputs, *fused, reason="", gathers=None, **fields):
    """`...` after the fused operations allows more of them."""
    assert name not in CASES
    program = Program(function, [Input(*x) for x in inputs], outputs, **fields)
    CASES[name] = Case(program, sorted(x for x in fused if x != ...), ... in fused, reason, gathers)


automatic = functools.partial(case, is_manual=False)
held = lax.with_sharding_constraint
slice_at = functools.partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
wide_dot = functools.partial(jnp.dot, preferred_element_type=F32)


def gather(x, axis=0, groups=None):
    return lax.all_gather(x, "i", axis=axis, tiled=True, axis_index_groups=groups)


def scatter(x, axis=0, groups=None):
    return lax.psum_scatter(x, "i", scatter_dimension=axis, tiled=True, axis_index_groups=groups)


def typed(inputs, *dtypes):
    return [(shape, spec, dtype) for (shape, spec), dtype in zip(inputs, dtypes, strict=True)]


# A gather that feeds a matmul.

UP = [((M, K), ROWS), ((K, N), COLUMNS)]
DEPTH = [((200, K), COLUMNS), ((K, N), COLUMNS)]
SEQUENCE = [((2, M, K), MIDDLE), ((K, N), COLUMNS)]
LAST = P(None, None, "i")


def up(x, w):
    return gather(x) @ w


case("gather rows", up, UP, COLUMNS, GATHER)
case("gather float16", up, typed(UP, F16, F16), COLUMNS, GATHER)
case("gather the depth", lambda x, w: gather(x, 1) @ w, DEPTH, COLUMNS, GATHER)
case("gather a sequence", lambda x, w: gather(x, 1) @ w, SEQUENCE, LAST, GATHER)
case(
    "gather onto a new dimension",
    lambda x, w: lax.all_gather(x, "i", axis=1) @ w,
    [((8, 128, K), ROWS), ((K, N), COLUMNS)],
    P(None, None, None, "i"),
    GATHER,
)
case(
    "gather heads",
    lambda x, w: jnp.einsum("bshd,hdn->bsn", gather(x, 2), w),
    [((2, 40, 8, 16), LAST), ((8, 16, N), LAST)],
    LAST,
    GATHER,
)
case(
    "gather a transposed square",
    lambda x, w: gather(x).T @ w,
    [((M, M), ROWS), ((M, 64), COLUMNS)],
    COLUMNS,
    GATHER,
)
case(
    "gather for transposed weights",
    lambda x, w: gather(x) @ w.T,
    [((M, K), ROWS), ((4 * K, K), ROWS)],
    COLUMNS,
    GATHER,
)
case(
    "gather the weights' rows",
    lambda x, w: x @ gather(w),
    [((4 * N, K), ROWS), ((K, N), ROWS)],
    ROWS,
    GATHER,
)
case(
    "gather the weights' columns",
    lambda x, w: x @ gather(w, 1),
    [((160, K), ROWS), ((K, M), COLUMNS)],
    ROWS,
    GATHER,
)
case("gather in shuffled order", lambda x, w: gather(x, 0, SHUFFLED) @ w, UP, COLUMNS, GATHER)
case("gather in crossed pairs", lambda x, w: gather(x, 1, CROSSED) @ w[:64], DEPTH, COLUMNS, GATHER)
case(
    "gather on a square mesh",
    up,
    [((M, K), P(("j", "i"))), ((K, N), COLUMNS)],
    P("j", "i"),
    GATHER,
    axes=SQUARE,
)
automatic("automatic gather of a sequence", lambda x, w: held(x, WHOLE) @ w, SEQUENCE, LAST, GATHER)
automatic(
    "automatic gather of master weights",
    lambda x, w: x @ held(w.astype(BF16), WHOLE),
    [((M, K), ROWS), ((K, N), ROWS, F32)],
    ROWS,
    GATHER,
)


def project(x, *weights):
    return [x @ held(w, WHOLE) for w in weights]


def projections(*specs, widths=(128, 64, 64)):
    return [((M, M), ROWS), *(((M, n), spec) for n, spec in zip(widths, specs, strict=True))]


automatic("q, k and v", project, projections(ROWS, ROWS, ROWS), [ROWS] * 3, GATHER)
automatic(
    "q, k and v by columns",
    project,
    projections(COLUMNS, COLUMNS, COLUMNS, widths=[M] * 3),
    [ROWS] * 3,
    reason="gathered along another dimension",
)
automatic(
    "q, k and a v that is whole",
    project,
    projections(ROWS, ROWS, WHOLE),
    [ROWS] * 3,
    reason="not gathered alike",
)
case(
    "weights that are joined from two orders",
    lambda x, v, w: x @ jnp.concatenate([gather(v), gather(w, 0, SHUFFLED)], 1),
    projections(ROWS, ROWS, widths=[64, 64]),
    ROWS,
    reason="not gathered alike",
)
case(
    "weights that are joined along the depth",
    lambda x, v, w: x @ jnp.concatenate([gather(v), gather(w)]),
    [((M, 2 * K), ROWS), ((K, N), ROWS), ((K, N), ROWS)],
    ROWS,
    reason="concatenated along the matmul's depth",
)


def with_gathered(function):
    return lambda x, *rest: function(gather(x), *rest)


MASTER = typed(UP, F32, BF16)
case("gather, then cast", with_gathered(lambda x, w: x.astype(BF16) @ w), MASTER, COLUMNS, GATHER)
case(
    "gather with a user in float32",
    with_gathered(lambda x, w: (x.astype(BF16) @ w, x)),
    MASTER,
    (COLUMNS, WHOLE),
    reason="also used in float32",
)
case(
    "gather with a second user",
    with_gathered(lambda x, w: (x @ w, -x)),
    UP,
    (COLUMNS, WHOLE),
    GATHER,
)
case(
    "gather a transposed square that is returned",
    with_gathered(lambda x, w: (x.T @ w, x)),
    [((M, M), ROWS), ((M, 64), COLUMNS)],
    (COLUMNS, WHOLE),
    GATHER,
)
case(
    "gather a cube in another order",
    with_gathered(lambda x, w: (x.transpose(1, 2, 0).reshape(-1, K) @ w, x)),
    [((K, K, K), ROWS), ((K, 32), COLUMNS)],
    (COLUMNS, WHOLE),
    GATHER,
)
case("gather, then round", lambda x, w: wide_dot(gather(x), w).astype(BF16), UP, COLUMNS, GATHER)
case(
    "gather for a float32 product",
    lambda x, w: wide_dot(gather(x), w),
    UP,
    COLUMNS,
    reason="not rounded",
    largest=40,
)
case(
    "gather for a product in both types",
    lambda x, w: (y := wide_dot(gather(x), w), y.astype(BF16)),
    UP,
    (COLUMNS, COLUMNS),
    reason="not rounded",
    largest=40,
)
case(
    "gather with the highest precision",
    lambda x, w: jnp.dot(gather(x), w, precision="highest"),
    UP,
    COLUMNS,
    GATHER,
)
case(
    "gather float32",
    lambda x, w: up(jnp.round(x), jnp.round(w)),
    typed(UP, F32, F32),
    COLUMNS,
    reason="not both bfloat16",
)
case(
    "gather int8",
    lambda x, w: jnp.dot(gather(x), w, preferred_element_type=jnp.int32),
    typed(UP, jnp.int8, jnp.int8),
    COLUMNS,
    reason="not both bfloat16",
)
case(
    "gather int8, then cast",
    with_gathered(lambda x, w: x.astype(BF16) @ w),
    typed(UP, jnp.int8, BF16),
    COLUMNS,
    reason="cast through a type",
)
case(
    "gather for a batch",
    lambda x, w: gather(x, 1) @ w,
    [((2, M, K), MIDDLE), ((2, K, N), LAST)],
    LAST,
    reason="has a batch",
)
case(
    "gather short rows",
    up,
    [((160, K), ROWS), ((K, N), COLUMNS)],
    COLUMNS,
    reason="not a multiple of 128",
)
case(
    "gather and reshape across the parts",
    lambda x, w: gather(x, 1).reshape(-1, 96) @ w,
    [((96, K), COLUMNS), ((96, N), COLUMNS)],
    COLUMNS,
    reason="mixes the ranks' parts",
)
automatic(
    "gather uneven shards",
    lambda x, w: held(held(x, ROWS) * 2, WHOLE) @ w,
    [((M - 2, K), WHOLE), ((K, N), COLUMNS)],
    COLUMNS,
)
case(
    "gather for both operands",
    with_gathered(lambda x: x @ x.T),
    UP[:1],
    WHOLE,
    reason="needs its result for both operands",
)
case(
    "gather for both operands, one negated",
    with_gathered(lambda x: x @ -x.T),
    UP[:1],
    WHOLE,
    reason="needs its result for both operands",
)
case(
    "two gathers for one matmul",
    lambda x, y: gather(x) @ gather(y).T,
    [UP[0], UP[0]],
    WHOLE,
    GATHER,
    reason="runs beside another collective",
)


def crosswise(x, y):
    x, y = gather(x), gather(y)
    return x @ jnp.abs(y[:K]), y @ jnp.abs(x[:K])


case(
    "two gathers for each other's matmuls",
    crosswise,
    [UP[0], UP[0]],
    (WHOLE, WHOLE),
    GATHER,
    reason="needs its result for both operands",
)

# A matmul that feeds a sum.

DOWN = [((M, K), COLUMNS), ((K, N), ROWS)]
SEQUENCE_DOWN = [((2, M, K), LAST), ((K, N), ROWS)]
GRADIENT = [((160, M), ROWS), ((160, N), ROWS)]


def down(x, w):
    return scatter(x @ w)


def total(x, w):
    return lax.psum(x @ w, "i")


case("scatter rows", down, DOWN, ROWS, SCATTER)
case("scatter float16", down, typed(DOWN, F16, F16), ROWS, SCATTER)
case("scatter columns", lambda x, w: scatter(x @ w, 1), DOWN, COLUMNS, SCATTER)
case("scatter a sequence", lambda x, w: scatter(x @ w, 1), SEQUENCE_DOWN, MIDDLE, SCATTER)
case("scatter a weights' gradient", lambda x, y: scatter(x.T @ y), GRADIENT, ROWS, SCATTER)
case(
    "scatter a square gradient",
    lambda x, y: scatter(x.T @ y, 1),
    [((4 * K, K), ROWS), ((4 * K, K), ROWS)],
    COLUMNS,
    SCATTER,
)
case(
    "scatter a transposed sequence",
    lambda x, w: scatter((x @ w).transpose(1, 0, 2)),
    SEQUENCE_DOWN,
    ROWS,
    SCATTER,
)
case("scatter in shuffled order", lambda x, w: scatter(x @ w, 0, SHUFFLED), DOWN, ROWS, SCATTER)
case(
    "scatter on a square mesh",
    down,
    [((M, K), P("j", "i")), ((K, N), ROWS)],
    P(("j", "i")),
    SCATTER,
    axes=SQUARE,
)
case("round, then scatter", lambda x, w: scatter(wide_dot(x, w).astype(BF16)), DOWN, ROWS, SCATTER)
case(
    "scatter in float32",
    lambda x, w: scatter(wide_dot(x, w)),
    DOWN,
    ROWS,
    reason="adds in float32",
    largest=40,
)
case(
    "scatter a product with a second user",
    lambda x, w: (scatter(y := x @ w), -y),
    DOWN,
    (ROWS, ROWS),
    reason="another user",
)
case(
    "scatter a batch",
    lambda x, w: scatter(x @ w, 1),
    [((2, M, K), LAST), ((2, K, N), MIDDLE)],
    MIDDLE,
    reason="has a batch",
)
case(
    "reshape across the parts, then scatter",
    lambda x, w: scatter((x @ w).reshape(-1, 128), 1),
    [((M, K), COLUMNS), ((K, 96), ROWS)],
    COLUMNS,
    reason="mixes the ranks' parts",
)
case("sum", total, DOWN, WHOLE, SUM)
case("sum narrow rows", total, [((M, K), COLUMNS), ((K, 40), ROWS)], WHOLE, SUM)
case("sum few rows", total, [((7, K), COLUMNS), ((K, N), ROWS)], WHOLE, SUM)
case(
    "sum in crossed pairs",
    lambda x, w: lax.psum(x @ w, "i", axis_index_groups=CROSSED),
    DOWN,
    ROWS,
    SUM,
)
case(
    "sum what the ranks can't divide",
    total,
    [((50, K), COLUMNS), ((K, 40), ROWS)],
    WHOLE,
    reason="can't divide",
)
case("maximum", lambda x, w: lax.pmax(x @ w, "i"), DOWN, WHOLE, reason="no sum")
automatic("automatic sum", jnp.matmul, SEQUENCE_DOWN, WHOLE, SUM)
automatic("automatic scatter of a sequence", jnp.matmul, SEQUENCE_DOWN, MIDDLE, SCATTER)
automatic("automatic scatter of columns", jnp.matmul, SEQUENCE_DOWN, LAST, SCATTER)
automatic(
    "automatic scatter on a square mesh",
    jnp.matmul,
    [((M, K), P("j", "i")), ((K, N), ROWS)],
    P("j", "i"),
    SCATTER,
    axes=SQUARE,
)
automatic(
    "automatic sum for uneven shards",
    lambda x, w: held(x @ w, ROWS) * 2,
    [((M - 2, K), COLUMNS), ((K, N), ROWS)],
    WHOLE,
    reason="not known to be its equal part",
)


def sliced(start, rows=M // 4, groups=None):
    def function(x, w):
        y = lax.psum(x @ w, "i", axis_index_groups=groups)
        return slice_at(y, start(lax.axis_index("i")), rows)

    return function


case("sum, then the own slice", sliced(lambda i: i * 128), DOWN, ROWS, SCATTER)
for name, function in {
    "reversed slices": sliced(lambda i: (3 - i) * 128),
    "slices from a table": sliced(lambda i: slice_at(np.int32([0, 256, 128, 384]), i, 1)[0]),
    "rotated slices": sliced(lambda i: (i + 1 & 3) * 128),
    "shifted slices": sliced(lambda i: i * 128 + 8),
    "short slices": sliced(lambda i: i * 64, 64),
    "slices that ignore the group's order": sliced(lambda i: i * 128, groups=SHUFFLED),
}.items():
    case(f"sum, then {name}", function, DOWN, ROWS, reason="not known to be its equal part")
case(
    "sum, then the own slice and the whole",
    lambda x, w: (slice_at(y := total(x, w), lax.axis_index("i") * 128, 128), y),
    DOWN,
    (ROWS, WHOLE),
    reason="not known to be its equal part",
)

# Sums that XLA makes fewer of.


def accumulating(edit):
    def step(gradient, pair):
        return gradient + edit(pair[0].T @ pair[1]), None

    return lambda *pairs: lax.scan(step, edit(jnp.zeros((M, N), BF16)), pairs)[0]


MICROBATCHES = [((3, 64, M), MIDDLE), ((3, 64, N), MIDDLE)]
merged = functools.partial(automatic, reason="XLA may merge it")
for name, edit in {
    "accumulated sums": lambda x: x,
    "sums accumulated in float32": lambda x: x.astype(F32),
    "accumulated slices of sums": lambda x: x[:, :128],
    "accumulated masked sums": lambda x: jnp.where(jnp.arange(N)[None] < 99, x, 0),
}.items():
    merged(name, accumulating(edit), MICROBATCHES, WHOLE)
merged("a sum of slices of sums", lambda x, v, y, w: (x @ v)[8:] + (y @ w)[8:], DOWN * 2, WHOLE)
merged(
    "a sum of padded sums",
    lambda x, v, y, w: jnp.pad(x @ v, 8) + jnp.pad(y @ w, 8),
    DOWN * 2,
    WHOLE,
)
merged("a sum of sums", lambda x, v, y, w: x @ v + y @ w, DOWN * 2, WHOLE)
merged("a sum of scatters", lambda x, v, y, w: x @ v + y @ w, DOWN * 2, ROWS)
merged("a sum of three sums", lambda x, u, y, v, z, w: x @ u + y @ v + z @ w, DOWN * 3, WHOLE)
case(
    "a sum over one axis after the other",
    lambda x, w: lax.psum(total(x, w), "j"),
    [((M, K), P(None, ("i", "j"))), ((K, N), P(("i", "j")))],
    WHOLE,
    axes=SQUARE,
)

# Layers, in loops and branches and with their gradients.

LAYER = [((M, K), ROWS), ((K, N), COLUMNS), ((N, K), ROWS)]
LAYER_SPECS = (ROWS, COLUMNS, ROWS)


def layer(x, v, w):
    return down(jnp.clip(up(x, v), -1, 1), w)


def plain_layer(x, v, w):
    return down(jnp.abs(up(x, v)), w)


def backward(function):
    def gradients(x, *weights):
        return jax.vjp(function, x, *weights)[1](x[::-1])

    return gradients


sparse = functools.partial(case, density=1 / 16)
sparse("a layer", layer, LAYER, ROWS, GATHER, SCATTER)
sparse(
    "layers in a scan",
    lambda x, *ws: lax.scan(lambda x, ws: (layer(x, *ws), None), x, ws)[0],
    [LAYER[0], ((3, K, N), LAST), ((3, N, K), MIDDLE)],
    ROWS,
    GATHER,
    SCATTER,
)
sparse(
    "a layer in a branch",
    lambda x, v, w, flags: lax.cond(flags.any(), layer, lambda x, *_: x, x, v, w),
    [*LAYER, ((256,), WHOLE)],
    ROWS,
    GATHER,
    SCATTER,
)
# The weights' gradients may hide the other collectives.
for name, function in {"": plain_layer, " under remat": jax.checkpoint(plain_layer)}.items():
    sparse(f"a layer's gradient{name}", backward(function), LAYER, LAYER_SPECS, GATHER, ...)

# Repeated gathers.


def twice(first, second):
    return lambda x: (first(x) * 2, second(x) * 3)


ONE_SQUARE = [((4 * K, K), ROWS)]
for name, function in {
    "dimensions": twice(gather, lambda x: gather(x, 1)),
    "orders": twice(gather, lambda x: gather(x, 0, SHUFFLED)),
    "pairings": twice(lambda x: gather(x, 0, PAIRS), lambda x: gather(x, 0, CROSSED)),
}.items():
    case(f"gathers in two {name}", function, ONE_SQUARE, (ROWS, ROWS), gathers=2)


def both_passes(function):
    def step(x, w):
        y, pull_back = jax.vjp(function, x, w)
        return y, pull_back(y)[0]

    return step


FSDP = [((M, K), ROWS), ((K, N), ROWS)]
sparse(
    "a gather that remat repeats",
    both_passes(jax.checkpoint(lambda x, w: x @ gather(w))),
    FSDP,
    (ROWS, ROWS),
    GATHER,
    gathers=2,
)


def with_gradient(x, w, dy):
    y, pull_back = jax.vjp(lambda w: x @ w, w)
    return y, *pull_back(dy)


# On a mesh with two axes, XLA gathers x for each matmul.
BATCH = P("j", None, "i")
TWO_MATMULS = [((2, M, K), BATCH), ((K, N), P("j", "i")), ((2, M, N), BATCH)]
for name, function, gathers in [
    ("a repeated gather", lambda x, w, dy: (x @ w, jnp.einsum("bsk,bsn->kn", x, dy)), 2),
    ("a gather that the backward pass repeats", with_gradient, 3),
]:
    outputs = BATCH, P("j", "i")
    automatic(name, function, TWO_MATMULS, outputs, GATHER, gathers=gathers, axes=SQUARE)
