"""What models do around a small sum, and what the pass should make of it."""

import functools
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusable import Input
from jax import lax
from jax.sharding import PartitionSpec as P
from small_sum_programs import BF16, F16, F32, Step, step

M, K, W, N = 3, 24, 40, 16  # tokens, the depth before the sum, its width, the columns after it


class Case(NamedTuple):
    program: Callable[[], Step]
    fused: Sequence[str]  # for each sum that is
    reason: str
    is_quick: bool  # whether it runs on the emulator by default
    keeps_roundings: bool


CASES: dict[str, Case] = {}


def case(name, function, *fused, reason="", quick=False, keeps_roundings=True, **fields):
    program = functools.partial(step, function, **fields)
    CASES[name] = Case(program, fused, reason, quick, keeps_roundings)


def total(x):
    return lax.psum(x, "i")


def mean_square(x):
    return jnp.mean(jnp.square(x.astype(F32)), -1, keepdims=True)


def rms_norm(new, x):
    unit = x * lax.rsqrt(mean_square(x) + 1e-5)
    return unit.astype(x.dtype) * new(x.shape[-1], dtype=x.dtype)


def weight_first(new, x):
    return ((new(x.shape[-1]) * x).astype(F32) / jnp.sqrt(mean_square(x) + 1e-5)).astype(x.dtype)


def one_plus_weight(new, x):
    unit = x * lax.rsqrt(mean_square(x) + 1e-6)
    return (unit * (1 + new(x.shape[-1]).astype(F32))).astype(x.dtype)


def by_a_power(new, x):
    return (x * (mean_square(x) + 1e-6) ** -0.5).astype(x.dtype) * new(x.shape[-1])


def by_its_length(new, x):
    return (x / jnp.linalg.norm(x.astype(F32), axis=-1, keepdims=True)).astype(x.dtype)


def layer_norm(new, x):
    centred = x - jnp.mean(x, -1, F32, keepdims=True)
    unit = (centred / jnp.sqrt(mean_square(centred) + 1e-5)).astype(x.dtype)
    return unit * new(x.shape[-1], dtype=x.dtype) + new(x.shape[-1], dtype=x.dtype)


def standardized(new, x):
    return jax.nn.standardize(x.astype(F32)).astype(x.dtype) * new(x.shape[-1])


def of_flax(name, *parameters):
    def norm(new, x):
        layer = getattr(pytest.importorskip("flax.linen", exc_type=ImportError), name)(dtype=BF16)
        return layer.apply({"params": {y: new(x.shape[-1], dtype=F32) for y in parameters}}, x)

    return norm


def dense(new, x, columns):
    return x @ new.weights(x.shape[-1], columns, dtype=x.dtype)


def rounding_dense(new, x, columns):
    return float32_dense(new, x, columns).astype(BF16)


def int8_dense(new, x, columns):
    product = x @ new.weights(x.shape[-1], columns, dtype=jnp.int8).astype(x.dtype) / 256
    return product * new(columns, dtype=x.dtype)


def int8_dense_scaled_first(new, x, columns):
    x = x * new(x.shape[-1]) / 256
    return x @ new.weights(x.shape[-1], columns, dtype=jnp.int8).astype(x.dtype)


def dequantizing(new, x, columns):
    weights = new.weights(x.shape[-1], columns, dtype=jnp.int8).astype(x.dtype)
    return x @ (weights * new(columns)) / 256


def float32_dense(new, x, columns):
    return jnp.dot(x.astype(BF16), new.weights(x.shape[-1], columns), preferred_element_type=F32)


def biased(new, x, columns):
    return dense(new, x, columns) + new(columns, dtype=x.dtype)


def silu(x):
    """JAX's own has other roundings on CPUs than on GPUs."""
    small = jnp.exp(-abs(x))
    return x * (jnp.where(x >= 0, 1, small) / (1 + small))


def gated(activation):
    return lambda new, x, dense: activation(dense(new, x, N)) * dense(new, x, N)


def plain(activation):
    return lambda new, x, dense: activation(dense(new, x, N))


def in_one_array(new, x, dense):
    gate, up = jnp.split(dense(new, x, 2 * N), 2, axis=-1)
    return silu(gate) * up


def with_a_tiny_divisor(_, x):
    """The pass scales both sides first. XLA's CPUs flush subnormals, so it stays above those."""
    wide = x.astype(F32)
    return wide * 2.0**-100 / (abs(wide).max(-1, keepdims=True) * 2.0**-126 + 2.0**-126)


