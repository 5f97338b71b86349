// Which kernel a call gets, and in what shape. Every rank comes to the same plan.
#pragma once

#include <cstdint>
#include <optional>

#include "core/collective.h"
#include "core/partition.h"
#include "gpu/collectives/kernels.h"
#include "gpu/comm/communicator.h"

namespace jaxreduce::gpu {

struct Plan {
  Algorithm algorithm;
  Protocol protocol;
  Chunks chunks;
  int blocks;
  int thread_groups;  // in a block
  int threads;        // in a thread group
  uint32_t tile;
  bool discards;  // see SimpleProtocol::Discard
};

// Of an uncompressed all-reduce.
Algorithm DefaultAlgorithm(int64_t bytes, int ranks, bool one_gpu);

// Throws unless the array, and each chunk of a scatter or gather, is a whole number of units.
Plan MakePlan(const Collective& collective, const Communicator& comm);

// The same for a kernel that runs beside a matmul, on few SMs.
Plan MakeOverlappedPlan(const Collective& collective, const Communicator& comm);

// For an low-latency all-reduce whose blocks each end up with whole rows.
struct FusedPlan {
  Algorithm algorithm;
  int blocks;
  int threads;
  int rows;  // in a block
};

// What a block's shared memory holds, with each row rounded up to whole warps.
inline constexpr int kMaxFusedVectors = 2048;

// None if the rows don't fit.
std::optional<FusedPlan> MakeFusedPlan(const Collective& collective, int64_t rows, int row_vectors,
                                       const Communicator& comm);

}  // namespace jaxreduce::gpu
