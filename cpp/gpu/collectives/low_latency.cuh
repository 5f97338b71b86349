// The collectives on the low-latency protocol. one_shot.cuh and two_shot.cuh have the algorithms.
#pragma once

#include "gpu/collectives/tiles.cuh"
#include "gpu/protocol/low_latency.cuh"
#include "gpu/protocol/vector.cuh"

namespace jaxreduce::gpu {

template <Operation kOperation, Algorithm kAlgorithm>
struct Steps {
  static constexpr bool kInChunks = kAlgorithm != Algorithm::kOneShot;
  static constexpr bool kSums = TraitsOf(kOperation).is_reduction;
  static constexpr bool kScatters = kInChunks && kSums;
  static constexpr bool kGathers = kInChunks && kOperation != Operation::kReduceScatter;
};

// A thread handles vector i of every chunk. `Vectors(params, i)` has Load(p) and Store(p, vector).
template <class Steps, class Format, int kRanks, class Vectors, class Params>
__device__ bool RunInOneRound(const Params& params, const KernelParams& common) {
  LowLatencyProtocol<kRanks> protocol(common.comm);
  const int ranks = common.comm.ranks;
  const uint32_t i = blockIdx.x * common.tile + threadIdx.x;
  const bool active = threadIdx.x < common.tile && i < common.length;
  const Vectors own(params, i);
  Vector vectors[kRanks];
  JR_UNROLL for (int p = 0; p < (Steps::kScatters ? kRanks : 1); ++p) {
    if (active) vectors[p] = own.Load(p, InGroup<kRanks>(p, ranks));
  }
  auto repeat = [&](Vector vector) {  // with a range-based loop, nvcc keeps `vectors` in memory
    JR_UNROLL for (int p = 0; p < kRanks; ++p) vectors[p] = vector;
  };
  if (protocol.Open() && active) {
    if constexpr (!Steps::kScatters) repeat(vectors[0]);
    if constexpr (Steps::kSums) {
      protocol.template ExchangeTerms<Format>(vectors);
      repeat(SumInOrder<Format>(vectors, ranks, common.reduction));
      if constexpr (Steps::kGathers) protocol.Exchange(1, vectors);
    } else {
      protocol.ExchangeExactly(vectors);
    }
    JR_UNROLL for (int p = 0; p < (Steps::kGathers ? kRanks : 1); ++p) {
      if (InGroup<kRanks>(p, ranks)) own.Store(p, vectors[p]);
    }
  }
  return protocol.Close();
}

template <Operation kOperation>
struct VectorsOfOneArray {
  __device__ VectorsOfOneArray(const KernelParams& params, uint32_t i) : params(params), i(i) {}

  // For a rank that the group lacks, a needless load is faster than another condition.
  __device__ Vector Load(int p, bool exists) const {
    return static_cast<const Vector*>(params.input)[exists ? At(p) : i];
  }

  __device__ void Store(int p, Vector vector) const {
    static_cast<Vector*>(params.output)[At(p)] = vector;
  }

  __device__ uint32_t At(int p) const {
    const bool may_overlap = kOperation == Operation::kAllReduce && p > 0;
    return (may_overlap ? uint32_t(params.starts[p]) : p * uint32_t(params.length)) + i;
  }

  const KernelParams& params;
  const uint32_t i;
};

template <Operation kOperation, class Format, int kRanks,
          Algorithm kAlgorithm = Algorithm::kTwoShot>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatency(const __grid_constant__ KernelParams params) {
  using Own = Steps<kOperation, kAlgorithm>;
  if (!RunInOneRound<Own, Format, kRanks, VectorsOfOneArray<kOperation>>(params, params))
      [[unlikely]] {
    Poison(params, Own::kGathers ? params.comm.ranks : 1);
  }
}

}  // namespace jaxreduce::gpu
