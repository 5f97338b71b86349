// Memory of our own. XLA's buffers move between runs, and peers never touch them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "platform/check.h"

namespace jaxreduce::gpu {

enum class Placement { kDevice, kPinnedHost };

struct Free {
  Placement placement;

  void operator()(std::byte* memory) const {
    placement == Placement::kDevice ? cudaFree(memory) : cudaFreeHost(memory);
  }
};

using Memory = std::unique_ptr<std::byte, Free>;

// Sets every byte, and waits until that is done.
inline void Fill(void* memory, int value, int64_t bytes) {
  Check(cudaMemsetAsync(memory, value, bytes, cudaStreamPerThread), "can't clear memory");
  Check(cudaStreamSynchronize(cudaStreamPerThread), "can't clear memory");
}

// Zeroed memory that kernels can address, on the current GPU or in the host's RAM.
inline Memory Allocate(int64_t bytes, Placement placement, const char* purpose) {
  const bool device = placement == Placement::kDevice;
  void* address = nullptr;
  Check(device ? cudaMalloc(&address, bytes)
               : cudaHostAlloc(&address, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "can't allocate ", bytes, " bytes for ", purpose);
  Memory memory(static_cast<std::byte*>(address), Free{placement});
  Fill(address, 0, bytes);
  return memory;
}

}  // namespace jaxreduce::gpu
