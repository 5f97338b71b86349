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
  bool discards;       // see SimpleProtocol::Discard
  GpuSet direct_gpus;  // none unless the kernel tries the direct protocol

  bool is_direct() const { return direct_gpus.any(); }

  // For an all-reduce. No thread may read what another has overwritten with a sum.
  bool CanBeInPlace(int ranks) const {
    return algorithm == Algorithm::kOneShot ? !is_direct() : chunks.length * ranks <= chunks.total;
  }
};

// Throws unless the array, and each chunk of a scatter or gather, is a whole number of units.
Plan MakePlan(const Collective& collective, const CommShape& comm);

// The same for a kernel that runs beside a matmul, on exactly this many blocks.
Plan MakeOverlappedPlan(const Collective& collective, const CommShape& comm, int blocks);

// The shape of a two-shot launch for several arrays, whose chunks have `length` units together.
Plan MakeCombinedPlan(const Collective& collective, int arrays, int64_t length,
                      const CommShape& comm);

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
