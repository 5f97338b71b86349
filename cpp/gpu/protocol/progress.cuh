// The device's side of progress.h. These signals stay within one GPU.
#pragma once

#include <cuda/atomic>

#include "gpu/protocol/progress.h"

namespace jaxreduce::gpu {

inline constexpr uint32_t kAllFinished = ~0u;

__device__ inline auto Count(const Progress& progress, int i) {
  return cuda::atomic_ref<uint32_t, cuda::thread_scope_device>(progress.counts[i]);
}

// By all threads of each producer block, first of all. One of them passes the count it keeps.
__device__ inline void BeginProducing(const Progress& progress, bool keeps_count, int i) {
  if (keeps_count) {
    Count(progress, i).store(0, cuda::memory_order_relaxed);
    __threadfence();
  }
  __syncthreads();
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// Whatever follows the consumer in the stream must follow the producer too.
__device__ inline void EndConsuming() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// Waits until the first `items` are finished. `threads` threads share the polling and must
// synchronize afterwards. It needs no deadline: the producer runs, and all its waits have one.
__device__ inline void AwaitItems(const Progress& progress, int64_t items, int thread,
                                  int threads) {
  for (int i = thread; i < progress.workers * progress.counts_per_worker; i += threads) {
    const int worker = i / progress.counts_per_worker;
    const uint32_t needed = (items - worker + progress.workers - 1) / progress.workers;
    while (Count(progress, i).load(cuda::memory_order_acquire) < needed) __nanosleep(100);
  }
}

}  // namespace jaxreduce::gpu
