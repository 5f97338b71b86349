// Finds the kernel and the grid for a call's method. Every rank computes the same plan.
#pragma once

#include <cstdint>
#include <optional>

#include "core/collective.h"
#include "core/partition.h"
#include "gpu/collectives/kernels.h"
#include "gpu/comm/shape.h"

namespace jaxreduce::gpu {

struct Plan {
  Algorithm algorithm;
  Chunks chunks;
  Protocol protocol = Protocol::kSimple;
  CollectiveKernel kernel = nullptr;
  int blocks = 0;
  int thread_groups = 1;  // in a block
  int threads = 0;        // in a thread group
  uint32_t tile = 0;
  GpuSet direct_gpus = {};

  bool is_direct() const { return protocol == Protocol::kDirect; }

  // For an all-reduce. No thread may read what another has overwritten with a sum.
  bool CanBeInPlace(int ranks) const {
    return algorithm == Algorithm::kOneShot ? !is_direct() : chunks.length * ranks <= chunks.total;
  }
};

// Throws unless the array, and each chunk of a scatter or gather, is a whole number of units.
Plan MakePlan(const Collective& collective, const CommShape& comm);

// The same for a kernel that runs beside a matmul, on exactly this many blocks.
Plan MakeOverlappedPlan(const Collective& collective, const CommShape& comm, int blocks);

// All of a plan but its kernel, for chunks that are made of this many arrays.
Plan MakeGrid(const Collective& collective, Chunks chunks, int arrays, const CommShape& comm);

// For a low-latency all-reduce whose blocks each end up with whole rows.
struct FusedPlan {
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
