// The kernels, each found by what it is compiled for.
#pragma once

#include <type_traits>

#include "gpu/collectives/params.h"

namespace jaxreduce::gpu {

enum class Protocol { kLowLatency, kSimple };

Kernel OneShotKernel(Protocol protocol, Dtype dtype, int ranks);
Kernel TwoShotKernel(Operation operation, Protocol protocol, Dtype dtype, int ranks);
Kernel CompressedKernel(Operation operation, Compression compression, Dtype dtype, int ranks);
Kernel AllGatherKernel(int ranks);
Kernel BarrierKernel();
Kernel BeginRunKernel();  // takes the run in Call::length

// Returns visit(format, UnrolledRanks(ranks)), with both known at compile time.
template <class Visit>
auto Specialize(Dtype dtype, int ranks, Visit visit) {
  return WithFormat(dtype, [&](auto format) {
    if (UnrolledRanks(ranks) == 2) return visit(format, std::integral_constant<int, 2>{});
    if (UnrolledRanks(ranks) == 4) return visit(format, std::integral_constant<int, 4>{});
    return visit(format, std::integral_constant<int, kMaxRanks>{});
  });
}

}  // namespace jaxreduce::gpu
