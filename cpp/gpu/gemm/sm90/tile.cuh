// A block's unit of work: C[m, n] = sum over k of A[m, k] B[n, k], as wgmma names the dimensions.
// The two blocks of a cluster have tiles that differ only in m, and share B.
#pragma once

#include "gpu/gemm/sm90/matrix.cuh"

namespace jaxreduce::gpu::sm90 {

inline constexpr int kWarpGroup = 128, kConsumers = 2 * kWarpGroup;  // threads
inline constexpr int kWgmmaM = 64;                                   // of one instruction
inline constexpr int kStepK = 64;                                    // of one stage of the pipeline

struct Span {
  int first, length;
};

struct Tile {
  Span m, n, k;  // if k is empty, the tile is zero and nothing is read
  Part a, b, c;
  uint32_t item;  // of the schedule
  bool poisoned;  // an input never came, so the tile is NaN
};

// Of the two warp groups that multiply. The shuffle shows the compiler that a warp agrees on it.
__device__ inline int ConsumerGroup() { return __shfl_sync(~0u, threadIdx.x / kWarpGroup, 0) - 1; }

// In each 64 rows of C, a thread has 4 sums of every 8 columns: two neighbours in one row, and the
// same two in another. These give the place of its i-th sum.
template <bool kInterleaved = false>
__device__ int RowOfSum(int i) {
  const int quad = threadIdx.x % 32 / 4, which = i / 2 % 2;
  return threadIdx.x / 32 % 4 * 16 + (kInterleaved ? 2 * quad + which : quad + 8 * which);
}

__device__ inline int ColumnOfSum(int i) { return i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2; }

}  // namespace jaxreduce::gpu::sm90
