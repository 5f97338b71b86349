// The device's side of progress.h. These signals stay within one GPU.
#pragma once

#include "gpu/protocol/progress.h"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu {

inline constexpr uint32_t kAllFinished = ~0u;

__device__ inline auto Count(const Progress& progress, int i) {
  return DeviceAtomic<uint32_t>(progress.counts[i]);
}

// All threads of a producer block call this first. The thread that keeps count i passes true.
__device__ inline void BeginProducing(const Progress& progress, bool keeps_count, int i) {
  if (keeps_count) {
    Count(progress, i).store(0, kRelaxed);
    __threadfence();
  }
  __syncthreads();
  AllowNextKernel();
}

// Whatever follows the consumer in the stream must follow the producer too.
__device__ inline void EndConsuming() { AwaitPreviousKernel(); }

// Waits until the first `items` are finished. `threads` threads share the polling and must
// synchronize afterwards. It needs no timeout, because each of the producer's waits has one.
__device__ inline void AwaitItems(const Progress& progress, int64_t items, int thread,
                                  int threads) {
  for (int i = thread; i < progress.workers; i += threads) {
    while (Count(progress, i).load(kAcquire) < items) Sleep(100);
  }
}

}  // namespace jaxreduce::gpu
