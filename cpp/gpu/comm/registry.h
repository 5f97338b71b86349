// The process's GPU groups: one for each list of devices. A group is in use while a compiled
// program holds it, and is freed only by DropCommunicator, never on one of XLA's threads.
#pragma once

#include <memory>
#include <vector>

#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

// Makes a group of this process's devices on first use. One that spans processes must exist.
std::shared_ptr<Communicator> OpenCommunicator(const Devices& devices);

// Makes a group that spans processes. They have agreed on `sharers` and `sms`; see Member.
void AddSharedCommunicator(const Devices& devices, int ranks_per_gpu, int sms);

struct CommunicatorState {
  Devices devices;
  bool in_use;
  int64_t bytes;  // of this process's workspaces
};

std::vector<CommunicatorState> ListCommunicators();

// Waits for the GPUs' running kernels, and frees the group. False if it is in use.
bool DropCommunicator(const Devices& devices);

// Throws if any group has failed.
void ThrowIfAnyGroupFailed();

}  // namespace jaxreduce::gpu
