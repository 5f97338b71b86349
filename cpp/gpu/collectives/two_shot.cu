// The uncompressed kernels of two-shot and of its halves.
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/two_shot.cuh"
#include "gpu/protocol/low_latency.cuh"

namespace jaxreduce::gpu {
namespace {

template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(LowLatencyProtocol<kRanks>::kThreads, 1)
    LowLatencyTwoShot(const __grid_constant__ KernelParams params) {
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

template <Operation kOperation>
Kernel Find(Protocol protocol, Dtype dtype, int ranks) {
  return Specialize(dtype, ranks, [&]<class Format, class Ranks>(Format, Ranks) -> Kernel {
    return protocol == Protocol::kLowLatency
               ? LowLatencyTwoShot<kOperation, Format, Ranks::value>
               : SimpleTwoShot<kOperation, Plain<Format>, Ranks::value>;
  });
}

}  // namespace

Kernel TwoShotKernel(Operation operation, Protocol protocol, Dtype dtype, int ranks) {
  if (operation == Operation::kAllReduce)
    return Find<Operation::kAllReduce>(protocol, dtype, ranks);
  return Find<Operation::kReduceScatter>(protocol, dtype, ranks);
}

// It adds nothing, so one format moves the bytes of all.
Kernel AllGatherKernel(int ranks) {
  return Specialize(Dtype::kFloat32, ranks, []<class Ranks>(auto, Ranks) -> Kernel {
    return SimpleTwoShot<Operation::kAllGather, Plain<Float32>, Ranks::value>;
  });
}

}  // namespace jaxreduce::gpu
