"""The numeric contract, in NumPy. Inputs are stacked: `xs[r]` is what rank r holds."""

import ml_dtypes
import numpy as np
from formats import FORMATS


def total(xs):
    """The sum before its one rounding."""
    is_narrow_float = xs.dtype.itemsize < 4 and xs.dtype.kind not in "iu"
    wide = np.float32 if is_narrow_float else xs.dtype
    with np.errstate(all="ignore"):
        result = xs[0].astype(wide)
        for x in xs[1:]:
            result = result + x.astype(wide)
    return result


def psum(xs):
    with np.errstate(all="ignore"):
        return total(xs).astype(xs.dtype)


def pmean(xs):
    if xs.dtype.kind == "c":  # part by part
        return pmean(xs[..., None].view(xs.real.dtype)).view(xs.dtype)[..., 0]
    with np.errstate(all="ignore"):
        return (total(xs) / np.float32(len(xs))).astype(xs.dtype)


def in_groups(reduce, xs, groups):
    """What each rank gets when `reduce` runs in each group of ranks."""
    results = {rank: reduce(xs[list(group)]) for group in groups for rank in group}
    return np.stack([results[rank] for rank in range(len(xs))])


def in_blocks(rows, codec):
    block = FORMATS[codec].block
    padded = np.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, -rows.shape[-1] % block)])
    return padded.reshape(*rows.shape[:-1], -1, block)


def _round_trip(blocks, codec, dtype):
    largest = np.float32(ml_dtypes.finfo(dtype).max)
    levels, step, _ = FORMATS[codec].encode(blocks)
    with np.errstate(all="ignore"):
        return np.clip(levels * step, -largest, largest) + 0


def compressed_psum(xs, codec, divisor=1, quantizations=2):
    levels, step, _ = FORMATS[codec].encode(in_blocks(xs.reshape(len(xs), -1), codec))
    with np.errstate(all="ignore"):
        # A sixteenth leaves room for a sum beyond float32's range.
        step, limit = step / 16, np.float32(ml_dtypes.finfo(xs.dtype).max) / 16
        sums = (total(levels * step) + 0) / np.float32(divisor)
        overflow = abs(sums) - limit > total(abs(step)) * np.float32(FORMATS[codec].worst_error)
        sums = np.where(overflow, sums * np.inf, np.clip(sums, -limit, limit)) * 16
        if quantizations == 2:
            sums = _round_trip(sums, codec, xs.dtype)
        return sums.astype(xs.dtype).ravel()[: xs[0].size].reshape(xs.shape[1:])


def compressed_psum_scatter(xs, codec):
    """`xs[r, p]` is rank r's chunk for rank p."""
    return np.stack([compressed_psum(xs[:, p], codec, quantizations=1) for p in range(len(xs))])


E4M3FN, E4M3FNUZ = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e4m3fnuz


def quantize_fp8(x, scale=None, axis=None, max_amax=np.inf, dtype=E4M3FN):
    top = np.float32(448 if dtype == E4M3FN else 224)
    with np.errstate(all="ignore"):
        x = x.astype(np.float32)
        if scale is None:
            amax = np.max(abs(x), axis, keepdims=axis is not None, initial=0, where=~np.isnan(x))
            is_zero_token = (amax == 0) & (axis is not None)
            floor = np.where(is_zero_token, 1 / (top * 512), np.finfo(np.float32).tiny)
            scale = np.maximum(np.minimum(amax, np.float32(max_amax)) / top, floor)
        scale = np.asarray(scale, np.float32)
        scaled = x * (1 / scale) if axis is None else x / scale
        return np.where(np.isnan(scaled), np.nan, np.clip(scaled, -top, top)).astype(dtype), scale


def rms_norm(sums, residual, weight, eps=1e-6, fp8=False):
    """What psum_rms_norm returns, from the result of psum."""
    width = sums.shape[-1]
    with np.errstate(all="ignore"):
        totals = (sums.astype(np.float32) + residual.astype(np.float32)).astype(sums.dtype)
        wide = totals.astype(np.float32)
        squares = np.zeros((*wide.shape[:-1], 2 ** width.bit_length()), np.float32)
        squares[..., :width] = wide * wide
        while squares.shape[-1] > 1:
            squares = squares[..., ::2] + squares[..., 1::2]
        inverse = (1 / np.sqrt(squares.astype(np.float64) / width + eps)).astype(np.float32)
        normed = (wide * inverse * weight.astype(np.float32)).astype(sums.dtype)
    return (quantize_fp8(normed, axis=-1) if fp8 else normed), totals


