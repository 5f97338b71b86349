// A ring of stages in shared memory, which one thread fills by TMA and the multiplying warps empty.
// Each block of a cluster also loads into the other, so a stage is free once both have released it.
#pragma once

#include <cutlass/arch/barrier.h>

#include "gpu/gemm/sm90/tile.cuh"

namespace jaxreduce::gpu::sm90 {

class Pipeline {
 public:
  static constexpr int kMostStages = 12;

  struct Control {
    // Before the cluster's first barrier.
    __device__ void Initialize() {
      if (threadIdx.x >= kMostStages) return;
      full[threadIdx.x].init(1);
      empty[threadIdx.x].init(2 * kConsumers / 32);
      cutlass::arch::fence_barrier_init();
    }

    cutlass::arch::ClusterTransactionBarrier full[kMostStages];
    cutlass::arch::ClusterBarrier empty[kMostStages];
    Tile tiles[kMostStages];  // valid in a tile's first stage
  };

  __device__ Pipeline(Control& control, std::byte* memory, int bytes, int stage_bytes)
      : control_(control),
        memory_(memory),
        stage_bytes_(stage_bytes),
        stages_(min(bytes / stage_bytes, kMostStages)) {}

  __device__ int stage() const { return stage_; }
  __device__ Tile& tile() const { return control_.tiles[stage_]; }
  __device__ std::byte* data() const { return memory_ + stage_ * stage_bytes_; }

  __device__ void Advance() {
    if (++stage_ == stages_) stage_ = 0, phase_ ^= 1;
  }

  __device__ void AwaitFree() const { control_.empty[stage_].wait(phase_ ^ 1); }

  // The stage is full once loads of that many bytes have counted at the returned barrier.
  __device__ uint64_t* Expect(int bytes) const {
    control_.full[stage_].arrive_and_expect_tx(bytes);
    return reinterpret_cast<uint64_t*>(control_.full + stage_);
  }

  // A block must not end while the other can still release its stages.
  __device__ void AwaitAllReleases() {
    for (int i = 0; i < stages_; ++i, Advance()) AwaitFree();
  }

  __device__ void AwaitFull() const { control_.full[stage_].wait(phase_); }

  // For all threads of a warp.
  __device__ void Release(int stage) const {
    __syncwarp();
    control_.empty[stage].arrive(threadIdx.x % 32, threadIdx.x % 32 < 2);
  }

 private:
  Control& control_;
  std::byte* const memory_;
  const int stage_bytes_, stages_;
  int stage_ = 0, phase_ = 0;
};

}  // namespace jaxreduce::gpu::sm90
