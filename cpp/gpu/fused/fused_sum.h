// A small all-reduce with its neighbours, as in a decoding step:
//
//   [matmul]  ->  sum, residual and norm  ->  [matmul  ->  [activation]]
//
// Each step is a kernel. From sm_90 on, it starts while the step before it still runs. Until that
// has ended, it touches only its channel and the call's operands, which no step writes. The first
// kernel starts as any other does, so those are ready. A kernel lets the next one start only when
// its own predecessor has ended.
//
// Only the sum waits for a peer, and it needs no later kernel of any rank. Its own rank's matmul
// can't keep it off the GPU, because that starts only when all of the sum's blocks have. Where
// ranks share a GPU, that matmul starts early only if all waiting blocks leave a late rank a whole
// SM.
#pragma once

#include <optional>

#include "core/collective.h"
#include "gpu/comm/shape.h"
#include "gpu/fused/row_program.h"
#include "gpu/gemm/skinny.h"

namespace jaxreduce::gpu {

// With more threads, the sum's kernel has too few registers.
inline constexpr int kMaxRowThreads = 640;

struct RowStep {
  RowProgram program;
  Weights upcoming[kMaxWeights];  // to bring into the L2 cache meanwhile; unused ones have no bytes
};

struct FusedSum {
  Collective collective;
  std::optional<SkinnyMatmul> before;
  RowStep sum;
  std::optional<SkinnyMatmul> after;
  std::optional<RowStep> activation;  // it has no sum and no reduction
  int matmul_sms = INT32_MAX;         // the most that a matmul may occupy
};

void LaunchFusedSum(const FusedSum& call, int gpu, const CommShape& shape, const DeviceComm& comm,
                    Stream stream);

}  // namespace jaxreduce::gpu
