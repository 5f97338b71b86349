// Which items of the schedule a cluster computes. They go round-robin, unless the GEMM has a
// counter to claim them from. A cluster that starts late then leaves its share to the others.
#pragma once

#include <cute/arch/cluster_sm90.hpp>

#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu::sm90 {

// The loading warp of each block has one, and all its threads call Next together.
class Items {
 public:
  // The cluster's latest claims. The block that claims is at most one item for each stage of the
  // pipeline ahead of the other.
  struct Ring {
    static constexpr int kLength = 16;

    // Before the cluster's first barrier.
    __device__ void Clear() {
      if (threadIdx.x < kLength) items[threadIdx.x] = -1;
    }

    volatile int items[kLength];
  };

  __device__ Items(uint32_t* claims, Ring& ring) : claims_(claims), ring_(ring) {}

  // They only grow, and go on beyond the schedule's end.
  __device__ int Next() {
    item_ = claims_ ? Claimed() : blockIdx.x / 2 + taken_ * (gridDim.x / 2);
    ++taken_;
    return item_;
  }

 private:
  __device__ int Claimed() const {
    volatile int* slot = ring_.items + taken_ % Ring::kLength;
    if (blockIdx.x % 2 == 0 && threadIdx.x == 0) {
      const int claim = atomicAdd(claims_, 1);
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

  uint32_t* const claims_;
  Ring& ring_;
  int item_ = -1;
  uint32_t taken_ = 0;
};

}  // namespace jaxreduce::gpu::sm90
