// Host memory that the GPUs of several processes can address.
//
// It is System V shared memory, which is marked for removal as soon as it exists. So it takes no
// room in /dev/shm, only its owner's user can attach it, and it ends with its last process.
#pragma once

#include <cstddef>
#include <cstdint>

#include "platform/memory.h"

namespace jaxreduce::gpu {

struct HostHandle {
  int64_t segment;
  int64_t bytes;
  uint64_t nonce;  // in another IPC namespace, the same number is another segment
};

// Zeroed and pinned, on the current GPU's NUMA node if that has room.
Memory AllocateHostMemory(int64_t bytes);

HostHandle HandleOf(const std::byte* host_memory);

// The same memory in another process, pinned there too. DetachHostMemory waits for running kernels.
std::byte* AttachHostMemory(const HostHandle& handle);
void DetachHostMemory(std::byte* attached);

}  // namespace jaxreduce::gpu
