// Finds the kernel for a collective.
#pragma once

#include <type_traits>

#include "gpu/collectives/params.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {

enum class Protocol { kLowLatency, kSimple, kDirect };

// What a kernel is compiled for, apart from its operation.
struct KernelKey {
  Algorithm algorithm;
  Protocol protocol;
  Dtype dtype;
  Compression compression;
  int ranks;
};

using CollectiveKernel = const Kernel<KernelParams>*;

// Null if there is no such kernel. Each operation defines this in the .cu file of its name.
template <Operation kOperation>
CollectiveKernel FindKernel(const KernelKey& key);
template <>
CollectiveKernel FindKernel<Operation::kReduceScatter>(const KernelKey& key);

// Returns visit(UnrolledRanks(ranks)), with the argument as a std::integral_constant.
template <class Visit>
auto WithUnrolledRanks(int ranks, Visit visit) {
  if (UnrolledRanks(ranks) == 2) return visit(std::integral_constant<int, 2>{});
  if (UnrolledRanks(ranks) == 4) return visit(std::integral_constant<int, 4>{});
  return visit(std::integral_constant<int, kMaxRanks>{});
}

// Returns visit(format, UnrolledRanks(ranks)).
template <class Visit>
auto WithFormatAndRanks(Dtype dtype, int ranks, Visit visit) {
  return WithFormat(dtype, [&](auto format) {
    return WithUnrolledRanks(ranks, [&](auto unrolled) { return visit(format, unrolled); });
  });
}

}  // namespace jaxreduce::gpu
