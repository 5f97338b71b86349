// Whether other GPUs can touch memory that jaxreduce did not allocate.
#pragma once

#include <bitset>
#include <cstdint>
#include <optional>

namespace jaxreduce::gpu {

using GpuSet = std::bitset<64>;

// It may be used while a stream is being captured.
class Reach {
 public:
  // Peer access must be enabled between these GPUs.
  explicit Reach(GpuSet gpus) : gpus_(gpus) {}

  // Whether the kernels of all those GPUs can read and write at this address. Managed memory does
  // not count, because its pages would move to whichever GPU touched them last.
  bool Includes(const void* address);

 private:
  GpuSet gpus_;
  std::optional<uint64_t> included_;  // the last such allocation; XLA's buffers mostly share one
};

}  // namespace jaxreduce::gpu
