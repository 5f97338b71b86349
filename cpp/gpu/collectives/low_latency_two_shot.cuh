// Two-shot all-reduce and reduce-scatter on the low-latency protocol. See two_shot.cuh.
#pragma once

#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/low_latency.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyTwoShot(const __grid_constant__ KernelParams params) {
  static_assert(kOperation == Operation::kAllReduce || kOperation == Operation::kReduceScatter);
  constexpr bool kGathers = kOperation == Operation::kAllReduce;
  LowLatencyProtocol<kRanks> protocol(params.comm);
  const auto* input = static_cast<const Vector*>(params.input);
  auto* output = static_cast<Vector*>(params.output);
  const int ranks = params.comm.ranks;
  const uint32_t i = blockIdx.x * params.tile + threadIdx.x;
  const bool active = threadIdx.x < params.tile && i < params.length;
  Vector vectors[kRanks] = {};
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (active && InGroup<kRanks>(p, ranks)) vectors[p] = input[params.starts[p] + i];
  }
  if (protocol.Open() && active) {
    protocol.Exchange(0, vectors);
    const Vector sum = SumInOrder<Format>(vectors, ranks, params.divisor);
    if constexpr (kGathers) {
      JR_UNROLL for (Vector& vector : vectors) vector = sum;
      protocol.Exchange(1, vectors);
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (InGroup<kRanks>(p, ranks)) output[params.starts[p] + i] = vectors[p];
      }
    } else {
      output[i] = sum;
    }
  }
  if (!protocol.Close()) [[unlikely]] {
    Poison(params, kGathers ? ranks : 1);
  }
}

}  // namespace jaxreduce::gpu
