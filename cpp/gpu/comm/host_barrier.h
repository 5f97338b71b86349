// A barrier for the host threads of a process's GPU ranks. gpu/collectives/launch_guard.h says why
// and when they meet.
#pragma once

#include <chrono>
#include <cstdint>

#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

struct BarrierPoint {
  int64_t run;
  uint32_t site;
  int step;  // for a call site with more than one barrier

  bool operator==(const BarrierPoint&) const = default;
};

// Returns once every rank of `comm` in this process is at `point`. If a rank does not arrive within
// `timeout`, or waits for this rank at another point, it fails the communicator and throws.
//
// It also waits for `bystanders`, which are devices of other groups. They may have taken a branch
// that does not lead here, so that wait ends a few seconds after the last arrival. The result is
// then false, and none of these devices waits for bystanders in the rest of that run.
bool HostBarrier(BarrierPoint point, Communicator& comm, int rank, const Devices& bystanders,
                 std::chrono::nanoseconds timeout);

// How often a rank of this process has come to a barrier.
int64_t HostBarrierCount();

}  // namespace jaxreduce::gpu
