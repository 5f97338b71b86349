// From a warp group's sums to C: rounded, staged in shared memory, and stored by TMA, which clips
// at C's edges and lets the warps go on to their next tile.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gpu/gemm/sm90/tile.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu::sm90 {

// With kTransposed, the rows in memory are the columns of C.
template <bool kTransposed, int kBuffers>
class Epilogue {
 public:
  static constexpr int kPatchBytes = 4096;  // a patch is stored at once

  struct alignas(1024) Staging {
    std::byte patches[2][kBuffers][kPatchBytes];
  };

  static constexpr Box Patch(int value_bytes) {
    const int n = kPatchBytes / kWgmmaM / value_bytes;
    return kTransposed ? Box{n, kWgmmaM, value_bytes} : Box{kWgmmaM, n, value_bytes};
  }

  __device__ explicit Epilogue(Staging& staging) : staging_(staging) {}

  // The warp group's 64 rows, which begin `offset` rows into the tile.
  template <class Format, bool kInterleaved, int kSums>
  __device__ void Store(const float (&sums)[kSums], const Tile& tile, int offset) {
    constexpr Box kPatch = Patch(sizeof(typename Format::Bits));
    constexpr int kColumns = kTransposed ? kPatch.rows : kPatch.columns;
    JR_UNROLL for (int column = 0; column < 2 * kSums; column += kColumns) {
      if (column >= tile.n.length) break;
      const int buffer = next_++ % kBuffers;
      std::byte* patch = staging_.patches[group_][buffer];
      if constexpr (kPatch.value_bytes == 2 && !kInterleaved) {
        StageMatrices<Format>(sums + column / 2, patch);
      } else {
        StageValues<Format, kInterleaved>(sums + column / 2, patch);
      }
      cute::tma_store_fence();
      if (Stores(next_ % kBuffers)) cute::tma_store_wait<0>();  // so the barrier frees that one
      cutlass::arch::NamedBarrier::sync(kWarpGroup, group_);
      if (Stores(buffer)) {
        const int m = tile.m.first + offset, n = tile.n.first + column;
        tile.c.Store(kPatch, kTransposed ? int2{m, n} : int2{n, m}, patch);
        cute::tma_store_arrive();
      }
    }
  }

  // After a barrier that follows this, ordinary loads see the warp group's stores.
  __device__ void Drain() const {
    if (threadIdx.x % 32 == 0)
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    __syncwarp();
  }

 private:
  // Each buffer is stored by the first thread of another warp.
  __device__ static bool Stores(int buffer) { return threadIdx.x % kWarpGroup == 32 * buffer; }

  // Each instruction stores a warp's 16 x 16 values as four matrices of 8 x 8.
  template <class Format>
  __device__ static void StageMatrices(const float* sums, std::byte* patch) {
    const int lane = threadIdx.x % 32;
    JR_UNROLL for (int half = 0; half < 2; ++half) {
      const int m = threadIdx.x / 32 % 4 * 16 + (lane & 8), n = half * 16 + lane / 16 * 8;
      const int offset =
          Patch(2).Offset((kTransposed ? n : m) + lane % 8, 2 * (kTransposed ? m : n));
      using Copy =
          std::conditional_t<kTransposed, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
      const Vector v = Round<Format>(sums + half * 8);
      Copy::copy(v.x, v.y, v.z, v.w, *reinterpret_cast<cute::uint128_t*>(patch + offset));
    }
  }

  template <class Format, bool kInterleaved>
  __device__ static void StageValues(const float* sums, std::byte* patch) {
    static_assert(kTransposed);
    using Bits = typename Format::Bits;
    constexpr Box kPatch = Patch(sizeof(Bits));
    JR_UNROLL for (int i = 0; i < kPatch.rows / 2; ++i) {
      const int offset = kPatch.Offset(ColumnOfSum(i), RowOfSum<kInterleaved>(i) * sizeof(Bits));
      *reinterpret_cast<Bits*>(patch + offset) = Format::Round(sums[i]);
    }
  }

  Staging& staging_;
  const int group_ = ConsumerGroup();
  uint32_t next_ = 0;
};

}  // namespace jaxreduce::gpu::sm90