def layer(*tokens, dtype=BF16, width=W, norm=rms_norm, dense=dense, mlp=None, head=8):
    """From the attention's last matmul to the next layer's Q, K and V."""
    tokens, mlp = tokens or (M,), mlp or gated(silu)

    def function(new):
        x = new(*tokens, width, dtype=dtype) + total(
            dense(new, new(*tokens, K, dtype=dtype), width)
        )
        x += total(dense(new, mlp(new, norm(new, x), dense), width))
        normed = norm(new, x)
        return x, [dense(new, normed, columns) for columns in (2 * N, head, head)]

    return function


def norms(*spellings, tokens=(M,)):
    """A sum for each. The first has no residual."""

    def function(new):
        results = [spellings[0](new, total(new(*tokens, W)))]
        for norm in spellings[1:]:
            results += [x := new(*tokens, W) + total(results[-1]), norm(new, x)]
        return results

    return function


def after_a_norm(rest, tokens=M, width=W):
    return lambda new: rest(new, rms_norm(new, total(new(tokens, width))))


def after_a_sum(rest, tokens=M, width=W):
    return lambda new: rest(new, total(new(tokens, width)))


FIRST, SECOND = "residual norm before after activation", "residual norm before after"
LAYER, NORM = (FIRST, SECOND), "residual norm"
SPELLINGS = rms_norm, weight_first, one_plus_weight, layer_norm, standardized, by_its_length
FOR_INT8 = {"width": 48, "head": 16}  # its columns are multiples of 16
OF_FLAX = of_flax("RMSNorm", "scale"), of_flax("LayerNorm", "scale", "bias")

case("spellings", norms(*SPELLINGS), "norm", *[NORM] * 5, quick=True)
case("spellings for one token", norms(*SPELLINGS, tokens=(1,)), "norm", *[NORM] * 5)
case("spellings for a batch", norms(*SPELLINGS, tokens=(2, 3)), "norm", *[NORM] * 5)
case("a power", norms(by_a_power), "norm", quick=True)
case("Flax's norms", norms(*OF_FLAX), "norm", NORM, quick=True)
case("Flax's norms for one token", norms(*OF_FLAX, tokens=(1, 1)), "norm", NORM)

for count in (1, 3, 8, 33, 64):
    case(f"a layer for {count}", layer(count), *LAYER, quick=count == 33)
case("a layer for 65", layer(65), NORM, NORM, reason="more than 64 rows")
case("a layer for [1, 1]", layer(1, 1, mlp=in_one_array), *LAYER, quick=True)
case("a layer for [4, 1]", layer(4, 1, mlp=in_one_array), *LAYER, quick=True)
case("a layer for [2, 3]", layer(2, 3), *LAYER)
case("a square layer", layer(N, width=N), *LAYER)
case("a wide layer", layer(width=1048), *LAYER)
case("a layer in float16", layer(dtype=F16, mlp=plain(jax.nn.relu)), *LAYER, quick=True)
case("a layer in float16 for 1", layer(1, dtype=F16, mlp=plain(jax.nn.relu)), *LAYER)
for count in (1, M):
    for name, how in {
        "biases": {"dense": biased, "norm": layer_norm, "mlp": plain(jax.nn.gelu)},
        "float32 products": {"dense": rounding_dense, "mlp": in_one_array},
        "int8": {"dense": int8_dense, **FOR_INT8},
        "int8 that is scaled first": {
            "dense": int8_dense_scaled_first,
            "mlp": plain(jax.nn.relu),
            **FOR_INT8,
        },
        "a gated gelu": {"mlp": gated(jax.nn.gelu), "norm": one_plus_weight},
        "an exact gelu": {"mlp": plain(lambda x: x * (1 + lax.erf(x * 0.5**0.5)) / 2)},
        "a squared relu": {"mlp": plain(lambda x: jax.nn.relu(x) ** 2), "norm": weight_first},
        "a clipped gate": {"mlp": gated(lambda x: lax.clamp(BF16(-1), x, BF16(0.5)))},
    }.items():
        is_quick = (name, count) in {("biases", M), ("int8", M)}
        case(f"a layer for {count} with {name}", layer(count, **how), *LAYER, quick=is_quick)
    jax_silu = layer(count, mlp=gated(jax.nn.silu))
    case(f"a layer for {count} with JAX's silu", jax_silu, *LAYER)
    with_float32_sums = layer(count, dtype=F32, dense=float32_dense)
    # A function of a float32 value has no table.
    case(
        f"a layer for {count} with float32 sums",
        with_float32_sums,
        SECOND,
        SECOND,
        quick=count == 1,
    )
    with_float32_relu = layer(count, dtype=F32, dense=float32_dense, mlp=gated(jax.nn.relu))
    case(f"a layer for {count} with a float32 relu", with_float32_relu, *LAYER)
