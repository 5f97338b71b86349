// Where the host threads of GPU ranks wait for each other.
//
// Loading a module or freeing memory waits for the GPU's running kernels, and meanwhile holds up
// every launch on that GPU. If a running kernel waits for one of those launches, nothing moves.
// So ranks launch only once their peers are past such work. It holds up no other process, so peers
// there are not waited for.
#pragma once

#include <chrono>
#include <cstdint>

#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

struct BarrierPoint {
  int64_t run;
  uint32_t site;
  int step;  // where a site has more than one

  bool operator==(const BarrierPoint&) const = default;
};

// Returns once every rank of `group` is at `point`. Fails the group and throws if one doesn't come
// within `timeout`, or waits for this rank somewhere else.
//
// `neighbours` are the program's devices that share this rank's GPU. They can block its peers'
// launches even from another group, so they are waited for too, but only briefly: they may have
// taken a branch that doesn't lead here.
void HostBarrier(BarrierPoint point, Communicator& comm, int rank, const Devices& colocated,
                 std::chrono::nanoseconds timeout);

}  // namespace jaxreduce::gpu
