// The process's GPU groups: one for each list of devices. A group is in use while a compiled
// program holds it, and is freed only by DropGroup, never on one of XLA's threads.
#pragma once

#include <memory>
#include <vector>

#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

// Makes a group of this process's devices on first use. One that spans processes must exist.
std::shared_ptr<Group> OpenGroup(const Devices& devices);

// Makes a group that spans processes. They have agreed on `sharers` and `sms`; see Member.
void AddSharedGroup(const Devices& devices, int sharers, int sms);

struct GroupState {
  Devices devices;
  bool in_use;
  int64_t bytes;  // of this process's workspaces
};

std::vector<GroupState> ListGroups();

// Waits for the cards' running kernels, and frees the group. False if it is in use.
bool DropGroup(const Devices& devices);

// Throws if any group has failed.
void CheckGroups();

}  // namespace jaxreduce::gpu
