#pragma once

#include "gpu/gemm/gemm.h"
#include "platform/intrinsics.cuh"

namespace jaxreduce::gpu {

// Waits for the signals of the chunks first, first + step, ... up to last. False if one is late.
__device__ inline bool AwaitChunks(const sm90::Signals& signals, int first, int last, int step) {
  uint64_t start = 0;
  for (int chunk = first; chunk <= last; chunk += step) {
    const SystemAtomic<uint32_t> signal(const_cast<uint32_t&>(signals.raised[chunk]));
    while (signal.load(kAcquire) == 0) {
      const uint64_t now = Nanoseconds();
      if (start == 0 || now < start) start = now;
      if (now - start >= signals.timeout_ns) {
        SystemAtomic<uint32_t>(*signals.late_chunk).store(chunk + 1);
        return false;
      }
    }
  }
  return true;
}

}  // namespace jaxreduce::gpu
