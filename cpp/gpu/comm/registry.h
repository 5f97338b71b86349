// The process's communicators: one for each transport and list of devices. A communicator is in use
// while a compiled program holds it. Only DropCommunicator frees one, never a thread of XLA.
#pragma once

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

// A name and the ranks. The name's first word is the transport's.
using CommunicatorKey = std::pair<std::string, Devices>;

const Transport& TransportOf(std::string_view name);

// Creates a communicator of this process's devices on first use. A shared one must exist already.
std::shared_ptr<Communicator> OpenCommunicator(const CommunicatorKey& key);

// Creates a communicator that spans processes. All of them must pass the same `colocation`.
void AddSharedCommunicator(const CommunicatorKey& key, Colocation colocation);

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
