// The process's communicators: one for each transport and list of devices. A communicator is in use
// while a compiled program holds it. Only DropCommunicator frees one, never a thread of XLA.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

using CommunicatorKey = std::pair<std::string, Devices>;  // the transport's name, and the ranks

// Creates a communicator of this process's devices on first use. A shared one must exist already.
std::shared_ptr<Communicator> OpenCommunicator(const CommunicatorKey& key);

// Creates a communicator that spans processes. All of them must pass the same `share`.
void AddSharedCommunicator(const CommunicatorKey& key, GpuShare share);

struct CommunicatorState {
  CommunicatorKey key;
  bool in_use;
  int64_t bytes;  // of this process's workspaces
};

std::vector<CommunicatorState> ListCommunicators();

// Waits for the GPUs' running kernels and frees the communicator, unless it is in use.
void DropCommunicator(const CommunicatorKey& key);

void ThrowIfAnyGroupFailed();

}  // namespace jaxreduce::gpu
