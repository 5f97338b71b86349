// A barrier for the host threads of GPU ranks.
//
// Loading a module or freeing memory waits for the GPU's running kernels, and blocks every launch
// on that GPU meanwhile. If a running kernel waits for one of those launches, the ranks deadlock.
// Ranks therefore launch only after their peers have finished such work. The work does not block
// other processes, so the barrier leaves their ranks out.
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
// `colocated` are the program's devices that share this rank's GPU. They can block its peers'
// launches even from another group, so the barrier waits for them too. That wait is short, because
// they may have taken a branch that does not lead here.
void HostBarrier(BarrierPoint point, Communicator& comm, int rank, const Devices& colocated,
                 std::chrono::nanoseconds timeout);

}  // namespace jaxreduce::gpu
