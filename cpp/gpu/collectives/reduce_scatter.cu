#include "gpu/collectives/kernels.h"
#include "gpu/collectives/low_latency.cuh"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {
namespace {

template <class Format, int kRanks>
CollectiveKernel PlainReduceScatter(const KernelKey& key) {
  switch (key.protocol) {
    case Protocol::kLowLatency:
      return &kKernel<LowLatency<Operation::kReduceScatter, Format, kRanks>>;
    case Protocol::kSimple:
      return &kKernel<LeanTwoShot<Operation::kReduceScatter, Format, kRanks>>;
    case Protocol::kDirect:
      return FindDirectKernel(Operation::kReduceScatter, key);
  }
  ThrowUnsupported("protocol", key.protocol);
}

}  // namespace

template <>
CollectiveKernel FindKernel<Operation::kReduceScatter>(const KernelKey& key) {
  const Collective& c = key.collective;
  if (c.compression == Compression::kNone) {
    return WithPlainSum(c, key.ranks, [&]<class Format, class Ranks>(Format, Ranks) {
      return PlainReduceScatter<Format, Ranks::value>(key);
    });
  }
  return FindCodedKernel<Operation::kReduceScatter>(key);
}

}  // namespace jaxreduce::gpu