for ranks in (3, 4, 8):
    case(f"a layer on {ranks} ranks", layer(), *LAYER, axes={"i": ranks})
case("a layer in two groups", layer(), *LAYER, axes={"i": 2, "j": 2})


def norm_before_the_residual(new):
    x = new(M, W) + one_plus_weight(new, total(dense(new, new(M, K), W)))
    return x, dense(new, one_plus_weight(new, x), N)


def split_and_cast(new):
    x = total(new(4, M, W, dtype=F32).sum(0).astype(BF16))
    return rms_norm(new, total(rms_norm(new, x).astype(F32)))


def quantized(new, x):
    scale = jnp.max(abs(x.astype(F32)), -1, keepdims=True) / 448
    return jnp.clip(x / scale, -448, 448).astype(jnp.float8_e4m3fn), scale


def with_gradients(new):
    term, gain, weights = new(M, W), new(W), new.weights(W, N)

    def loss(x, gain):
        normed = (x * lax.rsqrt(mean_square(x) + 1e-5)).astype(BF16) * gain
        return jnp.sum(jnp.square(normed @ weights), dtype=F32)

    return jax.value_and_grad(loss, (0, 1))(total(term), gain)


case("a norm before the residual", norm_before_the_residual, SECOND, quick=True)
case("a split matmul and casts", split_and_cast, "cast norm", "cast norm", quick=True)
case("FP8", after_a_norm(quantized), "cast norm", quick=True)
case("a tiny divisor", after_a_norm(with_a_tiny_divisor), "norm", quick=True)
case("FP8 for one token", after_a_norm(quantized, 1), "cast norm")
case("gradients", with_gradients, "norm after", keeps_roundings=False, quick=True)


def stacked(loop, tokens=M):
    def function(new):
        x = new(tokens, W)
        stacks = new(3, W), new.weights(3, W, N), new.weights(3, N, W), new.weights(3, W, W)

        def block(x, layer):
            gain, up, down, out = layer
            y = total(jax.nn.relu(x @ up) @ down)
            y = (y * lax.rsqrt(mean_square(y) + 1e-5)).astype(BF16) * gain
            return y @ out

        return loop(block, x, stacks)

    return function


def scanned(block, x, stacks):
    return lax.scan(lambda x, layer: (block(x, layer), None), x, stacks)[0]


def indexed(block, x, stacks):
    return functools.reduce(block, ([stack[i] for stack in stacks] for i in (2, 1)), x)


def beyond_the_stack(block, x, stacks):
    def body(i, x):
        return block(x, [lax.dynamic_index_in_dim(y, 5 * i - 4, keepdims=False) for y in stacks])

    return lax.fori_loop(0, 3, body, x)


def until_it_is_large(new):
    weights = new.weights(W, W)

    def body(state):
        y = total(state[0] @ weights)
        return (y * lax.rsqrt(mean_square(y))).astype(BF16), state[1] + mean_square(y)

    start = new(M, W, is_shared=True), jnp.zeros((M, 1))
    return lax.while_loop(lambda state: state[1].max() < 7, body, start)


def with_a_late_layer(new, x):
    return x @ lax.dynamic_index_in_dim(new.weights(4, W, N), x[0, :4].argmax(), keepdims=False)


case("a scan", stacked(scanned), "norm before after")
case("a scan for one token", stacked(scanned, 1), "norm before after", quick=True)
case("indexed layers", stacked(indexed), *["norm before after"] * 2)
case(
    "indexed layers for one token",
    stacked(indexed, 1),
    "norm before after activation",
    "norm before after",
)
case("layers beyond the stack", stacked(beyond_the_stack), "norm before after")
case("a loop that ends by its result", until_it_is_large, "norm before", quick=True)
case("a layer that the result picks", after_a_norm(with_a_late_layer), "norm", quick=True)