def extremum(xs, largest):
    """NaN wins, and -0 is less than +0."""
    if xs.dtype.kind in "iub":
        return xs.max(0) if largest else xs.min(0)
    with np.errstate(invalid="ignore"):
        wide = xs.astype(np.float64)
    wide = wide if largest else -wide
    keys = np.copysign(1, wide), wide  # the last decides first, and NaN sorts last
    return np.take_along_axis(xs, np.lexsort(keys, 0)[-1:], 0)[0]


def decoded(rows, compression):
    """What a gather or an exchange delivers of rows, which lie along the last dimension."""
    if compression not in FORMATS:
        return rows
    values = _round_trip(in_blocks(rows, compression), compression, rows.dtype)
    return values.reshape(*rows.shape[:-1], -1)[..., : rows.shape[-1]].astype(rows.dtype)


def ppermute(xs, perm):
    ys = np.zeros_like(xs)
    for source, target in perm:
        ys[target] = xs[source]
    return ys


def ragged_all_to_all(operands, outputs, input_offsets, send_sizes, output_offsets, recv_sizes):
    results, slices = outputs.copy(), send_sizes.shape[1] // len(operands)
    for sender, entry in np.argwhere(send_sizes):
        start, size = input_offsets[sender, entry], send_sizes[sender, entry]
        rows = output_offsets[sender, entry] + np.arange(size)
        results[entry // slices, rows] = operands[sender, start : start + size]
    return results


def moe_rows(experts, num_experts, capacity):
    """For each rank: the (rank, token, choice) of each of its rows, and how many it dropped."""
    on_a_rank = np.arange(num_experts).reshape(len(experts), -1)
    wanted = [np.concatenate([np.argwhere(experts == e) for e in own]) for own in on_a_rank]
    return [(rows[:capacity], len(rows[capacity:])) for rows in wanted]


def moe_dispatch(xs, experts, num_experts, capacity):
    """The tokens, the group sizes and the counts of dropped ones."""
    tokens = np.zeros((len(xs), capacity, xs.shape[-1]), xs.dtype)
    sizes, dropped = np.zeros(num_experts, np.int32), np.zeros(len(xs), np.int32)
    for rank, (rows, lost) in enumerate(moe_rows(experts, num_experts, capacity)):
        dropped[rank] = lost
        tokens[rank, : len(rows)] = xs[rows[:, 0], rows[:, 1]]
        np.add.at(sizes, experts[tuple(rows.T)], 1)
    return tokens, sizes.reshape(len(xs), -1), dropped


def moe_combine(outputs, weights, experts, num_experts):
    terms = np.zeros((*experts.shape, outputs.shape[-1]), np.float32)
    for own, (rows, _) in zip(
        outputs, moe_rows(experts, num_experts, outputs.shape[1]), strict=True
    ):
        terms[tuple(rows.T)] = own[: len(rows)].astype(np.float32) * weights[tuple(rows.T)][:, None]
    return (total(np.moveaxis(terms, 2, 0)) + 0).astype(outputs.dtype)


def group_rows(sizes, m):
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), m)
    return [slice(start, end) for start, end in zip([0, *ends], ends, strict=False)]


def ragged_dot(lhs, rhs, sizes):
    """In float64, as are its gradients below."""
    result = np.zeros((len(lhs), rhs.shape[2]))
    for rows, weights in zip(group_rows(sizes, len(lhs)), rhs, strict=True):
        result[rows] = lhs[rows].astype(float) @ weights.astype(float)
    return result


def ragged_dot_gradients(lhs, rhs, sizes, cotangent):
    groups = group_rows(sizes, len(lhs))
    of_rhs = [lhs[rows].astype(float).T @ cotangent[rows].astype(float) for rows in groups]
    return ragged_dot(cotangent, rhs.swapaxes(1, 2), sizes), np.stack(of_rhs)
