#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <span>
#include <thread>

#include "runtime/failure.h"

namespace jaxreduce::cpu {

// Returns once no signal is zero. It may block, because the producer is not one of XLA's threads.
inline void AwaitChunks(std::span<uint32_t> signals, std::chrono::nanoseconds timeout) {
  const auto deadline = std::chrono::steady_clock::now() + timeout;
  for (size_t chunk = 0; chunk < signals.size(); ++chunk) {
    while (std::atomic_ref(signals[chunk]).load(std::memory_order_acquire) == 0) {
      if (std::chrono::steady_clock::now() > deadline) throw DescribeLateChunk(chunk);
      std::this_thread::sleep_for(std::chrono::microseconds(50));
    }
  }
}

}  // namespace jaxreduce::cpu
