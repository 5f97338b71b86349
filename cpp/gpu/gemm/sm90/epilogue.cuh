// From a warp's accumulators to D: rounded, staged in shared memory, and stored by TMA, which clips
// at D's edges and lets the warp go on to its next tile.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/tensor.hpp>

#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu::sm90 {

template <class Format, int kBuffers>
class Epilogue {
 public:
  static constexpr int kRows = 16, kColumns = 32;  // of a patch, which is stored at once

  struct alignas(1024) Staging {
    cute::uint128_t patches[kBuffers][kRows * 4];
  };

  static auto Describe(void* d, int m, int n) {
    using namespace cute;
    const auto matrix =
        make_tensor(static_cast<uint16_t*>(d), make_shape(m, n), make_stride(int64_t{n}, _1{}));
    const auto patch =
        tile_to_shape(GMMA::Layout_K_SW64_Atom<uint16_t>{}, Shape<Int<kRows>, Int<kColumns>>{});
    return *make_tma_copy(SM90_TMA_STORE{}, matrix, patch).get_tma_descriptor();
  }

  __device__ Epilogue(const cute::TmaDescriptor& d, Staging& staging) : d_(d), staging_(staging) {}

  // `sums` is a thread's part of 16 rows, as wgmma leaves it: 8 values for each 16 columns.
  template <class Sums>
  __device__ void Store(const Sums& sums, int row, int column, bool poisoned) {
    constexpr int kPatches = decltype(cute::size(sums))::value / 16;
    JR_UNROLL for (int patch = 0; patch < kPatches; ++patch) {
      cute::uint128_t* buffer = staging_.patches[next_++ % kBuffers];
      if (lane_ == 0) cute::tma_store_wait<kBuffers - 1>();
      __syncwarp();
      JR_UNROLL for (int half = 0; half < 2; ++half) {
        float values[8];
        JR_UNROLL for (int i = 0; i < 8; ++i) values[i] = sums(patch * 16 + half * 8 + i);
        const Vector v = poisoned ? Vector{~0u, ~0u, ~0u, ~0u} : Round<Format>(values);
        const int r = lane_ % kRows, vector = half * 2 + lane_ / kRows;
        cute::SM90_U32x4_STSM_N::copy(v.x, v.y, v.z, v.w, buffer[r * 4 + (vector ^ (r >> 1 & 3))]);
      }
      cute::tma_store_fence();
      __syncwarp();
      if (lane_ == 0) {
        cute::SM90_TMA_STORE_2D::copy(&d_, buffer, column + patch * kColumns, row);
        cute::tma_store_arrive();
      }
    }
  }

  // Waits until this warp's stores are in memory, where ordinary loads see them.
  __device__ void Drain() const {
    if (lane_ == 0)
      asm volatile("cp.async.bulk.wait_group 0; fence.proxy.async.global;" ::: "memory");
    __syncwarp();
  }

 private:
  const cute::TmaDescriptor& d_;
  Staging& staging_;
  const int lane_ = threadIdx.x % 32;
  uint32_t next_ = 0;
};

}  // namespace jaxreduce::gpu::sm90
