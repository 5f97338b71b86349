// Finds the kernel for a collective.
#pragma once

#include <type_traits>

#include "gpu/collectives/params.h"
#include "platform/launch.h"

namespace jaxreduce::gpu {

// What a kernel is compiled for.
struct KernelKey {
  const Collective& collective;  // for its dtype, its reduction and its compression
  Algorithm algorithm;
  Protocol protocol;
  int ranks;
};

using CollectiveKernel = const Kernel<KernelParams>*;

// Null if there is no such kernel. Each operation defines this in the .cu file of its name.
template <Operation kOperation>
CollectiveKernel FindKernel(const KernelKey& key);

// The kernels of the direct protocol are all in direct.cu, which has compiler flags of its own.
CollectiveKernel FindDirectKernel(Operation operation, const KernelKey& key);
CollectiveKernel FindOverlappedDirectKernel(const Collective& collective, int ranks);

CollectiveKernel FindOverlappedKernel(const Collective& collective, int ranks);
CollectiveKernel FindPairwiseKernel(const Collective& collective);

// Returns visit(UnrolledRanks(ranks)), with the argument as a std::integral_constant.
template <class Visit>
auto WithUnrolledRanks(int ranks, Visit visit) {
  if (UnrolledRanks(ranks) == 2) return visit(std::integral_constant<int, 2>{});
  if (UnrolledRanks(ranks) == 4) return visit(std::integral_constant<int, 4>{});
  return visit(std::integral_constant<int, kMaxRanks>{});
}

// Returns visit(format, UnrolledRanks(ranks)), for an uncompressed reduction.
template <class Visit>
auto WithPlainSum(const Collective& c, int ranks, Visit visit) {
  return WithUnrolledRanks(ranks, [&](auto unrolled) {
    auto with_format = [&](auto format) { return visit(format, unrolled); };
    return c.adds_in_float32() ? WithFormat(c.dtype, with_format) : with_format(Words{});
  });
}

// Returns visit(operation, format, UnrolledRanks(ranks)), for an uncompressed call. A gather adds
// nothing, so the kernel of one format moves the bytes of any dtype.
template <class Visit>
auto WithPlainCall(Operation operation, const Collective& c, int ranks, Visit visit) {
  return WithOperation(operation, [&]<class Known>(Known known) {
    if constexpr (TraitsOf(Known::value).is_reduction) {
      return WithPlainSum(
          c, ranks, [&](auto format, auto unrolled) { return visit(known, format, unrolled); });
    } else {
      return WithUnrolledRanks(ranks,
                               [&](auto unrolled) { return visit(known, Float32{}, unrolled); });
    }
  });
}

}  // namespace jaxreduce::gpu
