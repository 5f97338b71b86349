// How one kernel tells another, on the same GPU and stream, about its progress.
//
// The producer's workers take items in ascending order. A worker's count says that it has finished
// all of its items below that number, and will take no other. The producer is launched first, sets
// its counts to zero, and only then lets the consumer start beside it. No state is left for a later
// call or a graph's replay. If the two kernels run one after the other, the call is slow but
// correct.
#pragma once

#include <cstdint>

namespace jaxreduce::gpu {

inline constexpr int kMaxProgressCounts = 256;

struct Progress {
  uint32_t* counts = nullptr;  // null if there is no other kernel
  int workers;
};

}  // namespace jaxreduce::gpu
