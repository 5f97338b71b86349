#include "gpu/collectives/kernels.h"
#include "gpu/collectives/low_latency.cuh"
#include "gpu/collectives/two_shot.cuh"

namespace jaxreduce::gpu {

// A gather adds nothing, so the kernel of one format moves the bytes of any dtype.
template <>
CollectiveKernel FindKernel<Operation::kAllGather>(const KernelKey& key) {
  if (key.collective.compression != Compression::kNone) {
    return FindCodedKernel<Operation::kAllGather>(key);
  }
  return WithUnrolledRanks(key.ranks, [&]<class Ranks>(Ranks) -> CollectiveKernel {
    switch (key.protocol) {
      case Protocol::kLowLatency:
        return &kKernel<LowLatency<Operation::kAllGather, Float32, Ranks::value>>;
      case Protocol::kSimple:
        return &kKernel<LeanTwoShot<Operation::kAllGather, Float32, Ranks::value>>;
      case Protocol::kDirect:
        return FindDirectKernel(Operation::kAllGather, key);
    }
    ThrowUnsupported("protocol", key.protocol);
  });
}

}  // namespace jaxreduce::gpu
