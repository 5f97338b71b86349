// Two-shot all-reduce and its two halves on the low-latency protocol. See two_shot.cuh.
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
  Vector vectors[kRanks];
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    const uint32_t start = kGathers ? params.starts[p] : p * params.length;
    // For a rank that the group lacks, a needless load is faster than another condition.
    if (active) vectors[p] = input[InGroup<kRanks>(p, ranks) ? start + i : i];
  }
  if (protocol.Open() && active) {
    protocol.template ExchangeTerms<Format>(vectors);
    const Vector sum = SumInOrder<Format>(vectors, ranks, params.reduction);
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

template <int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyGather(const __grid_constant__ KernelParams params) {
  LowLatencyProtocol<kRanks> protocol(params.comm);
  const int ranks = params.comm.ranks;
  const uint32_t i = blockIdx.x * params.tile + threadIdx.x;
  const bool active = threadIdx.x < params.tile && i < params.length;
  const Vector ours = active ? static_cast<const Vector*>(params.input)[i] : Vector{};
  if (protocol.Open() && active) {
    Vector vectors[kRanks];
    JR_UNROLL for (Vector& vector : vectors) vector = ours;
    protocol.ExchangeExactly(vectors);
    auto* output = static_cast<Vector*>(params.output);
    JR_UNROLL for (int p = 0; p < kRanks; ++p) {
      if (InGroup<kRanks>(p, ranks)) output[p * uint32_t(params.length) + i] = vectors[p];
    }
  }
  if (!protocol.Close()) [[unlikely]]
    Poison(params, ranks);
}

}  // namespace jaxreduce::gpu
