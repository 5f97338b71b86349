// A small all-reduce with its neighbours, as in a decoding step:
//
//   [matmul]  ->  sum, residual and norm  ->  [matmul  ->  [activation]]
//
// Each step is a kernel. From sm_90 on, it starts while the step before it still runs, and until
// that has ended it reads nothing but weights. The first kernel starts as any other does, so the
// weights are ready. A kernel lets the next one start only when its own predecessor has ended.
//
// Only the sum waits for a peer, and it needs no later kernel of any rank. A later kernel can't
// keep it off the GPU, because that starts only when all of the sum's blocks have.
#pragma once

#include <optional>

#include "core/collective.h"
#include "gpu/comm/shape.h"
#include "gpu/fused/row_program.h"
#include "gpu/gemm/skinny.h"

namespace jaxreduce::gpu {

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
};

void LaunchFusedSum(const FusedSum& call, int gpu, const CommShape& shape, const DeviceComm& comm,
                    Stream stream);

}  // namespace jaxreduce::gpu
