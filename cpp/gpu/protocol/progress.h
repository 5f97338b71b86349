// How one kernel tells another, on the same GPU and stream, how far it has come.
//
// The producer's workers take its items in turn, and each counts the ones it has finished. The
// producer is launched first, sets its counts to zero, and only then lets the consumer start beside
// it. So nothing is left over for a later call or a graph's replay, and if the two kernels are ever
// run one after the other, the call is slow but right.
#pragma once

#include <cstdint>

namespace jaxreduce::gpu {

inline constexpr int kMaxProgressCounts = 256;

struct Progress {
  uint32_t* counts = nullptr;  // null if there is no other kernel
  int workers;
  int counts_per_worker;  // the blocks of a cluster share their items, and count separately
};

}  // namespace jaxreduce::gpu
