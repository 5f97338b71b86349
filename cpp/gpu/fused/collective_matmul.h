// Matmuls that overlap with the gather of their input or the reduce-scatter of their result.
//
// Two kernels run side by side. One is the GEMM. The other is the usual all-gather or
// reduce-scatter, on a few SMs that the GEMM leaves free. protocol/progress.h joins them.
#pragma once

#include "core/collective.h"
#include "gpu/comm/shape.h"
#include "gpu/gemm/heuristics.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {

// A rank's chunk must have a multiple of this many rows.
inline constexpr int kChunkRowMultiple = 128;

// How a rank's SMs are shared. The GEMM gets those that are neither of these.
struct SmShares {
  int transfer = MatmulTransferSms();  // 0 leaves it to the planner
  int spare = MatmulSpareSms();

  // Throws if that leaves too few of `sms` beside `moving` SMs that move data.
  int LeftForGemm(int sms, int moving = 0) const;
};

struct OverlapOptions {
  Method method = {};
  Compression compression = Compression::kNone;  // of a scatter
  SmShares sms = {};
};

// Gathers every rank's `chunk` into args.a, and multiplies it as it arrives. Here and below,
// `counts` is scratch memory for kMaxProgressCounts words.
void LaunchAllGatherMatmul(const CommShape& comm, const DeviceComm& device_comm,
                           const GemmArgs& args, const OverlapOptions& options, const void* chunk,
                           uint32_t* counts, Stream stream);

// Sums all ranks' args.d as they are computed, and leaves this rank's rows in `chunk`.
void LaunchMatmulReduceScatter(const CommShape& comm, const DeviceComm& device_comm,
                               const GemmArgs& args, const OverlapOptions& options, void* chunk,
                               uint32_t* counts, Stream stream);

}  // namespace jaxreduce::gpu