def transposed_product(new, x):
    return jnp.einsum("kn,mk->nm", new.weights(x.shape[-1], N), x)


def transposed_term(new):
    return rms_norm(new, total(transposed_product(new, new(N, K))))


def by_heads(new, x):
    order = "hmd" if len(x) == 1 else "mhd"
    return [jnp.einsum(f"mk,khd->{order}", x, new(W, heads, 8, depth=W)) for heads in (4, 2, 2)]


def from_heads(new):
    heads = (new(1, 4, 8) * new(1, 4, 8)).reshape(1, 32)
    return rms_norm(new, total(heads @ new(4, 8, W, depth=32).reshape(32, W)))


def with_gathered_weights(new):
    weights = lax.all_gather(new.weights(128, 128), "i", axis=1, tiled=True)
    return rms_norm(
        new, total(jnp.dot(new(8, 128), weights, preferred_element_type=F32).astype(BF16))
    )


def with_many_scales(new):
    x = dense(new, new(M, K), W)
    for _ in range(5):
        x *= (new(W) + new(W)) * (new(W) + new(W))
    return rms_norm(new, total(x))


def widened(new, x):
    """The norm needs the matmul's operand in float32 too."""
    x = (x * new(W)).astype(F32)
    return (x.T * new.weights(W, W).astype(F32)).sum(0), mean_square(x)


def widened_before(new, x):
    product, statistic = widened(new, x)
    return rms_norm(new, total(product)), statistic


def with_odd_layers(new, x):
    """The second layer does not start at a multiple of 16 bytes."""
    return x.reshape(-1, 10) @ new.weights(3, 10, 207)[1]


def with_a_returned_mask(new, x):
    return x > 0, rms_norm(new, jnp.where(x > 0, x, x / 8))


def along_columns(new, x):
    """In a square, only the numbers of the dimensions tell rows from columns."""
    wide = x.astype(F32)
    return x * new(N)[:, None] + new(N), wide.sum(0), x * wide.sum(1), wide.T.max(1)


def with_every_operation(new, x):
    """On rows. The machine lacks some of these, and the norm comes after them."""
    y = new(M, W)
    lacking = jnp.where(x < y, x, -y), y / x, jnp.tanh(x), x.astype(F32).max(-1)
    others = y - x, x - new(W), jnp.maximum(x, y), jnp.minimum(0.5, -x), x / new(M, 1, dtype=F32)
    return lacking, others, rms_norm(new, x)


def with_a_table(new, x):
    x = dense(new, x, 4 * N)
    tests = x < -1, x <= 0, x > 0.5, x >= 1, jnp.maximum(x, 0) == 0, jnp.minimum(x, 0.25) != x
    size = abs(x) + 1
    terms = jnp.tanh(x), jnp.exp(-size), lax.erf(x), jnp.sqrt(size), lax.rsqrt(size), x / size
    for test, term in zip(tests, terms, strict=True):
        x = jnp.where(test, x - term, x)
    return dense(new, x, N)


def with_scalars(*comparisons):
    def function(new, x):
        a, b = x.astype(F32).sum(-1, keepdims=True), new(len(x), 1, dtype=F32)
        pairs = (a, b), (jnp.maximum(a, b), b), (jnp.minimum(a, b), a)
        picks = [
            jnp.where(test(*pair), a, -b) for test, pair in zip(comparisons, pairs, strict=True)
        ]
        return picks, (a - b) / jnp.sqrt(a * a + 1)

    return function


def with_a_long_tail(new, x):
    return [x := x * new(W) + new(M, W) for _ in range(8)]


def with_many_live_values(new, x):
    powers = [x * (1 + i / 8) for i in range(1, 12)]
    return functools.reduce(jnp.maximum, powers) * functools.reduce(jnp.minimum, powers)


def with_a_late_residual(new):
    x = total(new(M, W))
    return rms_norm(new, x + dense(new, new(M, K), W))


def independent(new):
    return [rms_norm(new, total(new(M, W))) for _ in range(2)]


