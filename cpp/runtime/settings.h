// The environment variables. Each throws an Error if it is set to something it doesn't accept.
#pragma once

#include <chrono>
#include <cstdint>

namespace jaxreduce {

// JAXREDUCE_TIMEOUT: how long a rank waits for a peer.
std::chrono::nanoseconds Timeout();

// JAXREDUCE_WORKSPACE_BYTES: the size of a workspace. A rank has one in each of its communicators.
int64_t WorkspaceBytes();

// JAXREDUCE_DIRECT: whether the ranks of one process may touch each other's buffers.
bool AllowsDirect();

// JAXREDUCE_SMS: the most SMs that a collective uses. 0 is the default.
int CollectiveSms();

// JAXREDUCE_MATMUL_TRANSFER_SMS: the SMs of a collective matmul that move data. 0 is the default.
int MatmulTransferSms();

// JAXREDUCE_MATMUL_SPARE_SMS: the SMs that a matmul leaves to other kernels, such as NCCL's.
int MatmulSpareSms();

}  // namespace jaxreduce
