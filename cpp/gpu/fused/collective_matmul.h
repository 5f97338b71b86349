// Matmuls that overlap with the gather of their input or the sum of their result.
//
// Two kernels run side by side. One is the GEMM. The other is the usual collective,
// on a few SMs that the GEMM leaves free. protocol/progress.h joins them.
#pragma once

#include "core/collective.h"
#include "gpu/comm/shape.h"
#include "gpu/gemm/heuristics.h"
#include "runtime/settings.h"

namespace jaxreduce::gpu {

// Where the ranks divide the rows, a run must have a multiple of this many.
inline constexpr int kChunkRowMultiple = 128;
// Where they divide each row, of this many values. A codec's warps store longer pieces.
inline constexpr int kRunMultiple = 32, kCodedRunMultiple = 1024;

// How a rank's SMs are shared. The GEMM gets those that are neither of these.
struct SmShares {
  int transfer = MatmulTransferSms();  // 0 leaves it to the planner
  int spare = MatmulSpareSms();

  // Throws if that leaves too few of `sms` beside `moving` SMs that move data.
  int LeftForGemm(int sms, int moving = 0) const;
};

struct OverlapOptions {
  Method method = {};
  Compression compression = Compression::kNone;
  SmShares sms = {};
  // The ranks' chunks take turns in the array that travels, each with this many 16-bit values.
  // That is whole rows of tiles, or an equal part of a row. 0 stands for a whole chunk.
  int64_t run = 0;
};

// Gathers every rank's `chunk` into args.a, and multiplies it as it arrives. Here and below,
// `counts` is scratch memory for kMaxProgressCounts words.
void LaunchAllGatherMatmul(const CommShape& comm, const DeviceComm& device_comm,
                           const GemmArgs& args, const OverlapOptions& options, const void* chunk,
                           uint32_t* counts, Stream stream);

// Sums all ranks' args.d as they are computed. `sum` gets this rank's chunk, or the whole.
void LaunchMatmulSum(Operation operation, const CommShape& comm, const DeviceComm& device_comm,
                     const GemmArgs& args, const OverlapOptions& options, void* sum,
                     uint32_t* counts, Stream stream);

}  // namespace jaxreduce::gpu
