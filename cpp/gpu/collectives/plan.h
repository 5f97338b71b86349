// Chooses a call's kernel and its launch shape. Every rank computes the same plan.
#pragma once

#include <cstdint>
#include <optional>

#include "core/collective.h"
#include "core/partition.h"
#include "gpu/collectives/kernels.h"
#include "gpu/comm/shape.h"

namespace jaxreduce::gpu {

struct Plan {
  CollectiveKernel kernel;
  Algorithm algorithm;
  Chunks chunks;
  int blocks;
  int thread_groups;  // in a block
  int threads;        // in a thread group
  uint32_t tile;
  bool discards;  // see SimpleProtocol::Discard
};

// Throws unless the array, and each chunk of a scatter or gather, is a whole number of units.
Plan MakePlan(const Collective& collective, const CommShape& comm);

// The same for a kernel that runs beside a matmul, on few SMs.
Plan MakeOverlappedPlan(const Collective& collective, const CommShape& comm);

// The shape of a two-shot launch on the Simple protocol, with chunks of `length` units.
Plan MakeTwoShotPlan(const Collective& collective, int64_t length, const CommShape& comm);

// For a low-latency all-reduce whose blocks each end up with whole rows.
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
                                       const CommShape& comm);

}  // namespace jaxreduce::gpu
