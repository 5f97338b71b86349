// The scales of an FP8 GEMM. `row` and `column` are where a warp's 16 rows of a tile begin.
#pragma once

#include <cute/tensor.hpp>

#include "gpu/gemm/gemm.h"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu::sm90 {

// Before the main loop, so that the epilogue need not wait for them.
template <int kRows, int kColumns>
__device__ void PrefetchScales(const GemmArgs& args, int row, int column) {
  const int lane = threadIdx.x % 32;
  if (lane * 8 < kColumns) Prefetch(args.column_scales + min(column + lane * 8, args.n - 1));
  JR_UNROLL for (int part = 0; part < kRows; part += 128) {
    Prefetch(args.row_scales + min(row + part + lane % 16, args.m - 1));
  }
}

// A sum times a huge row scale could overflow, although a small column scale would bring it back.
// This takes a power of two out of such a scale, to be applied last, which changes no rounding.
__device__ inline float Defer(float& row_scale) {
  const bool is_huge = row_scale > 0x1p64f;
  row_scale *= is_huge ? 0x1p-64f : 1;
  return is_huge ? 0x1p64f : 1;
}

// Of every 8 columns, a thread has two in one row, and the same two 8 rows below.
template <class Sums>
__device__ void ApplyScales(const GemmArgs& args, Sums& sums, int row, int column) {
  constexpr int kSums = decltype(cute::size(sums))::value;
  const int lane = threadIdx.x % 32;
  float upper = __ldg(args.row_scales + min(row + lane / 4, args.m - 1));
  float lower = __ldg(args.row_scales + min(row + lane / 4 + 8, args.m - 1));
  const float upper_last = Defer(upper), lower_last = Defer(lower);
  JR_UNROLL for (int i = 0; i < kSums; i += 4) {
    const int first = min(column + 2 * i + lane % 4 * 2, args.n - 2);
    const float2 pair = __ldg(reinterpret_cast<const float2*>(args.column_scales + first));
    sums(i) = sums(i) * upper * pair.x;
    sums(i + 1) = sums(i + 1) * upper * pair.y;
    sums(i + 2) = sums(i + 2) * lower * pair.x;
    sums(i + 3) = sums(i + 3) * lower * pair.y;
  }
  if (upper_last != 1 || lower_last != 1) [[unlikely]] {
    JR_UNROLL for (int i = 0; i < kSums; ++i) sums(i) *= i % 4 < 2 ? upper_last : lower_last;
  }
}

}  // namespace jaxreduce::gpu::sm90