SQUARE = {"tokens": N, "width": N}
case("a transposed product", after_a_norm(transposed_product), "norm after")
case("a transposed square", after_a_norm(transposed_product, N), "norm after", quick=True)
case("a transposed square before", transposed_term, "norm", quick=True)
case("heads", after_a_norm(by_heads), "norm after")
case("heads for one token", after_a_norm(by_heads, 1), "norm after", quick=True)
case("from the heads of one token", from_heads, "norm before")
case("gathered weights", with_gathered_weights, "norm", least_bytes=4096, quick=True)
case("a widened operand", after_a_sum(widened, 1), "norm")
case("a widened operand before", after_a_sum(widened_before, 1), "norm", "norm")
case("many scales before", with_many_scales, "norm", reason="does not fit", quick=True)
case("columns of a square", after_a_sum(along_columns, **SQUARE), "norm", quick=True)
case("every operation", after_a_sum(with_every_operation), "norm", quick=True)
case("every operation in a table", after_a_norm(with_a_table), "norm after activation", quick=True)
case("scalars", after_a_sum(with_scalars(lax.gt, lax.le, lax.eq), 16), "norm", quick=True)
case("other scalars", after_a_sum(with_scalars(lax.lt, lax.ne, lax.ge), 16), "norm")
case("too many arrays", after_a_norm(with_a_long_tail), NORM, quick=True)
case("too many live values", after_a_norm(with_many_live_values), "norm")
case("independent sums", independent)
case("a maximum", lambda new: rms_norm(new, lax.pmax(new(M, W), "i")), quick=True)


def miss(name, function, *fused, reason, **fields):
    case(f"near miss: {name}", function, *fused, reason=reason, **fields)


def masked(new, x):
    return rms_norm(new, jnp.where(jnp.arange(W) < 30, x, 0))


def precisely(new, x):
    return jnp.dot(x.astype(F32), new.weights(W, N, dtype=F32), precision="highest")


miss("a late residual", with_a_late_residual, reason="can't take the add", quick=True)
miss("a mask", after_a_sum(masked), reason="can't take the select")
miss("a returned mask", after_a_sum(with_a_returned_mask), reason="no float")
miss("odd layers", after_a_norm(with_odd_layers), "norm", reason="multiples of 8")
miss("a sine", after_a_sum(lambda new, x: rms_norm(new, jnp.sin(x))), reason="take the sine")
miss("an odd width", after_a_sum(rms_norm, width=36), reason="multiple of 8", quick=True)
miss("odd columns", after_a_norm(lambda new, x: dense(new, x, 12)), "norm", reason="multiples of 8")
miss("float32 weights", after_a_norm(precisely), "norm", reason="not both bfloat16")
miss("scaled weights", layer(dense=dequantizing), NORM, NORM, reason="weights are computed")
miss(
    "transposed weights",
    after_a_norm(lambda new, x: x @ new.weights(W, W).T),
    "norm",
    reason="transposed operand",
    quick=True,
)


def gpt2_block(tokens, dtype):
    """The example's arithmetic, with the sums that XLA's partitioner adds."""
    sys.path.insert(0, str(Path(__file__).parents[2] / "examples"))
    import gpt2_model

    class Whole(gpt2_model.Rank):
        def embed(self, tokens):
            return self.weights["embedded"]

        def row_parallel(self, name, x):
            return x @ self.weights[f"{name}.weight"] + self.weights[f"{name}.bias"]

    shape = gpt2_model.Shape(layers=2, width=32, heads=4, context=8, vocabulary=16)
    layout = gpt2_model.layout(shape) | {"embedded": ((tokens, shape.width), P())}

    def function(*arrays):
        caches = [(jnp.zeros((8, 4, 8), dtype),) * 2] * shape.layers
        model = Whole(shape, None, dict(zip(layout, arrays, strict=True)))
        with jax.default_matmul_precision("float32" if dtype == F32 else "default"):
            return model(np.arange(tokens), 0, caches)[0]

    return Step(
        function,
        [Input(*x, dtype) for x in layout.values()],
        P(None, gpt2_model.AXIS),
        is_manual=False,
        axes={gpt2_model.AXIS: 2},
        depths=tuple(lengths[0] * (".c_" in x) for x, (lengths, _) in layout.items()),
    )


for count in (1, 5):
    for dtype, words in {BF16: (*LAYER, FIRST, "residual norm before"), F32: (NORM,) * 4}.items():
        program, is_quick = functools.partial(gpt2_block, count, dtype), (count, dtype) == (5, BF16)
        CASES[f"GPT-2 for {count} in {dtype.__name__}"] = Case(
            program, words, "", is_quick, dtype == F32
        )
