// Which items of the schedule a cluster computes. They go round-robin, unless the GEMM has a
// counter to claim them from. A cluster that starts late then leaves its share to the others.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "gpu/gemm/gemm.h"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu::sm90 {

// Every warp that loads or multiplies has its own, and all its threads call Next together.
class Items {
 public:
  // The cluster's latest claims. The warp that claims also loads, so it is at most one item for
  // each stage of the pipeline ahead of the cluster's slowest warp.
  struct Ring {
    static constexpr int kLength = 16;

    // Before the cluster's first barrier.
    __device__ void Clear() {
      if (threadIdx.x < kLength) items[threadIdx.x] = -1;
    }

    volatile int items[kLength];
  };

  __device__ Items(const Gemm& gemm, Ring& ring) : gemm_(gemm), ring_(ring) {}

  // False if there is none left.
  __device__ bool Next() {
    item_ = gemm_.claims ? Claimed() : blockIdx.x / 2 + taken_ * gemm_.clusters;
    ++taken_;
    return item_ < gemm_.scheduler.items();
  }

  __device__ int index() const { return item_; }
  __device__ TileScheduler::Tile tile() const { return gemm_.scheduler.At(item_, blockIdx.x % 2); }

 private:
  __device__ int Claimed() const {
    volatile int* slot = ring_.items + taken_ % Ring::kLength;
    if (blockIdx.x % 2 == 0 && threadIdx.x == 0) {
      const int claim = atomicAdd(gemm_.claims, 1);
      const uint32_t address = cute::cast_smem_ptr_to_uint(const_cast<int*>(slot));
      JR_UNROLL for (int block = 0; block < 2; ++block) {
        asm volatile("st.relaxed.cluster.shared::cluster.b32 [%0], %1;"
                     :
                     : "r"(cute::set_block_rank(address, block)), "r"(claim)
                     : "memory");
      }
    }
    __syncwarp();
    // Claims only grow, so a new one is its own flag.
    int claim;
    do {
      claim = __shfl_sync(~0u, *slot, 0);
    } while (claim <= item_);
    return claim;
  }

  const Gemm& gemm_;
  Ring& ring_;
  int item_ = -1;
  uint32_t taken_ = 0;
};

}  // namespace jaxreduce::gpu::sm90
