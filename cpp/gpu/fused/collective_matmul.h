// Matmuls that overlap with the gather of their input or the reduce-scatter of their result.
//
// Two kernels run side by side. One is the GEMM. The other is the usual all-gather or
// reduce-scatter, on a few SMs that the GEMM leaves free. protocol/progress.h joins them.
#pragma once

#include "gpu/comm/shape.h"
#include "gpu/gemm/heuristics.h"

namespace jaxreduce::gpu {

// A rank's chunk must have a multiple of this many rows.
inline constexpr int kChunkRowMultiple = 128;

// Gathers every rank's `chunk` into args.a, and multiplies it as it arrives. Here and below,
// `counts` is scratch memory for kMaxProgressCounts words.
void LaunchAllGatherMatmul(const CommShape& comm, const DeviceComm& device_comm,
                           const GemmArgs& args, const void* chunk, uint32_t* counts,
                           Stream stream);

// Sums all ranks' args.d as they are computed, and leaves this rank's rows in `chunk`.
void LaunchMatmulReduceScatter(const CommShape& comm, const DeviceComm& device_comm,
                               const GemmArgs& args, Compression compression, void* chunk,
                               uint32_t* counts, Stream stream);

}  // namespace jaxreduce::gpu
