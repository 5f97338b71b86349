// The scales of an FP8 GEMM: one for each token, and one for each column of the weights.
#pragma once

#include "gpu/gemm/sm90/tile.cuh"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu::sm90 {

// With kTransposed, the tokens lie along n.
template <bool kTransposed>
struct Scales {
  const float* of_m;
  const float* of_n;

  // Before the main loop, so that the epilogue need not wait for them. For all that multiply.
  __device__ void Prefetch(const Tile& tile) const {
    const int i = threadIdx.x - kWarpGroup;
    if (i < tile.m.length) gpu::Prefetch(of_m + tile.m.first + i);
    if (i < tile.n.length) gpu::Prefetch(of_n + tile.n.first + i);
  }

  // To a warp group's 64 rows, which begin `offset` rows into the tile.
  template <int kSums>
  __device__ void Apply(float (&sums)[kSums], const Tile& tile, int offset) const {
    const float rows[] = {At(of_m, tile.m, offset + RowOfSum(0)),
                          At(of_m, tile.m, offset + RowOfSum(2))};
    JR_UNROLL for (int i = 0; i < kSums / 2; ++i) {
      const int upper = i / 2 * 4 + i % 2;
      const float column = At(of_n, tile.n, ColumnOfSum(upper));
      JR_UNROLL for (int row = 0; row < 2; ++row) {
        float& sum = sums[upper + 2 * row];
        sum = kTransposed ? Scaled(sum, column, rows[row]) : Scaled(sum, rows[row], column);
      }
    }
  }

 private:
  __device__ static float At(const float* scales, Span span, int i) {
    return __ldg(scales + span.first + min(i, span.length - 1));
  }

  // A sum times a huge token's scale could overflow, although a small column's would bring it back.
  // This takes a power of two out of such a scale and applies it last, which changes no rounding.
  __device__ static float Scaled(float sum, float token, float column) {
    const bool is_huge = token > 0x1p64f;
    return sum * (is_huge ? token * 0x1p-64f : token) * column * (is_huge ? 0x1p64f : 1);
  }
};

}  // namespace jaxreduce::gpu::sm90
