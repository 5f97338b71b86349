// The uncompressed kernels of two-shot and of its halves.
#include "gpu/collectives/kernels.h"
#include "gpu/collectives/two_shot.cuh"
#include "gpu/protocol/low_latency.cuh"

namespace jaxreduce::gpu {
namespace {

template <Operation kOperation, class Format, int kRanks>
__global__ void __launch_bounds__(EagerLink<kRanks>::kThreads, 1)
    EagerTwoShot(const __grid_constant__ Call call) {
  constexpr bool kGathers = kOperation == Operation::kAllReduce;
  EagerLink<kRanks> link(call.endpoint);
  const auto* input = static_cast<const Vector*>(call.input);
  auto* output = static_cast<Vector*>(call.output);
  const int ranks = call.endpoint.ranks;
  const uint32_t i = blockIdx.x * call.tile + threadIdx.x;
  const bool active = threadIdx.x < call.tile && i < call.length;
  Vector vectors[kRanks] = {};
  JR_UNROLL for (int p = 0; p < kRanks; ++p) {
    if (active && InGroup<kRanks>(p, ranks)) vectors[p] = input[call.starts[p] + i];
  }
  if (link.Open() && active) {
    link.Exchange(0, vectors);
    const Vector sum = SumInOrder<Format>(vectors, ranks, call.divisor);
    if constexpr (kGathers) {
      JR_UNROLL for (Vector& vector : vectors) vector = sum;
      link.Exchange(1, vectors);
      JR_UNROLL for (int p = 0; p < kRanks; ++p) {
        if (InGroup<kRanks>(p, ranks)) output[call.starts[p] + i] = vectors[p];
      }
    } else {
      output[i] = sum;
    }
  }
  if (!link.Close()) [[unlikely]] {
    Poison(call, kGathers ? ranks : 1);
  }
}

template <Operation kOperation>
Kernel Find(Protocol protocol, Dtype dtype, int ranks) {
  return Specialize(dtype, ranks, [&]<class Format, class Ranks>(Format, Ranks) -> Kernel {
    return protocol == Protocol::kEager ? EagerTwoShot<kOperation, Format, Ranks::value>
                                        : StreamTwoShot<kOperation, Plain<Format>, Ranks::value>;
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
    return StreamTwoShot<Operation::kAllGather, Plain<Float32>, Ranks::value>;
  });
}

}  // namespace jaxreduce::gpu
