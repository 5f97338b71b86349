// The environment variables. Each throws an Error if it is set to something it doesn't accept.
#pragma once

#include <chrono>
#include <cstdint>

namespace jaxreduce {

// JAXREDUCE_TIMEOUT: how long a rank waits for a peer.
std::chrono::nanoseconds Timeout();

// JAXREDUCE_WORKSPACE_BYTES: the size of a workspace. A rank has one in each of its communicators.
int64_t WorkspaceBytes();

}  // namespace jaxreduce
